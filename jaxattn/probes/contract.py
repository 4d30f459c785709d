"""The contract that every probe keeps."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, Transformer
from jaxattn.settings import Component
from jaxattn.tasks import Task

if TYPE_CHECKING:
    import xarray as xr


@jax.tree_util.register_pytree_node_class
class Labelled:
    """An array with named axes: `Labelled(scores, ["layer", "head"])`.

    An axis is labelled 0, 1, ... unless `labels` has its name.
    """

    def __init__(
        self, values: Any, dims: Sequence[str], labels: Mapping[str, Sequence] | None = None
    ) -> None:
        shape, given = jnp.shape(values), labels or {}
        if len(dims) != len(shape):
            raise InputError(f"Labelled got an array of shape {shape} but the axes {list(dims)}.")
        self.values = values
        self.axes = tuple(
            (dim, tuple(np.asarray(given.get(dim, range(size))).tolist()))
            for dim, size in zip(dims, shape, strict=True)
        )
        if tuple(len(labels) for _, labels in self.axes) != shape:
            raise InputError(f"Labelled's labels do not fit an array of shape {shape}.")

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes, in order."""
        return tuple(dim for dim, _ in self.axes)

    def to_xarray(self) -> "xr.DataArray":
        """Return the same values as an xarray array, whose coordinates are the labels."""
        import xarray as xr

        coords = {dim: list(labels) for dim, labels in self.axes}
        return xr.DataArray(np.asarray(self.values), coords, self.dims)

    def tree_flatten(self) -> tuple:
        return (self.values,), self.axes

    @classmethod
    def tree_unflatten(cls, axes: tuple, leaves: Sequence) -> "Labelled":
        labelled = object.__new__(cls)  # Under vmap the values have more axes than names.
        labelled.values, labelled.axes = leaves[0], axes
        return labelled


Measurements = Mapping[str, Labelled | Array]


class Probe(Component):
    """A measurement that can be recorded in training or replayed afterwards.

    Attributes:
        examples: How many of the evaluation examples it is given. `None` is all of them.
    """

    examples: PositiveInt | None = None

    @abstractmethod
    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        """Named scalars or `Labelled` arrays for one model. It runs under `jit` and `vmap`."""

    def __call__(self, model: Model, task: Task, examples: Example) -> dict[str, Labelled]:
        """`measure`, on this probe's share of the examples, with every result labelled."""
        if not all(map(isinstance, (model, task, examples), (Model, Task | None, Example))):
            raise InputError(
                "A probe is called on a Model, a Task and an Example, such as task.batch(key, 64)."
            )
        results = self.measure(model, task, self.choose(examples))
        if not isinstance(results, Mapping):
            raise InputError(f"Probe {self.name} must return a dict, as in {{'name': value}}.")
        return {name: self._labelled(name, result) for name, result in results.items()}

    def choose(self, examples: Example) -> Example:
        return examples[: self.examples]

    def _labelled(self, name: str, result: Any) -> Labelled:
        if not isinstance(result, Labelled):
            if jnp.ndim(result):
                raise InputError(
                    f"Probe {self.name} returned '{name}' with shape {jnp.shape(result)}. "
                    "Name its axes, as in jaxattn.Labelled(values, ['layer', 'head'])."
                )
            result = Labelled(result, [])
        dims = [dim for dim, _ in result.axes]
        if not all(isinstance(one, str) and one for one in (name, *dims)):
            raise InputError(f"Probe {self.name} must name its results and their axes with text.")
        if len(set(dims)) < len(dims):
            raise InputError(f"Probe {self.name} repeats an axis in '{name}'. Name each apart.")
        if reserved := {"member", "step"} & {name, *dict(result.axes)}:
            raise InputError(f"Probe {self.name} may not use the name '{reserved.pop()}'.")
        return result


def by_layer(activations: Mapping[str, Array], site: str) -> Float[Array, "batch layer ..."]:
    """One site of every layer, such as `pattern`, stacked after the batch axis."""
    layers = sum(name.endswith(f".{site}") for name in activations)
    if not layers:
        raise InputError(f"This model has no '{site}' activations, which the probe needs.")
    return jnp.stack([activations[f"layer_{layer}.{site}"] for layer in range(layers)], axis=1)


def transformer_of(model: Model, probe: Probe) -> Transformer:
    if not isinstance(model.architecture, Transformer):
        raise InputError(
            f"The probe {probe.name} needs the model `transformer`, not "
            f"{model.architecture.name}. Choose other probes, as in evaluate.probes=[]."
        )
    return model.architecture
