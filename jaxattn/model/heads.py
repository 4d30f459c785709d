"""Naming heads, and finding their parts of an `Attention`'s parameters."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool
from pydantic import NonNegativeInt

HeadList = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]  # As (layer, head).


def heads_among(heads: Any, layer: int, count: int) -> Bool[Array, " head"]:
    """Which of a layer's `count` heads are in a `HeadList`, which may be traced."""
    layers, numbers = jnp.asarray(heads, int).reshape(-1, 2).T[..., None]
    return jnp.any((layers == layer) & (numbers == jnp.arange(count)[None]), axis=0)


def require_heads(heads: HeadList, counts: Sequence[int]) -> None:
    """`counts` has the number of heads in each layer."""
    for layer, head in heads:
        if layer >= len(counts) or head >= counts[layer]:
            raise ValueError(
                f"there is no head [{layer}, {head}]. Layers run from 0 to {len(counts) - 1} "
                f"and heads from 0 to {counts[min(layer, len(counts) - 1)] - 1}."
            )


def entries_of_heads(
    path: Sequence[str], shape: tuple[int, ...], chosen: Bool[Array, " head"], key_heads: int | None
) -> Bool[Array, "..."] | None:
    """Which entries of the parameter at `path` in an `Attention` the `chosen` heads use.

    That includes keys and values that they share. It is None if it belongs to no one head.
    """
    axis = {"output.kernel": 0, "position.table": 1}.get(".".join(path), -1)
    is_shared = axis == 1 and shape[1:2] != chosen.shape
    if is_shared or (axis == -1 and path[0] not in ("query", "key", "value")):
        return None
    if path[0] in ("key", "value"):
        chosen = chosen.reshape(key_heads or len(chosen), -1).any(axis=1)
    entries = jnp.repeat(chosen, shape[axis] // len(chosen))
    return jax.lax.broadcast_in_dim(entries, shape, [axis % len(shape)])
