"""What a task produces and a model reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

ABSTAIN = -1
"""A heuristic's answer where it has none."""

_ATTENTION_CELLS = 2**21  # Per head and batch, so that long examples go a few at a time.
_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Example:
    """One example, or a batch of them when every array has a leading axis.

    Attributes:
        tokens: Vocabulary indices. With a last axis of parts, a position's embedding is the sum
            of its parts' embeddings.
        answer: What the model should output at the last positions. A scalar is one position.
        mask: Which of those positions count. By default all do.
        scale: The size of the instance, for encodings that take a scale hint.
        strata: The example's value for each of `Task.strata`, such as its depth.
        heuristics: Each shortcut's answer, shaped like `answer`, or `ABSTAIN`.
    """

    tokens: Int[Array, "*batch length"] | Int[Array, "*batch length part"]
    answer: Shaped[Array, "*batch answer"]
    mask: Bool[Array, "*batch answer"] | None = None
    scale: Int[Array, "*batch"] | None = None
    strata: dict[str, Int[Array, "*batch"]] = field(default_factory=dict)
    heuristics: dict[str, Shaped[Array, "*batch answer"]] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def __getitem__(self, index: Any) -> Self:
        """Index or slice a batch."""
        return jax.tree.map(lambda array: array[index], self)

    def query_positions(self) -> Int[Array, " batch"]:
        """For each example of a batch, the position of its last answer that counts.

        Whatever follows that position is padding.
        """
        last = self.tokens.shape[1] - 1
        if self.mask is None:
            return jnp.full(len(self), last)
        return last - jnp.argmax(jnp.reshape(self.mask, (len(self), -1))[:, ::-1], axis=1)

    def in_batches(self, function: Callable[[Self], _Result], size: int = 128) -> _Result:
        """`function(self)` with bounded memory. Its results need one leading row per example."""
        count = len(self)
        size = max(1, min(size, _ATTENTION_CELLS // self.tokens.shape[1] ** 2))
        if count <= size:
            return function(self)
        batches = -(-count // size)
        rows = jnp.minimum(jnp.arange(batches * size), count - 1).reshape(batches, size)
        results = jax.lax.map(function, jax.tree.map(lambda array: jnp.asarray(array)[rows], self))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)
