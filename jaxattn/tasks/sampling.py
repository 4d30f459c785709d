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
    is_earlier_tie = (noise[None] == noise[:, None]) & (order[None] < order[:, None])
    is_smaller = noise[None] < noise[:, None]
    return jnp.sum(is_smaller | is_earlier_tie, axis=1)


def weighted_index(
    weights: Int[Array, " option"] | Bool[Array, " option"], noise: Float[Array, ""]
) -> Int[Array, ""]:
    """Choose an index with a probability in proportion to its weight.

    The weights must add up to less than 2 ** 24, so that float32 holds their sums exactly.
    """
    # Several times faster than jnp.cumsum and argmax on so few options.
    upper_triangle = np.tri(len(weights), dtype=np.float32).T
    cumulative = jnp.dot(weights.astype(jnp.float32), upper_triangle, precision="highest")
    total = cumulative[-1].astype(int)
    return jnp.sum(cumulative <= uniform_index(total, noise))


def first_accepted(attempt: Callable, blank: Any, key: PRNGKeyArray, most: int) -> Any:
    """Sample by rejection.

    Args:
        attempt: `attempt(key, number, before)` gives a result, and whether to accept it. From the
            result `before` it may read only what attempt 0 chose, and all later ones kept.
        blank: A pytree that is shaped like a result. Attempt 0 gets it as `before`.
        key: A JAX random key, which every attempt gets.
        most: The most attempts to make.

    Returns:
        The first result that is accepted, or else the last.
    """

    @jax.custom_batching.custom_vmap
    def draw(key: PRNGKeyArray) -> Any:
        def is_unfinished(state: tuple) -> Array:
            tried, _, is_accepted = state
            return (tried < most) & ~is_accepted

        def retry(state: tuple) -> tuple:
            tried, before, _ = state
            result, is_accepted = attempt(key, tried, before)
            return tried + 1, result, is_accepted

        start = (jnp.array(0), jax.tree.map(jnp.asarray, blank), jnp.array(False))
        _, result, _ = jax.lax.while_loop(is_unfinished, retry, start)
        return result

    @draw.def_vmap
    def draw_batch(axis_size: Any, in_batched: Any, keys: Any) -> tuple:
        del axis_size, in_batched
        out_batched = jax.tree.map(lambda _: True, blank)
        return _first_accepted_in_batch(attempt, blank, keys, most), out_batched

    return draw(key)


def _first_accepted_in_batch(
    attempt: Callable, blank: Any, keys: Shaped[PRNGKeyArray, " batch"], most: int
) -> Any:
    """Give the same results as `first_accepted` would for each key, but sooner.

    Under vmap, a plain loop would rerun every example until the unluckiest succeeds. Here each
    round shares all the slots of the batch among the examples that are still open.
    """
    size = len(keys)
    slots = jnp.arange(size)

    def is_unfinished(state: tuple) -> Array:
        _, is_open, _ = state
        return is_open.any()

    def try_round(state: tuple) -> tuple:
        tried, is_open, results = state
        open_count = is_open.sum()
        (open_examples,) = jnp.nonzero(is_open, size=size)
        owner = open_examples[slots % open_count]  # The example for which each slot works.
        turn = slots // open_count
        attempts_each = size // open_count
        number = tried + turn
        before = jax.tree.map(lambda array: array[owner], results)
        drawn, is_accepted = jax.vmap(attempt)(keys[owner], number, before)

        is_final = (is_accepted | (number >= most - 1)) & (turn < attempts_each)
        final_slots = jnp.where(is_final, slots, size)
        first_final = jnp.full(size, size).at[owner].min(final_slots)
        # An example that is still open keeps a result of its own, to hand on as `before`.
        taken = jnp.where(first_final < size, first_final, jnp.cumsum(is_open) - 1)

        def update(new: Array, old: Array) -> Array:
            return jax.vmap(jnp.where)(is_open, new[taken], old)

        results = jax.tree.map(update, drawn, results)
        return tried + attempts_each, is_open & (first_final == size), results

    blanks = jax.tree.map(lambda array: jax.lax.broadcast(array, [size]), blank)
    start = (jnp.array(0), jnp.ones(size, bool), blanks)
    _, _, results = jax.lax.while_loop(is_unfinished, try_round, start)
    return results
