"""Examples beside their counterfactuals, taken a few at a time so that gradients fit in memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxattn.examples import Example, rows_by_batch
from jaxattn.probes.circuits.graph import Graph
from jaxattn.probes.counterfactuals import counterfactuals_of, counting_only, has_answer
from jaxattn.tasks import Task

_MOST_GRADIENTS = 2**25  # The numbers that a batch's gradients may hold.


class Paired(NamedTuple):
    """Examples, and row by row their counterfactuals, whose masks say which pairs count."""

    examples: Example
    others: Example

    @classmethod
    def of(cls, task: Task, examples: Example, kind: str | None) -> "Paired":
        """Pair each example with the task's counterfactual of this `kind`."""
        examples = jax.tree.map(jnp.asarray, examples)
        return cls(examples, counterfactuals_of(task, examples, kind))

    @property
    def counts(self) -> Bool[Array, " batch"]:
        """Whether each pair counts."""
        return has_answer(self.others)

    def halves(self, task: Task, kind: str | None) -> tuple["Paired", "Paired"]:
        """Deal the pairs out in turn, those that count first, into two batches of one shape.

        Each half is paired anew, or `other_example` would put the same inputs in both.
        """
        order = jnp.argsort(~self.counts, stable=True)
        even_ranks = 2 * jnp.arange((len(order) + 1) // 2)

        def half(ranks: Int[Array, " half"]) -> Paired:
            rows = order[jnp.minimum(ranks, len(order) - 1)]
            examples = counting_only(self.examples[rows], ranks < len(order))
            return Paired.of(task, examples, kind)

        return half(even_ranks), half(even_ranks + 1)

    def each(self, function: Callable[["Paired"], Any], graph: Graph) -> Any:
        """Apply a `function` that gives arrays with a row for each pair of a batch."""
        size = len(self.examples)
        by_batch = self._by_batch(function, graph)
        return jax.tree.map(lambda values: jax.lax.collapse(values, 0, 2)[:size], by_batch)

    def mean(self, function: Callable[["Paired"], Array], graph: Graph) -> Array:
        """Average with a `function` that sums over the pairs of a batch that count."""
        return self._by_batch(function, graph).sum(axis=0) / self.counts.sum()

    def _by_batch(self, function: Callable[["Paired"], Any], graph: Graph) -> Any:
        size = len(self.examples)

        def of_rows(rows: Int[Array, " batch"]) -> Any:
            inside = jnp.minimum(rows, size - 1)
            others = counting_only(self.others[inside], rows < size)
            return function(Paired(self.examples[inside], others))

        length = self.examples.tokens.shape[1]
        gradients_per_pair = len(graph.targets) * length * graph.parts.settings.width
        batches = rows_by_batch(self.examples, min(64, _MOST_GRADIENTS // gradients_per_pair))
        return jax.lax.map(of_rows, batches)
