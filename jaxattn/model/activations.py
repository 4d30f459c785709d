"""Named activation sites: reading them, and editing them as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError, suggest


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
                f"has {jnp.shape(self.value)} and its mask {jnp.shape(self.mask)}."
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
        self, edits: Sequence[Edit] = (), prefix: str = "", seen: dict[str, Array] | None = None
    ) -> None:
        self.edits, self.prefix = edits, prefix
        self.seen = {} if seen is None else seen

    def __call__(self, name: str, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        site = self.prefix + name
        for edit in self.edits:
            if edit.site == site:
                activation = edit.apply(activation)
        self.seen[site] = activation
        return activation

    def within(self, name: str) -> "Tap":
        return Tap(self.edits, f"{self.prefix}{name}.", self.seen)

    def require_edits_applied(self) -> None:
        for edit in self.edits:
            if edit.site not in self.seen:
                raise InputError(f"Unknown site '{edit.site}'. {suggest(edit.site, self.seen)}")
