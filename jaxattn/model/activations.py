"""Named activation sites: reading them, and editing them as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError, suggest

BY_QUERY_AND_KEY = ("logits", "pattern")  # At the other sites, the position follows the batch.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    """Replace the activation at `site` by `value` wherever `mask` is true.

    Both broadcast to the activation's shape, and both may be traced or vmapped. With a `basis` of
    orthonormal columns, only those directions of the last axis are replaced.
    """

    site: str = field(metadata={"static": True})
    value: Any
    mask: Any = True
    basis: Any = None

    def apply(self, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        try:
            mask, value = (jnp.broadcast_to(x, activation.shape) for x in (self.mask, self.value))
        except ValueError:
            raise InputError(
                f"The activation at {self.site} has shape {activation.shape}, but the edit's value "
                f"has {jnp.shape(self.value)} and its mask {jnp.shape(self.mask)}. A probe runs a "
                "few examples at a time, so a model's edits must be alike for all examples."
            ) from None
        if self.basis is not None:
            basis, width = jnp.asarray(self.basis), activation.shape[-1]
            if basis.ndim != 2 or len(basis) != width:
                raise InputError(f"A subspace at {self.site} needs vectors of {width} numbers.")
            value = activation + (value - activation) @ basis @ basis.T
        return jnp.where(mask, value.astype(activation.dtype), activation)


class Tap:
    """Passed through one forward pass, it applies the edits and collects the activations."""

    def __init__(
        self,
        edits: Sequence[Edit] = (),
        length: int = 0,
        prefix: str = "",
        seen: dict[str, Array] | None = None,
    ) -> None:
        self.edits, self.length, self.prefix = edits, length, prefix
        self.seen = {} if seen is None else seen

    def __call__(self, name: str, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        site = self.prefix + name
        for edit in self.edits_at(name):
            activation = self._cropped(edit, activation.shape).apply(activation)
        self.seen[site] = activation
        return activation

    def edits_at(self, *names: str) -> list[Edit]:
        return [edit for edit in self.edits if edit.site in [self.prefix + name for name in names]]

    def within(self, name: str) -> "Tap":
        return Tap(self.edits, self.length, f"{self.prefix}{name}.", self.seen)

    def _cropped(self, edit: Edit, shape: tuple[int, ...]) -> Edit:
        """An edit of every position, for a site that was computed for the last few only."""
        axis = (2 if edit.site.endswith(BY_QUERY_AND_KEY) else 1) - len(shape)

        def crop(array: Any) -> Any:
            if jnp.ndim(array) < -axis or not shape[axis] < jnp.shape(array)[axis] == self.length:
                return array
            return jnp.take(array, jnp.arange(self.length - shape[axis], self.length), axis)

        return replace(edit, value=crop(edit.value), mask=crop(edit.mask))

    def require_edits_applied(self) -> None:
        for edit in self.edits:
            if edit.site not in self.seen:
                raise InputError(f"Unknown site '{edit.site}'. {suggest(edit.site, self.seen)}")
