"""What a task produces and a model reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Int, Shaped

from jaxattn.heuristics import ABSTAIN as ABSTAIN
from jaxattn.heuristics import are_hard

if TYPE_CHECKING:  # Examples are held in NumPy's arrays as often as in JAX's.
    Array = Any
else:
    from jaxtyping import Array

_ATTENTION_CELLS = 2**21  # Per head and batch, so that long examples go a few at a time.
_Result = TypeVar("_Result")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Example:
    """One example of a task, or a batch of them when every array has a leading axis.

    A task's `sample` returns one example, and `Task.batch` returns a batch, which is what probes
    take. It is a JAX pytree, so it passes through `jit` and `vmap`. To give examples different
    lengths, pad the shorter ones on the right, and let `mask` end at their last answer.

    Attributes:
        tokens: Indices into the task's vocabulary, of shape (length,). With the shape (length,
            parts), a position's embedding is the sum of the embeddings of its parts.
        answer: What the model should output. A scalar is the answer at the last position, and a
            vector holds the answers at the last few positions.
        mask: Which of the answer positions count towards the loss and the accuracy. If it is None,
            all do.
        scale: The size of the instance, such as its number of digits, for the position encodings
            that take it as a hint.
        strata: The example's value for each of `Task.strata`, such as its depth. Only evaluation
            examples need them.
        heuristics: The answer that each named shortcut would give, shaped like `answer`, or
            `ABSTAIN` where it gives none.

    Example:
        In this batch, the second example is one token shorter than the first.

        >>> import numpy as np
        >>> from jaxattn import Example
        >>> batch = Example(
        ...     tokens=np.array([[4, 5, 6, 7], [4, 5, 6, 0]]),
        ...     answer=np.array([[1, 2], [3, 0]]),
        ...     mask=np.array([[True, True], [True, False]]),
        ... )
        >>> len(batch), batch[1].tokens.tolist()
        (2, [4, 5, 6, 0])
        >>> batch.query_positions().tolist()
        [3, 2]
    """

    tokens: Int[Array, "*batch length"] | Int[Array, "*batch length part"]
    answer: Shaped[Array, "*batch answer"]
    mask: Bool[Array, "*batch answer"] | None = None
    scale: Int[Array, "*batch"] | None = None
    strata: dict[str, Int[Array, "*batch"]] = field(default_factory=dict)
    heuristics: dict[str, Shaped[Array, "*batch answer"]] = field(default_factory=dict)

    def __len__(self) -> int:
        """Return the number of examples in a batch."""
        return self.tokens.shape[0]

    def __getitem__(self, index: Any) -> Self:
        """Index or slice every array of a batch. `example[None]` makes a batch of one example."""
        return jax.tree.map(lambda array: array[index], self)

    def query_positions(self) -> Int[Array, " batch"]:
        """Find the query of each example in a batch: the position of its last answer that counts.

        Whatever follows that position is padding.

        Returns:
            One position for each example, counted from 0.
        """
        last = self.tokens.shape[1] - 1
        if self.mask is None:
            return jnp.full(len(self), last)
        return last - jnp.argmax(jnp.reshape(self.mask, (len(self), -1))[:, ::-1], axis=1)

    def are_hard(self) -> Bool[Array, " batch"]:
        """Return whether each example of a batch is one that no heuristic gets right."""
        return are_hard(self)

    def in_batches(self, function: Callable[[Self], _Result], size: int = 128) -> _Result:
        """Compute `function(self)` on a few examples at a time, to bound its memory.

        Args:
            function: Takes a batch and returns a pytree of arrays, each with one leading row for
                each example. It must work under `jax.jit`.
            size: The most examples in one call. Long examples go in smaller batches than this.

        Returns:
            What `function` returns, with the rows of all the examples in their order.
        """
        count = len(self)
        rows = rows_by_batch(self, size)
        if len(rows) == 1:
            return function(self)
        rows = jnp.minimum(rows, count - 1)
        results = jax.lax.map(function, jax.tree.map(lambda array: jnp.asarray(array)[rows], self))
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], results)


def rows_by_batch(examples: Example, most: int) -> Int[Array, "batch row"]:
    """Indices for equal batches of a size that fits in memory. The last may run past the end."""
    size = max(1, min(most, len(examples), _ATTENTION_CELLS // examples.tokens.shape[1] ** 2))
    return jnp.arange(-(-len(examples) // size) * size).reshape(-1, size)
