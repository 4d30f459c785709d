"""The contract that every probe keeps."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import islice, product
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Attention, Model
from jaxattn.model.kernels import Kernels
from jaxattn.positions import Encoding, Geometry
from jaxattn.runtime.display import html_table
from jaxattn.settings import Component
from jaxattn.tasks import Task

if TYPE_CHECKING:
    import xarray as xr

_MOST_SHOWN = 32


@jax.tree_util.register_pytree_node_class
class Labelled:
    """An array with named axes, as probes return it. It is a pytree, so it passes through `jit`.

    Args:
        values: The array.
        dims: A name for each of its axes.
        labels: The labels along some of those axes, by name. The others count 0, 1, 2 and so on.

    Example:
        >>> import jaxattn, numpy as np
        >>> jaxattn.Labelled(np.zeros((3, 2)), ["layer", "head"])
        Labelled(layer: 3, head: 2)
    """

    def __init__(
        self, values: Any, dims: Sequence[str], labels: Mapping[str, Sequence] | None = None
    ) -> None:
        shape = jnp.shape(values)
        if len(dims) != len(shape):
            raise InputError(f"Labelled got an array of shape {shape} but the axes {list(dims)}.")
        labels = labels or {}
        axes = []
        for dim, size in zip(dims, shape, strict=True):
            along_dim = np.asarray(labels.get(dim, range(size))).tolist()
            if len(along_dim) != size:
                raise InputError(f"Labelled's labels do not fit an array of shape {shape}.")
            axes.append((dim, tuple(along_dim)))
        self.values = values
        self.axes = tuple(axes)

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes, in order."""
        return tuple(dim for dim, _ in self.axes)

    def to_xarray(self) -> "xr.DataArray":
        """Return the same values as an xarray array, whose coordinates are the labels."""
        import xarray as xr

        coords = {dim: list(labels) for dim, labels in self.axes}
        return xr.DataArray(np.asarray(self.values), coords, self.dims)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {len(labels)}" for dim, labels in self.axes)
        return f"Labelled({sizes or self.values})"

    def _repr_html_(self) -> str:
        cells = product(*[labels for _, labels in self.axes])
        rows = []
        for cell, value in zip(islice(cells, _MOST_SHOWN), np.ravel(self.values), strict=False):
            row = dict(zip(self.dims, cell, strict=True))
            rows.append(row | {"value": value})
        return html_table(repr(self), rows)

    def tree_flatten(self) -> tuple:
        return (self.values,), self.axes

    @classmethod
    def tree_unflatten(cls, axes: tuple, leaves: Sequence) -> "Labelled":
        labelled = object.__new__(cls)  # Under vmap the values have more axes than names.
        labelled.values = leaves[0]
        labelled.axes = axes
        return labelled


Measurements = Mapping[str, Labelled | Array]


