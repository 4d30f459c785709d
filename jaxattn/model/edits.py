"""Edits to activations. They are data and not hooks, so they can be traced and vmapped."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError

BY_QUERY_AND_KEY = ("logits", "pattern")  # At the other sites, the position follows the batch.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edit:
    """Replace the activation at `site` by `value` wherever `mask` is true.

    Attributes:
        site: The name of an activation, such as `layer_0.head_output`.
        value: The new values. They broadcast to the activation's shape, and may be traced.
        mask: Where to use them. It broadcasts too, and may be traced.
        basis: Orthonormal columns. If given, only those directions of the last axis are replaced.
        keep: If given, this multiple of the activation is added to `value`. So 1 makes the edit an
            addition, and a `value` of 0 makes it a scaling.

    Example:
        >>> import jax.numpy as jnp, jaxattn
        >>> edit = jaxattn.Edit("embedding", 0.0, mask=jnp.array([True, False]))
        >>> edit.apply(jnp.array([3.0, 4.0])).tolist()
        [0.0, 4.0]
    """

    site: str = field(metadata={"static": True})
    value: Any
    mask: Any = True
    basis: Any = None
    keep: Any = None

    def apply(self, activation: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Return `activation` with this edit made."""
        try:
            mask = jnp.broadcast_to(self.mask, activation.shape)
            value = jnp.broadcast_to(self.value, activation.shape)
        except ValueError:
            raise InputError(
                f"The activation at {self.site} has shape {activation.shape}, but the edit's value "
                f"has {jnp.shape(self.value)} and its mask {jnp.shape(self.mask)}. A probe runs a "
                "few examples at a time, so a model's edits must be alike for all examples."
            ) from None
        if self.keep is not None:
            value = value + self.keep * activation
        if self.basis is not None:
            basis = jnp.asarray(self.basis)
            width = activation.shape[-1]
            if basis.ndim != 2 or len(basis) != width:
                raise InputError(f"A subspace at {self.site} needs vectors of {width} numbers.")
            with jax.default_matmul_precision("float32"):
                value = activation + (value - activation) @ basis @ basis.T
        return jnp.where(mask, value.astype(activation.dtype), activation)

    def cropped(self, shape: tuple[int, ...], length: int) -> "Edit":
        """Cut an edit of all `length` positions down to a site that holds only the last few.

        Args:
            shape: The shape of the activation.
            length: The length of the model's input.

        Returns:
            An edit that broadcasts to `shape`.
        """
        position_axis = 2 if self.site.endswith(BY_QUERY_AND_KEY) else 1
        axis = position_axis - len(shape)  # From the end, as broadcasting counts.

        def crop(array: Any) -> Any:
            if jnp.ndim(array) < -axis:
                return array
            kept = shape[axis]
            if kept < length and jnp.shape(array)[axis] == length:
                return jnp.take(array, jnp.arange(length - kept, length), axis)
            return array

        return replace(self, value=crop(self.value), mask=crop(self.mask))
