"""Running a large model one layer at a time, so that one layer's attention is in memory at once.

Each layer becomes a model of its own, whose input is edited to be the output of the one before.
The usual probes measure it, and all layers share a compilation.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model, Signature, Transformer
from jaxattn.probes import Labelled, PlaneScores, Scores
from jaxattn.runtime.compiling import Compiled, pinned_numerics
from jaxattn.runtime.workers import worker_devices


def run_by_layer(
    model: Model,
    tokens: Sequence[int],
    probes: tuple[Scores | PlaneScores, ...] = (),
    on_layer: Callable[[int], None] = lambda _: None,
    last: int = 1,
) -> tuple[Float[np.ndarray, "last vocabulary"], dict[str, Labelled]]:
    """The log-probabilities after the `last` tokens, and each layer's results and `attention`."""
    whole = model.architecture
    assert isinstance(whole, Transformer)
    if model.edits or model.steering:
        raise InputError(
            "A model with edits or steering cannot be scored a layer at a time. Apply the "
            "probe to it whole, as in jaxattn.probes.Scores().of(model, examples)."
        )
    shared = {name: part for name, part in model.params.items() if not name.startswith("layer_")}
    with pinned_numerics():
        ids = jnp.array([tokens])
        results = []
        device = worker_devices()[0]
        hidden = jnp.asarray(shared["tokens"]["embedding"])[ids] * whole.embedding_scale
        geometry = whole.geometry(model.signature)
        positions = jnp.arange(len(tokens))
        added = whole.position.embed(shared.get("position", {}), positions, geometry)
        hidden = hidden if added is None else hidden + added[None]
        for layer in range(whole.layers):
            single = whole.model_copy(update={"layers": 1, "windows": (whole.window(layer),)})
            params = shared | {"layer_0": model.params[f"layer_{layer}"]}
            shapes = jax.tree.structure(params), tuple(map(np.shape, jax.tree.leaves(params)))
            compiled = _compiled(single, model.signature, probes, len(tokens), last, *shapes)
            hidden, logits, found = compiled(device, params, ids, hidden)
            results.append(jax.device_get(found))
            on_layer(1)
        log_probabilities = np.asarray(jax.nn.log_softmax(logits))
    return log_probabilities, {name: _joined([one[name] for one in results]) for name in results[0]}


@lru_cache(maxsize=64)  # As `jax.jit` would, for the prompts and checkpoints that follow.
def _compiled(
    architecture: Transformer,
    signature: Signature,
    probes: tuple[Scores | PlaneScores, ...],
    length: int,
    last: int,
    structure: Any,
    shapes: tuple[tuple[int, ...], ...],
) -> Compiled:
    floats = partial(jax.ShapeDtypeStruct, dtype=jnp.float32)
    params = structure.unflatten(map(floats, shapes))
    inputs = jax.ShapeDtypeStruct((1, length), jnp.int32), floats((1, length, architecture.width))
    function = partial(_one_layer, architecture, signature, probes, last)
    return Compiled(function, params, *inputs, effort="large")


def _one_layer(
    architecture: Transformer,
    signature: Signature,
    probes: tuple[Scores | PlaneScores, ...],
    last: int,
    params: dict[str, Any],
    tokens: Int[Array, "1 length"],
    hidden: Float[Array, "1 length width"],
) -> tuple[Float[Array, "1 length width"], Float[Array, "last vocabulary"], dict[str, Labelled]]:
    """The layer's output, the last logits if it were the final layer, and the probes' results."""
    plain = Model(architecture, signature, params)
    model = plain.with_edits(Edit("layer_0.input", hidden))
    examples = Example(tokens, tokens)
    activations = model(tokens).activations
    output = activations["layer_0.output"]
    logits = plain(tokens[:, -last:], edits=[Edit("layer_0.output", output[:, -last:])]).logits
    found: dict[str, Labelled] = {}
    for probe in probes:  # A head's shuffles are summed up later, over all the prompts.
        found |= (probe.by_shuffle if isinstance(probe, Scores) else probe.of)(model, examples)
    found["attention"] = Labelled(
        activations["layer_0.pattern"][:, :, -1], ["layer", "head", "position"]
    )
    return output, logits[0], found


def _joined(layers: Sequence[Labelled]) -> Labelled:
    dims = [dim for dim, _ in layers[0].axes]
    if "layer" not in dims:
        return layers[0]
    return Labelled(np.concatenate([layer.values for layer in layers]), dims)
