"""Turning uniform noise into choices.

Each call to the random generator costs more, in time and in compilation, than the rest of a small
sampler. So the samplers draw all their noise at once.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def uniform_index(
    count: int | Int[Array, "*#shape"], noise: Float[Array, "*#shape"]
) -> Int[Array, "*shape"]:
    """Turn uniform noise into integers from 0 up to, but not including, `count`."""
    return jnp.minimum(noise * count, count - 1).astype(int)


def permutation(noise: Float[Array, " item"]) -> Int[Array, " item"]:
    """Rank the noise, which gives a uniformly random permutation.

    On so few items, comparing all pairs is faster than sorting.
    """
    order = jnp.arange(len(noise))
    earlier_tie = (noise[None] == noise[:, None]) & (order[None] < order[:, None])
    return jnp.sum((noise[None] < noise[:, None]) | earlier_tie, axis=1)


def weighted_index(
    weights: Int[Array, " option"] | Bool[Array, " option"], noise: Float[Array, ""]
) -> Int[Array, ""]:
    """Choose an index with a probability in proportion to its weight.

    The weights must add up to less than 2 ** 24, so that float32 holds their sums exactly.
    """
    # Several times faster than jnp.cumsum and argmax on so few options.
    cumulative = jnp.dot(weights.astype(jnp.float32), jnp.tri(len(weights)).T, precision="highest")
    return jnp.sum(cumulative <= uniform_index(cumulative[-1].astype(int), noise))
