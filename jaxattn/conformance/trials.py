"""What the suites share: running own code as training would, on a few examples."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, Transformer
from jaxattn.runtime.compiling import Compiled
from jaxattn.runtime.randomness import seeded_key
from jaxattn.runtime.workers import worker_devices
from jaxattn.settings import Component, nest, with_numbers
from jaxattn.tasks import Index
from jaxattn.tasks.finite import example_batch
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs

SMALL_TASK = Index(length=4, symbols=4)
SMALL_MODEL = Transformer(layers=1, width=8)


def require_instance(given: Any, contract: type[Component]) -> None:
    if not isinstance(given, contract):
        kind = contract.__name__
        raise InputError(f"This check needs a jaxattn.{kind}, as in My{kind}(), not {given!r:.80}.")


def refuse(component: Component, problems: Iterable[str]) -> None:
    """Raise the first of the problems, if there is one."""
    problem = next(iter(problems), None)
    if problem:
        raise InputError(f"{component.name}: {problem}.")


def as_in_training(config: Config, function: Callable[[Config], Any]) -> Any:
    """Compile and call `function(config)`, with the traced settings as tracers."""
    numbers = config.numbers()
    config = config.as_trained()
    try:
        compiled = Compiled(lambda traced: function(with_numbers(config, traced)), numbers)
        return jax.device_get(compiled(worker_devices()[0], numbers))
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            "Your code needs the value of a number that is traced in training, such as a setting "
            "that is declared Traced. Use it in arithmetic only, with jnp.where in place of `if`. "
            f"JAX says: {str(error).splitlines()[0]}"
        ) from error


def on_a_model(programs: Programs, function: Callable[[Config, Model, Example], Any]) -> Any:
    """Call `function` with 8 examples and random weights, since initial zeros can hide a fault."""
    draw = np.random.default_rng(0).normal
    params = {
        name: (draw(size=leaf.shape) / np.sqrt(np.prod(leaf.shape[:-1]))).astype(np.float32)
        for name, leaf in programs.param_shapes.items()
    }

    def run(config: Config) -> Any:
        model = Model(
            config.model, programs.signature, nest(jax.tree.map(jax.numpy.asarray, params))
        )
        batch = example_batch(config.task, seeded_key(0), 8)
        return function(config, model, jax.tree.map(jax.numpy.asarray, batch))

    return as_in_training(programs.config, run)


def is_finite(tree: Any) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def is_close(one: Any, other: Any) -> bool:
    """Whether two arrays differ by no more than rounding."""
    return bool(np.abs(one - other).max(initial=0) <= 1e-3 * np.abs(other).max(initial=1e-3))
