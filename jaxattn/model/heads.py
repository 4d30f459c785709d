"""Naming heads, and finding their parts of an `Attention`'s parameters."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool
from pydantic import NonNegativeInt

HeadList = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]  # As (layer, head).


def heads_among(heads: Any, layer: int, count: int) -> Bool[Array, " head"]:
    """Return which of a layer's `count` heads are in a `HeadList`, which may be traced."""
    listed = jnp.asarray(heads, int).reshape(-1, 2)
    layers, numbers = listed.T[..., None]
    matches = (layers == layer) & (numbers == jnp.arange(count)[None])
    return jnp.any(matches, axis=0)


def require_heads(heads: HeadList, counts: Sequence[int]) -> None:
    """Refuse a head that the model lacks. `counts` has the number of heads in each layer."""
    last_layer = len(counts) - 1
    for layer, head in heads:
        if layer > last_layer or head >= counts[layer]:
            last_head = counts[min(layer, last_layer)] - 1
            raise ValueError(
                f"there is no head [{layer}, {head}]. Layers run from 0 to {last_layer} "
                f"and heads from 0 to {last_head}."
            )


def entries_of_heads(
    path: Sequence[str], shape: tuple[int, ...], chosen: Bool[Array, " head"], key_heads: int | None
) -> Bool[Array, "..."] | None:
    """Return which entries of the parameter at `path` in an `Attention` the `chosen` heads use.

    That includes keys and values that they share. It is None if it belongs to no one head.
    """
    name = ".".join(path)
    if name == "output.kernel":
        axis = 0
    elif name == "position.table" and shape[1:2] == chosen.shape:
        axis = 1
    elif path[0] in ("query", "key", "value"):
        axis = -1
    else:
        return None
    if path[0] in ("key", "value"):
        chosen = chosen.reshape(key_heads or len(chosen), -1).any(axis=1)
    entries = jnp.repeat(chosen, shape[axis] // len(chosen))
    return jax.lax.broadcast_in_dim(entries, shape, [axis % len(shape)])
