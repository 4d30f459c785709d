"""Positional relation functions (PRFs), written as plain functions of positions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.errors import InputError

_MOST_TABULATED = 320


class Pairs(NamedTuple):
    """The positions of every query and key, shaped to broadcast to (batch, query, key)."""

    query: Int[Array, "1 query 1"]
    key: Int[Array, "1 1 key"]
    scale: Int[Array, "batch 1 1"] | None = None

    @classmethod
    def of(
        cls,
        at_queries: Int[Array, " query"],
        at_keys: Int[Array, " key"],
        scale: Any = None,
    ) -> "Pairs":
        """`scale` has a value for each example, if they have any."""
        hint = None if scale is None else jnp.asarray(scale)[:, None, None]
        return cls(at_queries[None, :, None], at_keys[None, None, :], hint)


def takes_scale(label: Callable) -> bool:
    """A default would leave it unclear whether the third parameter is meant for the scale."""
    parameters = inspect.signature(label).parameters.values()
    positional = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    if len(positional) > 2 and positional[2].default is not inspect.Parameter.empty:
        name = positional[2].name
        raise InputError(
            f"The relation function's third parameter, {name}, has a default. Drop the default if "
            f"it is the scale. Otherwise make it keyword-only, as in `lambda i, j, *, {name}=...`."
        )
    return len(positional) > 2


@dataclass(frozen=True)
class Relation:
    """A label in `range(count)` for each query i and key j, as in `lambda i, j: i - j == 1`.

    `label` may take the example's scale as a third argument. It is given whole arrays if it can
    take them. If it cannot, as with an `if`, it is tabulated one pair at a time.
    """

    label: Callable[..., Any]
    count: int

    def __call__(self, pairs: Pairs) -> Int[Array, "#batch query key"]:
        """Labels out of range become `count`, which no table has a row for."""
        arguments = pairs if takes_scale(self.label) else pairs[:2]
        if any(argument is None for argument in arguments):
            raise InputError(
                "The position encoding needs a scale hint, and these examples have none. Set "
                "task.form=hinted, give your examples a `scale`, or pass scale= to the model."
            )
        try:
            labels = self.label(*arguments)
        except InputError:
            raise
        except (TypeError, ValueError):
            labels = self._looked_up(pairs)
        labels = jnp.where(pairs.key > pairs.query, 0, labels)  # The causal mask hides these.
        return jnp.where((labels < 0) | (labels > self.count), self.count, labels).astype(jnp.int32)

    def _looked_up(self, pairs: Pairs) -> Int[Array, "#batch query key"]:
        size = pairs.key.size + 1  # Scores ask about a query that follows all the keys.
        if size > _MOST_TABULATED:
            raise InputError(
                f"Past {_MOST_TABULATED - 1} positions, a relation function must work on whole "
                "arrays. Use jnp.where in place of `if`."
            )
        queries, keys = np.tril_indices(size)
        scales = [(n,) for n in range(1, size)] if takes_scale(self.label) else [()]
        table = np.zeros((len(scales), size, size), np.int32)
        for plane, scale in zip(table, scales, strict=True):
            plane[queries, keys] = np.frompyfunc(self.label, 2 + len(scale), 1)(
                queries, keys, *scale
            )
        index = pairs.scale - 1 if pairs.scale is not None and scales[0] else 0
        return (
            jnp.asarray(table)
            .at[index, pairs.query, pairs.key]
            .get(mode="fill", wrap_negative_indices=False)
        )
