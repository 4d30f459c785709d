"""Which head feeds which: the effect of every edge, and the smallest circuit that is faithful."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from jaxattn.errors import InputError, suggest
from jaxattn.examples import Example, rows_by_batch
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import Accuracy, answer_logits, gives_answer
from jaxattn.probes.circuits.graph import Activations, ByEdge, Graph
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.probes.counterfactuals import counterfactuals_of, has_answer
from jaxattn.probes.metrics import MetricProbe
from jaxattn.probes.sites import unpadded
from jaxattn.randomness import seeded_key
from jaxattn.tasks import Task

EdgeSet = Bool[Array, "source target"]
_INPUT = "layer_0.input"
_MOST_SIZES = 128
_MOST_GRADIENTS = 2**25  # The numbers that a batch's gradients may hold.


class Edges(MetricProbe):
    """The effect of each edge: what one head, MLP or the embedding tells one later part.

    An edge runs from a `source`, such as `embedding`, `L0H1` or `L0MLP`, to a `target`, such as
    `L1H0.query`, `L1H0.key`, `L1H0.value`, `L1MLP` or `readout`. To patch it, that target alone is
    given what the source wrote on a counterfactual input. The results are:

    - `edge_effect`: over source and target, the mean change in the metric. NaN where no edge is.
    - `edge_gap`: the mean change when the whole input is the counterfactual.
    - `edge_gap_estimate`: under attribution, the sum over the edges that leave the embedding. With
      enough `points` it equals `edge_gap`.
    - `edge_examples`: how many examples count, as in `patch`.

    An edge has an effect only if the counterfactual changes what it carries.

    Attributes:
        method: `exact` reruns the model for each edge. `attribution` estimates them all at once, as
            the change in the source's output times the gradient at the target's input, averaged
            along the way between the two inputs (EAP-IG: Hanna et al., arXiv 2403.17806).
        points: At how many evenly spread points of that way the gradient is taken.
        counterfactual: As in `patch`: one of the task's, by default its first, or `other_example`.
        metric: The quantity whose change is measured: `logit_difference`, which is the new answer's
            logit minus the original answer's, or the `loss` on the original answer.

    Example:
        >>> import jax, jaxattn
        >>> task = jaxattn.tasks.Index(length=4)
        >>> model, examples = jaxattn.theory.index_head(task), task.batch(jax.random.key(0), 8)
        >>> found = jaxattn.probes.Edges(method="exact")(model, task, examples)
        >>> effects = found["edge_effect"].to_xarray()
        >>> round(effects.sel(source="L0H0", target="readout").item(), 2)
        2.0
    """

    name = "edges"
    method: Literal["attribution", "exact"] = "attribution"
    points: int = Field(default=3, ge=1, le=1000)
    counterfactual: str | None = None
    metric: Literal["logit_difference", "loss"] = "logit_difference"

    def idle(self) -> dict[str, str]:
        return {"points": "method=exact"} if self.method == "exact" else {}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        others = counterfactuals_of(task, examples, self.counterfactual)
        return self._effects(Graph.of(model, self.name), task, examples, others)

    def _effects(self, graph: Graph, task: Task, examples: Example, others: Example) -> dict:
        def of_pairs(batch: Example, changed: Example, weights: Array) -> tuple[ByEdge, Array]:
            last = batch.answer.shape[1]
            clean, other = (graph.model(one, last=last) for one in (batch, changed))
            before, after = (self._metric(task, x.logits, batch, changed) for x in (clean, other))

            def metric(model: Model) -> tuple[Float[Array, ""], Activations]:
                logits, activations = model(batch, last=last)
                return weights @ (self._metric(task, logits, batch, changed) - before), activations

            method = self._exact if self.method == "exact" else self._attributed
            effects = method(graph, metric, clean.activations, other.activations)
            return effects, weights @ (after - before)

        effects, gap = _mean_over_pairs(of_pairs, graph, examples, others)
        estimate = {"edge_gap_estimate": effects[0].sum()} if self.method == "attribution" else {}
        return estimate | {
            "edge_effect": by_edge(graph, jnp.where(graph.is_edge, effects, jnp.nan)),
            "edge_gap": gap,
            "edge_examples": has_answer(others).sum(),
        }

    def _exact(self, graph: Graph, metric: Callable, _: Activations, other: Activations) -> ByEdge:
        written, blank = graph.written(other), jnp.zeros(graph.is_edge.shape, bool)

        def effect(edge: tuple[Array, ...]) -> Array:
            return metric(graph.patched(blank.at[edge].set(True), written))[0]

        edges = np.nonzero(graph.is_edge)
        return jnp.zeros(blank.shape).at[edges].set(jax.lax.map(effect, edges))

    def _attributed(
        self, graph: Graph, metric: Callable, clean: Activations, other: Activations
    ) -> ByEdge:
        changes = jax.tree.map(jnp.subtract, graph.written(other), graph.written(clean))

        def at_point(share: Float[Array, ""]) -> list[Array]:
            between = Edit(_INPUT, clean[_INPUT] + share * (other[_INPUT] - clean[_INPUT]))
            return graph.gradients(lambda model: metric(model.with_edits(between)), clean)

        def add(sums: list[Array], share: Array) -> tuple[list[Array], None]:
            return jax.tree.map(jnp.add, sums, at_point(share)), None

        shares = (jnp.arange(self.points) + 0.5) / self.points
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(at_point, shares[0]))
        return graph.products(changes, jax.lax.scan(add, zeros, shares)[0]) / self.points


class Circuit(Edges):
    """Find a small set of edges that does the model's work when all others are patched.

    A circuit's faithfulness is the share of the metric that it keeps: 1 for the whole model, and 0
    with every edge patched. Edges are added by the size of their effect until the circuit is
    faithful. Then each is dropped, from the weakest, if the rest stay so. That is a greedy search,
    so a smaller circuit may exist. Besides the results of `edges`, it gives:

    - `in_circuit`: over source and target, whether an edge is in the circuit.
    - `circuit_size` and `circuit_faithfulness`, on the examples that chose the circuit.
    - `circuit_accuracy`: how often it gives the original answer, beside the `model_accuracy`.
    - `random_faithfulness`: the mean for sets of as many random edges.

    Where `edge_gap` is near 0, as it is early in training, the circuit explains only noise.

    Attributes:
        faithfulness: The share of the metric that the circuit must keep.
        prune: Whether to try dropping each edge, which takes a run of the model for each.
        draws: The number of random sets of edges.
    """

    name = "circuit"
    faithfulness: float = Field(default=0.9, gt=0, le=1)
    prune: bool = True
    draws: int = Field(default=8, ge=1, le=1000)

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        graph = Graph.of(model, self.name)
        others = counterfactuals_of(task, examples, self.counterfactual)
        results, is_edge = self._effects(graph, task, examples, others), jnp.asarray(graph.is_edge)

        @jax.jit  # So that it is traced once.
        def outcome(kept: EdgeSet) -> tuple[Array, Array]:
            def of_pairs(batch: Example, changed: Example, weights: Array) -> tuple[Array, Array]:
                written = graph.written(model(changed, last=batch.answer.shape[1]).activations)
                logits = answer_logits(graph.patched(~kept, written), batch)
                is_right = gives_answer(task, logits, batch.answer, batch)
                return weights @ self._metric(task, logits, batch, changed), weights @ is_right

            return _mean_over_pairs(of_pairs, graph, examples, others)

        (whole, empty), (accuracy, _) = jax.lax.map(outcome, jnp.stack([is_edge, ~is_edge]))

        def faithfulness(metric: Array) -> Array:
            return (metric - empty) / (whole - empty)

        def is_faithful(kept: EdgeSet) -> Bool[Array, ""]:
            return faithfulness(outcome(kept)[0]) >= self.faithfulness

        ranks = _ranks(jnp.where(is_edge, jnp.nan_to_num(abs(results["edge_effect"].values)), -1))
        found = self._search(is_faithful, ranks, int(graph.is_edge.sum()))
        noise = jax.random.uniform(seeded_key(0), (self.draws, *is_edge.shape))
        random = jax.vmap(_ranks)(jnp.where(is_edge[None], noise, -1)) < found.sum()
        metrics, accuracies = jax.lax.map(outcome, jnp.concatenate([found[None], random]))
        return results | {
            "in_circuit": by_edge(graph, found),
            "circuit_size": found.sum(),
            "circuit_faithfulness": faithfulness(metrics[0]),
            "random_faithfulness": faithfulness(metrics[1:].mean()),
            "circuit_accuracy": accuracies[0],
            "model_accuracy": accuracy,
        }

    def _search(
        self, is_faithful: Callable, ranks: Int[Array, "source target"], edges: int
    ) -> EdgeSet:
        """Of a large graph, only some sizes are tried, on a logarithmic scale."""
        spread = np.unique(np.geomspace(1, edges, _MOST_SIZES).round())
        sizes = jnp.asarray(spread if edges > _MOST_SIZES else range(1, edges + 1), int)

        def is_too_small(at: Array) -> Array:
            return (at < len(sizes) - 1) & ~is_faithful(ranks < sizes[at])

        size = sizes[jax.lax.while_loop(is_too_small, lambda at: at + 1, jnp.int32(0))]

        def without_weakest(turn: Array, kept: EdgeSet) -> EdgeSet:
            fewer = kept & (ranks != size - 1 - turn)
            return jnp.where(is_faithful(fewer), fewer, kept)

        kept = ranks < size
        return jax.lax.fori_loop(0, size, without_weakest, kept) if self.prune else kept


class AblateEdges(Probe):
    """Give the results of `accuracy`, under the prefix `ablated_`, with some edges ablated.

    Each of those edges carries its source's mean output over the examples that reach each position.

    Attributes:
        edges: The edges, each as a source and a target, as in `[[L0H0, L1H0.value]]`.
    """

    name = "ablate_edges"
    examples: int | None = Field(default=1024, ge=1)
    edges: tuple[tuple[str, str], ...]

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        graph = Graph.of(model, self.name)
        chosen = np.zeros_like(graph.is_edge)
        for source, target in self.edges:
            for name, known in ((source, graph.sources), (target, graph.targets)):
                if name not in known:
                    raise InputError(f"The model has no part '{name}'. {suggest(name, known)}")
            at = graph.sources.index(source), graph.targets.index(target)
            if not graph.is_edge[at]:
                raise InputError(f"{target} does not read {source}. Name the source first.")
            chosen[at] = True
        found = Accuracy().measure(without_edges(graph, chosen, examples), task, examples)
        return {f"ablated_{name}": result for name, result in found.items()}


def without_edges(graph: Graph, ablated: EdgeSet | np.ndarray, examples: Example) -> Model:
    """The model in which these edges carry their sources' mean outputs on the `examples`."""
    activations = graph.model(examples, last=examples.answer.shape[1]).activations
    is_present = unpadded(graph.model, examples)[None, :, :, None]
    means = [
        jnp.nan_to_num(one.mean(1, keepdims=True, where=is_present[:, :, -one.shape[2] :]))
        for one in graph.written(activations)
    ]
    return graph.patched(jnp.asarray(ablated), means)


def by_edge(graph: Graph, values: Array) -> Labelled:
    return Labelled(
        values, ["source", "target"], {"source": graph.sources, "target": graph.targets}
    )


def _ranks(values: Float[Array, "source target"]) -> Int[Array, "source target"]:
    return jnp.argsort(jnp.argsort(-values.ravel())).reshape(values.shape)


def _mean_over_pairs(function: Callable, graph: Graph, examples: Example, others: Example) -> Any:
    """Average over the pairs that count. `function` sums over a few pairs, with given weights."""
    counts = has_answer(others)
    pairs = jax.tree.map(jnp.asarray, (examples, others))

    def of_rows(rows: Int[Array, " batch"]) -> Any:
        weights = jnp.take(counts, rows, fill_value=False).astype(jnp.float32)
        return function(*(one[jnp.minimum(rows, len(counts) - 1)] for one in pairs), weights)

    each = len(graph.targets) * examples.tokens.shape[1] * graph.parts.settings.width
    sums = jax.lax.map(of_rows, rows_by_batch(examples, min(64, _MOST_GRADIENTS // each)))
    return jax.tree.map(lambda one: one.sum(axis=0) / counts.sum(), sums)
