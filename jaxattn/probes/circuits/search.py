"""The search for a small circuit that is faithful, and its test on other examples."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.behaviour import answer_logits, gives_answer
from jaxattn.probes.circuits.edges import Edges, activations_on, by_edge
from jaxattn.probes.circuits.graph import EdgeSet, Graph
from jaxattn.probes.circuits.pairing import Paired
from jaxattn.probes.contract import Measurements
from jaxattn.probes.noise import clear_gap
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks import Task

# From the edges that are kept to each pair's metric, and whether it gets the original answer.
Outcome = Callable[[EdgeSet, Paired], tuple[Float[Array, " batch"], Bool[Array, " batch"]]]
_MOST_SIZES = 128


class Circuit(Edges):
    """Find a small set of edges that does the model's work when all others are patched.

    A circuit's faithfulness is the share of the metric that it keeps: 1 for the whole model, and 0
    with every edge patched. Half of the examples choose the circuit. Edges are added by the size of
    their effect until it is faithful. Then each is dropped, from the weakest, if the rest stay so.
    That is a greedy search, so a smaller circuit may exist. Besides the results of `edges` on all
    the examples, it gives `in_circuit`, over source and target, and `circuit_size`.

    The other half of the examples, of which `circuit_examples` count, test the circuit:

    - `circuit_faithfulness`, beside `random_faithfulness`: the mean for as many random edges.
    - `circuit_accuracy`: how often it gives the original answer, beside the `model_accuracy`.

    Where patching every edge changes the metric by no more than noise, as early in training, there
    is nothing to explain. No edge is then in the circuit, and its figures are NaN.

    Attributes:
        faithfulness: The share of the metric that the circuit must keep on the examples that choose
            it.
        prune: Whether to try dropping each edge, which takes a run of the model for each.
        draws: The number of random sets of edges.
    """

    name = "circuit"
    faithfulness: float = Field(default=0.9, gt=0, le=1)
    prune: bool = True
    draws: int = Field(default=8, ge=1, le=1000)

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        graph = Graph.of(model, self.name)
        pairs = Paired.of(task, examples, self.counterfactual)
        choosing, testing = pairs.halves(task, self.counterfactual)

        @jax.jit  # So that it is traced once.
        def outcome(kept: EdgeSet, half: Paired) -> tuple[Array, Array]:
            def of_batch(batch: Paired) -> tuple[Array, Array]:
                written = graph.written(activations_on(model, batch.others))
                logits = answer_logits(graph.patched(~kept, written), batch.examples)
                is_right = gives_answer(task, logits, batch.examples.answer, batch.examples)
                return self._pair_metric(task, logits, batch), is_right

            return half.each(of_batch, graph)

        circuit = self._search(graph, task, outcome, choosing)
        return {
            **self._results(graph, task, pairs),
            **self._test(graph, circuit, outcome, testing),
            "in_circuit": by_edge(graph, circuit),
        }

    def _search(self, graph: Graph, task: Task, outcome: Outcome, pairs: Paired) -> EdgeSet:
        """Add edges from the strongest until they are faithful, and then drop the needless."""
        if self.method == "exact":
            effects = self._exact(graph, task, pairs)
        else:
            integral, _ = self._attributed(graph, task, pairs)
            effects = integral.effects
        is_edge = jnp.asarray(graph.is_edge)
        strengths = jnp.nan_to_num(abs(effects))
        ranks = _ranks(jnp.where(is_edge, strengths, -1))
        extremes = jnp.stack([is_edge, ~is_edge])
        whole, empty = jax.lax.map(lambda kept: outcome(kept, pairs)[0], extremes)
        gap = clear_gap(empty, whole, pairs.counts)

        def falls_short(kept: EdgeSet) -> Bool[Array, ""]:
            """Never, if the gap is NaN."""
            metric, _ = outcome(kept, pairs)
            faithfulness = (metric - empty).mean(where=pairs.counts) / gap
            return faithfulness < self.faithfulness

        sizes = _sizes_to_try(edges=int(graph.is_edge.sum()))

        def is_too_small(index: Int[Array, ""]) -> Bool[Array, ""]:
            return (index < len(sizes) - 1) & falls_short(ranks < sizes[index])

        enough = jax.lax.while_loop(is_too_small, lambda index: index + 1, jnp.int32(0))
        size = jnp.where(jnp.isnan(gap), 0, sizes[enough])

        def without_weakest(turn: Int[Array, ""], kept: EdgeSet) -> EdgeSet:
            fewer = kept & (ranks != size - 1 - turn)
            return jnp.where(falls_short(fewer), kept, fewer)

        kept = ranks < size
        if self.prune:
            kept = jax.lax.fori_loop(0, size, without_weakest, kept)
        return kept

    def _test(
        self, graph: Graph, circuit: EdgeSet, outcome: Outcome, pairs: Paired
    ) -> dict[str, Array]:
        is_edge = jnp.asarray(graph.is_edge)
        noise = jax.random.uniform(seeded_key(0), (self.draws, *is_edge.shape))
        random_ranks = jax.vmap(_ranks)(jnp.where(is_edge[None], noise, -1))
        random_sets = random_ranks < circuit.sum()
        # Row 0 is the whole model, row 1 has no edges, and row 2 is the circuit.
        edge_sets = jnp.stack([is_edge, ~is_edge, circuit, *random_sets])
        metrics, are_right = jax.lax.map(lambda kept: outcome(kept, pairs), edge_sets)

        gap = clear_gap(metrics[1], metrics[0], pairs.counts)
        shares = (metrics - metrics[1:2]).mean(axis=1, where=pairs.counts[None]) / gap
        accuracies = are_right.mean(axis=1, where=pairs.counts[None])

        def nan_if_empty(figure: Array) -> Array:
            return jnp.where(circuit.any(), figure, jnp.nan)

        return {
            "circuit_size": nan_if_empty(circuit.sum()),
            "circuit_faithfulness": nan_if_empty(shares[2]),
            "random_faithfulness": nan_if_empty(shares[3:].mean()),
            "circuit_accuracy": nan_if_empty(accuracies[2]),
            "model_accuracy": accuracies[0],
            "circuit_examples": pairs.counts.sum(),
        }


def _sizes_to_try(edges: int) -> Int[Array, " size"]:
    """Return every size of circuit, or for a large graph, some on a logarithmic scale."""
    if edges <= _MOST_SIZES:
        return jnp.asarray(range(1, edges + 1), int)
    spread = np.geomspace(1, edges, _MOST_SIZES).round()
    return jnp.asarray(np.unique(spread), int)


def _ranks(values: Float[Array, "source target"]) -> Int[Array, "source target"]:
    """Rank the values from the highest, which gets 0."""
    order = jnp.argsort(-values.ravel())
    return jnp.argsort(order).reshape(values.shape)
