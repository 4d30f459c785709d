"""Whether a metric's mean change can be told from no change, so that one may divide by it."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_STANDARD_ERRORS = 3
_ROUNDING = 1e-5  # As a share of the metric's size, after a forward pass in float32.


def noise_level(
    before: Float[Array, " batch"], after: Float[Array, " batch"], counts: Bool[Array, " batch"]
) -> Float[Array, ""]:
    """Return the largest mean change that the choice of examples, or rounding, would explain.

    A single example is no sample of anything, so only rounding counts for it.
    """
    variance = jnp.var(after - before, where=counts)
    standard_error = jnp.sqrt(variance / jnp.maximum(counts.sum() - 1, 1))
    size = jnp.maximum(abs(before), abs(after)).mean(where=counts)
    return _STANDARD_ERRORS * standard_error + _ROUNDING * size


def clear_gap(
    before: Float[Array, " batch"], after: Float[Array, " batch"], counts: Bool[Array, " batch"]
) -> Float[Array, ""]:
    """Return the mean change over the examples that count, or NaN if it is within noise."""
    gap = (after - before).mean(where=counts)
    return jnp.where(abs(gap) > noise_level(before, after, counts), gap, jnp.nan)
