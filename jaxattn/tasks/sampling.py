"""Turning uniform noise into choices.

Each call to the random generator costs more, in time and in compilation, than the rest of a small
sampler. So the samplers draw all their noise at once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped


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
    cumulative = jnp.dot(
        weights.astype(jnp.float32), np.tri(len(weights), dtype="f").T, precision="highest"
    )
    return jnp.sum(cumulative <= uniform_index(cumulative[-1].astype(int), noise))


def first_accepted(attempt: Callable, blank: Any, key: PRNGKeyArray, most: int) -> Any:
    """Rejection sampling: the first result that is accepted, or else the last of `most`.

    `attempt(key, number, before)` gives a result shaped like `blank`, and whether to accept it.
    From `before` it may read only what attempt 0 chose, and all later ones kept.

    Under vmap, a plain loop would rerun every lane until the unluckiest succeeds. Here the lanes
    that are done make the next attempts for the others, which gives the same results sooner.
    """

    def for_lanes(keys: Shaped[PRNGKeyArray, " lane"]) -> Any:
        count = len(keys)
        lanes = jnp.arange(len(keys))

        def share_out(state: tuple) -> tuple:
            tried, is_open, results = state
            waiting = is_open.sum()
            owner = jnp.nonzero(is_open, size=count)[0][lanes % waiting]
            turn = lanes // waiting
            before = jax.tree.map(lambda array: array[owner], results)
            drawn, is_accepted = jax.vmap(attempt)(keys[owner], tried + turn, before)
            is_final = (is_accepted | (tried + turn >= most - 1)) & (turn < count // waiting)
            first = jnp.full(count, count).at[owner].min(jnp.where(is_final, lanes, count))
            # An example that is still open keeps a result of its own, to hand on as `before`.
            taken = jnp.where(first < count, first, jnp.cumsum(is_open) - 1)
            results = jax.tree.map(
                lambda new, old: jax.vmap(jnp.where)(is_open, new[taken], old), drawn, results
            )
            return tried + count // waiting, is_open & (first == count), results

        blanks = jax.tree.map(lambda array: jax.lax.broadcast(array, [count]), blank)
        start = jnp.array(0), jnp.ones(count, bool), blanks
        return jax.lax.while_loop(lambda state: state[1].any(), share_out, start)[2]

    @jax.custom_batching.custom_vmap
    def draw(key: PRNGKeyArray) -> Any:
        shapes = jax.tree.map(jnp.asarray, blank)

        def retry(state: tuple) -> tuple:
            return state[0] + 1, *attempt(key, state[0], state[1])

        start = jnp.array(0), shapes, jnp.array(False)
        return jax.lax.while_loop(lambda state: (state[0] < most) & ~state[2], retry, start)[1]

    draw.def_vmap(lambda _, __, keys: (for_lanes(keys), jax.tree.map(lambda _: True, blank)))
    return draw(key)