class Probe(Component):
    """A measurement of one model, which can be recorded in training or replayed afterwards.

    A subclass defines `measure`, and its annotated fields are its settings. `check_probe` tests it.

    Attributes:
        examples: How many of the evaluation examples it is given. `null` is all of them.

    Example:
        >>> import jaxattn
        >>> class Sureness(jaxattn.Probe):
        ...     def measure(self, model, task, examples):
        ...         return {"top_logit": model(examples, last=1).logits.max(axis=-1).mean()}
        >>> jaxattn.check_probe(Sureness(), jaxattn.tasks.Index(length=4))
    """

    examples: PositiveInt | None = None
    _is_slight: ClassVar[bool] = False  # If so, optimising its program takes longer than it saves.

    @abstractmethod
    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        """Measure one model. This runs under `jit` and `vmap`.

        Args:
            model: The network, with its weights at one step.
            task: The task that it was trained on.
            examples: A batch of evaluation examples.

        Returns:
            Scalars or `Labelled` arrays, by name.
        """

    def __call__(
        self, model: Model, task: Task, examples: Any, *, init_key: PRNGKeyArray | None = None
    ) -> dict[str, Labelled]:
        """Apply `measure` to this probe's share of the examples.

        Args:
            model: A network, such as `run.model(step)`.
            task: Its task, such as `run.member_task()`.
            examples: A batch, such as `run.examples` or `task.batch(key, 64)`.
            init_key: The key from which `Model.init` drew this model's first weights, for a probe
                whose baseline is the untrained model. Without it, a fixed key draws them.

        Returns:
            `Labelled` arrays by name, which the figures, `save` and `as_dataset` take.
        """
        examples = as_batch(examples)
        if not (
            isinstance(model, Model)
            and isinstance(task, Task | None)
            and isinstance(examples, Example)
        ):
            raise InputError(
                "A probe is called on a Model, a Task and an Example, such as run.examples."
            )
        with Kernels().pinned():
            examples = self.choose(examples)
            results = self.measure(model, task, examples)
            if not isinstance(results, Mapping):
                raise InputError(f"Probe {self.name} must return a dict, as in {{'name': value}}.")
            results = dict(results)
            for name, result in self._untrained(model, task, examples, init_key).items():
                if name in results:  # A subclass may have renamed it.
                    results[f"{name}_untrained"] = result
        return {name: self._labelled(name, result) for name, result in results.items()}

    def _untrained(
        self, model: Model, task: Task, examples: Example, init_key: PRNGKeyArray | None
    ) -> Measurements:
        """Return the results that need a baseline, as the model's first weights give them."""
        return {}

    def choose(self, examples: Example) -> Example:
        """Return those of the `examples` that this probe measures."""
        return examples[: self.examples]

    def _labelled(self, name: str, result: Any) -> Labelled:
        if not isinstance(result, Labelled):
            if jnp.ndim(result):
                raise InputError(
                    f"Probe {self.name} returned '{name}' with shape {jnp.shape(result)}. "
                    "Name its axes, as in jaxattn.Labelled(values, ['layer', 'head'])."
                )
            result = Labelled(result, [])
        dims = result.dims
        if not all(isinstance(word, str) and word for word in (name, *dims)):
            raise InputError(f"Probe {self.name} must name its results and their axes with text.")
        if len(set(dims)) < len(dims):
            raise InputError(f"Probe {self.name} repeats an axis in '{name}'. Name each apart.")
        reserved = {"member", "step"} & {name, *dims}
        if reserved:
            raise InputError(f"Probe {self.name} may not use the name '{reserved.pop()}'.")
        return result


def as_batch(examples: Any) -> Any:
    """Return a run's `examples` or an `Example` in JAX arrays, and anything else as it is."""
    if hasattr(examples, "as_batch"):
        examples = examples.as_batch()
    if isinstance(examples, Example):
        return jax.tree.map(jnp.asarray, examples)
    return examples


def by_layer(activations: Mapping[str, Array], site: str) -> Float[Array, "batch layer ..."]:
    """Stack one site of every layer, such as `pattern`, after the batch axis."""
    arrays = []
    layer = 0
    while f"layer_{layer}.{site}" in activations:
        arrays.append(activations[f"layer_{layer}.{site}"])
        layer += 1
    if not arrays:
        raise InputError(f"This model has no '{site}' activations, which the probe needs.")
    if len({array.shape for array in arrays}) > 1:
        raise InputError(
            f"The probe needs '{site}' to have one shape in all layers, and this model has "
            f"{[array.shape[1:] for array in arrays]}. Give its layers equally many heads."
        )
    return jnp.stack(arrays, axis=1)


def attention_layers(model: Model, probe: Probe) -> list[Attention]:
    """Return the model's `Attention` layers, for a probe that cannot do without them."""
    layers = model.attention_layers()
    if not layers:
        raise InputError(
            f"The probe {probe.name} needs a model that is built with jaxattn.Attention, outside "
            f"nn.scan and nn.remat, and {model.architecture.name} is not. Choose other probes, as "
            "in evaluate.probes=[]."
        )
    return layers


def shared_encoding(layers: Sequence[Attention], probe: Probe) -> tuple[Encoding, Geometry]:
    """Return the encoding and geometry of all layers, for a probe whose axes follow from them."""
    kinds = [(attention.encoding, attention.geometry) for attention in layers]
    try:
        is_shared = kinds.count(kinds[0]) == len(kinds)
    except jax.errors.TracerBoolConversionError:  # They differ in which traced number they hold.
        is_shared = False
    if not is_shared:
        raise InputError(
            f"The probe {probe.name} needs one encoding and one geometry in all layers. Give each "
            "Attention the same, or choose another probe."
        )
    return kinds[0]
