"""The suites for `Architecture`, `Encoding` and `Probe`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.conformance.trials import (
    SMALL_MODEL,
    SMALL_TASK,
    is_close,
    is_finite,
    on_a_model,
    refuse,
    require_instance,
)
from jaxattn.examples import Example
from jaxattn.model import Architecture, Model, Transformer
from jaxattn.model.heads import entries_of_heads
from jaxattn.positions import Encoding, Geometry
from jaxattn.probes import Probe
from jaxattn.runtime.compiling import shapes_of
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks import Task
from jaxattn.tasks.checks import holds_answers
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs


def check_architecture(architecture: Architecture, task: Task | None = None) -> None:
    """Raise an `InputError` that says how an architecture breaks its contract, if it does.

    Its parameters must be storable and its logits finite. An example's logits must not depend on
    the rest of the batch, or on `last`. Where a task's inputs hold the earlier answers, no position
    may see a later one. A position embedding must be declared. Training applies this check to your
    own architectures.

    Args:
        architecture: The architecture, with the settings to test.
        task: The task to test it on. By default a short `index` task.
    """
    require_instance(architecture, Architecture)
    config = Config(task=task or SMALL_TASK, model=architecture)
    refuse(architecture, architecture_problems(Programs(config)))


def architecture_problems(programs: Programs) -> Iterator[str]:
    found = on_a_model(programs, _observe)
    task = programs.config.task
    logits = found["logits"]
    batch = found["batch"]
    if not is_finite(logits):
        yield "its logits are not finite. Look for a division by 0, or a mask that hides every key"
    if not is_close(found["beside_others"], logits[0]):
        yield "an example's logits depend on the rest of its batch. Never mix along the first axis"
    if not is_close(found["last_only"], logits[:, -batch.answer.shape[1] :]):
        yield "with `last`, its logits differ from those at the last positions without it"
    if holds_answers(task, batch) and not is_close(*found["before_cuts"]):
        yield (
            f"a position sees later tokens, and those of {task.name} give its answer away. Make "
            "the attention causal"
        )
    if found["drops_embedding"]:
        yield "its encoding's position embedding is never added. Call jaxattn.add_positions"
    if "keys" in found and not is_close(found["keys"][-2], found["keys"][-1]):
        yield (
            "it gives one token different keys at different positions, and declares no position "
            "embedding, so head scores would call a positional head symbolic. Add the embedding "
            "as jaxattn.site('position_embedding', added), in the shape of the hidden vectors. If "
            "there is none, as in a recurrent layer, declare zeros"
        )


def _observe(config: Config, model: Model, batch: Example) -> dict[str, Any]:
    logits, activations = model(batch)
    tokens = batch.tokens
    size = model.signature.vocabulary_size
    changed = (tokens + 1) % size
    length = tokens.shape[1]
    others = changed.at[0].set(tokens[0])
    # Each example's tokens change from a cut of its own on, and its earlier logits must not.
    cuts = np.linspace(length - 1, 1, len(tokens)).round()
    is_before = np.arange(length)[None] < cuts[:, None]
    cut = jnp.where(np.expand_dims(is_before, tuple(range(2, tokens.ndim))), tokens, changed)
    both = model(replace(batch, tokens=cut)).logits, logits
    found = {
        "batch": batch,
        "logits": logits,
        "beside_others": model(replace(batch, tokens=others)).logits[0],
        "before_cuts": [one * is_before[:, -one.shape[1] :, None] for one in both],
        "last_only": model(batch, last=batch.answer.shape[1]).logits,
        "drops_embedding": False,
    }
    layers = [] if "position_embedding" in activations else model.attention_layers()
    if layers:
        found["drops_embedding"] = all(_has_embedding(one.encoding, one.geometry) for one in layers)
        repeated = replace(batch, tokens=jnp.broadcast_to(tokens[:, :1], tokens.shape))
        keys = model(repeated).activations["layer_0.key"][0]
        if len(keys) == length > 1:  # Scores refuse a layer whose keys are not those of tokens.
            found["keys"] = keys
    return found


def _has_embedding(encoding: Encoding, geometry: Any) -> bool:
    params = encoding.init_embedding(seeded_key(0), geometry)
    return encoding.embed(params, jnp.arange(geometry.length), geometry) is not None


def check_encoding(encoding: Encoding, task: Task | None = None) -> None:
    """Raise an `InputError` that says how a position encoding breaks its contract, if it does.

    A transformer that uses it must pass `check_architecture`, and `rotate` must be linear in the
    vectors, since the head scores rely on that.

    Args:
        encoding: The encoding, with the settings to test.
        task: The task to test it on. By default a short `index` task.
    """
    require_instance(encoding, Encoding)
    programs = Programs(
        Config(task=task or SMALL_TASK, model=Transformer(layers=1, position=encoding))
    )
    refuse(encoding, encoding_problems(programs))
    refuse(encoding, architecture_problems(programs))


def encoding_problems(programs: Programs) -> Iterator[str]:
    def both_sides(config: Config, model: Model, batch: Example) -> list[tuple[Any, Any]]:
        layers = model.attention_layers()
        if not layers:
            return []
        length = batch.tokens.shape[1]
        geometry = layers[0].geometry
        shape = (2, 1, length, geometry.heads, geometry.query_key_width)
        x, y = jax.random.normal(seeded_key(0), shape)
        rotate = partial(layers[0].rotate, positions=jnp.arange(length))
        return [(rotate(x - 2 * y), rotate(x) - 2 * rotate(y))]

    if not all(is_close(*sides) for sides in on_a_model(programs, both_sides)):
        yield "`rotate` is not linear in the vectors, so head scores would be wrong under it"


def freezing_problems(programs: Programs) -> Iterator[str]:
    """Freezing a head must reach its share of the parameters that its encoding makes."""
    config = programs.config
    freezes = any(one.update_factor() is not None for one in config.train.steering)
    if not freezes:
        return
    missed: list[str] = []

    def look() -> None:
        model = Model.init(config.model, programs.signature, seeded_key(0))
        for layer in model.attention_layers():
            missed.extend(_out_of_reach(layer.encoding, layer.geometry))

    shapes_of(look)
    for name in missed:
        yield (
            f"its parameter '{name}' has values for each head, and would go on training in a "
            "frozen one. Keep those values in a parameter `table`, with the heads as its second "
            "axis"
        )


def _out_of_reach(encoding: Encoding, geometry: Geometry) -> Iterator[str]:
    """A parameter has values for each head if its shape follows the number of heads."""
    params = encoding.init_bias(seeded_key(0), geometry)
    doubled = encoding.init_bias(seeded_key(0), replace(geometry, heads=2 * geometry.heads))
    every_head = jnp.ones(geometry.heads, bool)
    for name, array in params.items():
        is_shared = name in doubled and np.shape(array) == np.shape(doubled[name])
        entries = entries_of_heads(["position", name], np.shape(array), every_head, None)
        if not is_shared and entries is None:
            yield name


def check_probe(
    probe: Probe, task: Task | None = None, architecture: Architecture | None = None
) -> None:
    """Raise an `InputError` that says how a probe breaks its contract, if it does.

    It must run under `jit` and `vmap`, give real and named results, and give the same twice.

    Args:
        probe: The probe, with the settings to test.
        task: The task to test it on. By default a short `index` task.
        architecture: The network to test it on. By default a small transformer.
    """
    require_instance(probe, Probe)
    programs = Programs(Config(task=task or SMALL_TASK, model=architecture or SMALL_MODEL))

    def twice(config: Config, model: Model, batch: Example) -> list[Any]:
        pair = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model)
        return [jax.vmap(lambda one: probe(one, config.task, batch))(pair) for _ in range(2)]

    first, second = map(jax.tree.leaves, on_a_model(programs, twice))
    if any(map(np.iscomplexobj, first)):
        refuse(probe, ["its results must be real. Give the two parts of a complex number"])
    if not all(np.allclose(*both, equal_nan=True) for both in zip(first, second, strict=True)):
        refuse(probe, ["two calls give different results. Draw randomness from a fixed JAX key"])
