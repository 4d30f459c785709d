"""Positional relation functions (PRFs), written as plain functions of positions."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.errors import InputError

_MAX_TABLE_SIZE = 320


class Pairs(NamedTuple):
    """The positions of every query and key, shaped to broadcast to (batch, query, key).

    `pairs.query - pairs.key` is thus the distance within every pair.

    Attributes:
        query: The position of each query.
        key: The position of each key.
        scale: Each example's `Example.scale`, or None if the examples have none.
    """

    query: Int[Array, "#batch query 1"]
    key: Int[Array, "1 1 key"]
    scale: Int[Array, "batch 1 1"] | None = None

    @classmethod
    def of(
        cls,
        at_queries: Int[Array, " query"],
        at_keys: Int[Array, " key"],
        scale: Any = None,
    ) -> "Pairs":
        """Pair every query position with every key position.

        Args:
            at_queries: The positions of the queries.
            at_keys: The positions of the keys.
            scale: One scale for each example, or None if they have none.

        Returns:
            The same values, with axes added so that they broadcast against each other.
        """
        if scale is not None:
            scale = jnp.asarray(scale)[:, None, None]
        return cls(query=at_queries[None, :, None], key=at_keys[None, None, :], scale=scale)


def takes_scale(label: Callable) -> bool:
    """Return whether a relation function takes the scale as its third argument.

    A third parameter with a default is refused, since it may or may not be meant for the scale.
    """
    positional = [
        parameter
        for parameter in inspect.signature(label).parameters.values()
        if parameter.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD
    ]
    if len(positional) < 3:
        return False
    if positional[2].default is not inspect.Parameter.empty:
        name = positional[2].name
        raise InputError(
            f"The relation function's third parameter, {name}, has a default. Drop the default if "
            f"it is the scale. Otherwise make it keyword-only, as in `lambda i, j, *, {name}=...`."
        )
    return True


@dataclass(frozen=True)
class Relation:
    """A positional relation function, which labels each pair of a query and a key position.

    The `IPE` encoding learns one vector for each label, so the function decides which pairs of
    positions a model can tell apart. After Chen et al. (arXiv 2510.04130).

    Attributes:
        label: A function of the query's position i and the key's position j, as in
            `lambda i, j: i - j == 1`. It may take the example's scale as a third argument. It is
            given whole arrays if it can take them. If it cannot, as when it has an `if`, it is
            tabulated one pair at a time, for up to 319 positions.
        count: The number of labels. Every label must be in `range(count)`.
        causal: If false, keys that follow their query are labelled too, as an encoder needs.

    Example:
        >>> import jax.numpy as jnp
        >>> from jaxattn.positions import Pairs, Relation
        >>> previous = Relation(lambda i, j: i - j == 1, count=2)
        >>> previous(Pairs.of(jnp.arange(3), jnp.arange(3)))[0].tolist()
        [[0, 0, 0], [1, 0, 0], [0, 1, 0]]
    """

    label: Callable[..., Any]
    count: int
    causal: bool = True

    def __call__(self, pairs: Pairs) -> Int[Array, "#batch query key"]:
        """Label every pair of positions.

        Args:
            pairs: The positions, with the examples' scales if `label` takes a scale.

        Returns:
            The labels. A key that follows its query gets 0, if the relation is causal. A label
            that is out of range becomes `count`, for which no table has a row.

        Raises:
            InputError: If `label` takes a scale and `pairs` has none.
        """
        arguments = [pairs.query, pairs.key]
        if takes_scale(self.label):
            if pairs.scale is None:
                raise InputError(
                    "The position encoding needs a scale hint, and these examples have none. Set "
                    "task.form=hinted, give your examples a `scale`, or pass scale= to the model."
                )
            arguments.append(pairs.scale)
        try:
            labels = self.label(*arguments)
        except InputError:
            raise
        except (TypeError, ValueError):
            labels = self._labels_from_table(pairs)
        labels = jnp.where((pairs.key > pairs.query) & self.causal, 0, labels)
        is_outside = (labels < 0) | (labels > self.count)
        return jnp.where(is_outside, self.count, labels).astype(jnp.int32)

    def _labels_from_table(self, pairs: Pairs) -> Int[Array, "#batch query key"]:
        """Call `label` on one pair at a time to fill a table, and look the pairs up in that."""
        size = pairs.key.size + 1  # Scores ask about a query that follows all the keys.
        if size > _MAX_TABLE_SIZE:
            raise InputError(
                f"Past {_MAX_TABLE_SIZE - 1} positions, a relation function must work on whole "
                "arrays. Use jnp.where in place of `if`."
            )
        queries, keys = np.tril_indices(size, 0 if self.causal else size)
        scale_index: int | Array = 0
        if pairs.scale is not None and takes_scale(self.label):
            label_each = np.frompyfunc(self.label, nin=3, nout=1)
            table = np.zeros((size - 1, size, size), np.int32)
            for scale in range(1, size):
                table[scale - 1, queries, keys] = label_each(queries, keys, scale)
            scale_index = pairs.scale - 1
        else:
            label_each = np.frompyfunc(self.label, nin=2, nout=1)
            table = np.zeros((1, size, size), np.int32)
            table[0, queries, keys] = label_each(queries, keys)
        entries = jnp.asarray(table).at[scale_index, pairs.query, pairs.key]
        return entries.get(mode="fill", wrap_negative_indices=False)
