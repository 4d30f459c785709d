"""Which head feeds which: the effect of every edge."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.circuits.graph import Activations, ByEdge, Graph
from jaxattn.probes.circuits.pairing import Paired
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.metrics import Logits, MetricProbe
from jaxattn.probes.noise import noise_level
from jaxattn.tasks import Task

_INPUT = "layer_0.input"
_FEWEST_POINTS = 3
_MOST_POINTS = 3**6
_NEGLIGIBLE = 1e-5  # A gap of exactly 0 allows no share of itself as an error.


class _Integral(NamedTuple):
    """The sum of each edge's attributions at so many points."""

    total: ByEdge
    points: Int[Array, ""]

    @property
    def effects(self) -> ByEdge:
        return self.total / self.points

    @property
    def gap(self) -> Float[Array, ""]:
        """Every path begins with an edge that leaves the embedding."""
        return self.effects[0].sum()


class Edges(MetricProbe):
    """Measure the effect of each edge: what one head, MLP or the embedding tells one later part.

    An edge runs from a `source`, such as `embedding`, `L0H1` or `L0MLP`, to a `target`, such as
    `L1H0.query`, `L1H0.key`, `L1H0.value`, `L1MLP` or `readout`. To patch it, that target alone is
    given what the source wrote on a counterfactual input. The results are:

    - `edge_effect`: over source and target, the mean change in the metric. NaN where no edge is.
    - `edge_gap`: the mean change when the whole input is the counterfactual.
    - `edge_gap_estimate`: under attribution, the sum over the edges that leave the embedding.
    - `edge_points`: under attribution, how many points were taken.
    - `edge_examples`: how many examples count, as in `patch`.

    An edge has an effect only if the counterfactual changes what it carries.

    Attributes:
        method: `exact` reruns the model for each edge. `attribution` estimates them all at once, as
            the change in the source's output times the gradient at the target's input, averaged
            along the way between the two inputs (EAP-IG: Hanna et al., arXiv 2403.17806).
        points: At how many evenly spread points of that way the gradient is taken. If it is not
            set, they are tripled from 3 until `edge_gap_estimate` agrees with the true change over
            the way. If 729 are too few for that, every effect is NaN.
        tolerance: By what share of the true change the two may differ and still agree. Of a change
            that is within noise, it is a share of the noise.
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
    points: int | None = Field(default=None, ge=1, le=1000)
    tolerance: float = Field(default=0.02, gt=0, le=1)
    counterfactual: str | None = None
    metric: Literal["logit_difference", "loss"] = "logit_difference"

    def unused(self) -> dict[str, str]:
        if self.method == "exact":
            return {"points": "method=exact", "tolerance": "method=exact"}
        if self.points is not None:
            return {"tolerance": f"points={self.points}"}
        return {}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        pairs = Paired.of(task, examples, self.counterfactual)
        return self._results(Graph.of(model, self.name), task, pairs)

    def _pair_metric(self, task: Task, logits: Logits, pairs: Paired) -> Float[Array, " batch"]:
        return self._metric(task, logits, pairs.examples, pairs.others)

    def _results(self, graph: Graph, task: Task, pairs: Paired) -> dict[str, Labelled | Array]:
        def change(batch: Paired) -> Float[Array, " batch"]:
            before = answer_logits(graph.model, batch.examples)
            after = answer_logits(graph.model, batch.others)
            return self._pair_metric(task, after, batch) - self._pair_metric(task, before, batch)

        results: dict[str, Labelled | Array] = {
            "edge_gap": pairs.each(change, graph).mean(where=pairs.counts),
            "edge_examples": pairs.counts.sum(),
        }
        if self.method == "exact":
            effects = self._exact(graph, task, pairs)
        else:
            integral, is_usable = self._attributed(graph, task, pairs)
            effects = jnp.where(is_usable, integral.effects, jnp.nan)
            results["edge_gap_estimate"] = integral.gap
            results["edge_points"] = integral.points
        results["edge_effect"] = by_edge(graph, jnp.where(graph.is_edge, effects, jnp.nan))
        return results

    def _exact(self, graph: Graph, task: Task, pairs: Paired) -> ByEdge:
        edges = np.nonzero(graph.is_edge)
        blank = jnp.zeros(graph.is_edge.shape, bool)

        def of_batch(batch: Paired) -> Float[Array, " edge"]:
            written = graph.written(activations_on(graph.model, batch.others))
            before = self._pair_metric(task, answer_logits(graph.model, batch.examples), batch)

            def effect(edge: tuple[Array, ...]) -> Float[Array, ""]:
                patched = graph.patched(blank.at[edge].set(True), written)
                after = self._pair_metric(task, answer_logits(patched, batch.examples), batch)
                return jnp.sum(after - before, where=batch.counts)

            return jax.lax.map(effect, edges)

        effects = pairs.mean(of_batch, graph)
        return jnp.zeros(blank.shape).at[edges].set(effects)

    def _attributed(
        self, graph: Graph, task: Task, pairs: Paired
    ) -> tuple[_Integral, Bool[Array, ""]]:
        """Integrate by the midpoint rule, and say whether that may stand as the edges' effects."""
        nothing = _Integral(total=jnp.zeros(graph.is_edge.shape), points=jnp.int32(0))
        if self.points is not None:
            return self._refined(graph, task, pairs, nothing), jnp.bool_(True)

        def at_ends(batch: Paired) -> tuple[Array, Array]:
            # Attribution cannot see what bypasses the embedding, such as a hint of the scale.
            changed = Edit(_INPUT, activations_on(graph.model, batch.others)[_INPUT])
            before = answer_logits(graph.model, batch.examples)
            after = answer_logits(graph.model.with_edits(changed), batch.examples)
            return self._pair_metric(task, before, batch), self._pair_metric(task, after, batch)

        before, after = pairs.each(at_ends, graph)
        gap = (after - before).mean(where=pairs.counts)
        scale = jnp.maximum(abs(gap), noise_level(before, after, pairs.counts))

        def disagrees(integral: _Integral) -> Bool[Array, ""]:
            return abs(integral.gap - gap) > self.tolerance * scale + _NEGLIGIBLE

        def needs_more(integral: _Integral) -> Bool[Array, ""]:
            may_refine = integral.points < _MOST_POINTS
            return (integral.points == 0) | (disagrees(integral) & may_refine)

        def refined(integral: _Integral) -> _Integral:
            return self._refined(graph, task, pairs, integral)

        integral = jax.lax.while_loop(needs_more, refined, nothing)
        return integral, ~disagrees(integral)

    def _refined(self, graph: Graph, task: Task, pairs: Paired, known: _Integral) -> _Integral:
        """Take the first points, or triple them. The known ones are then each three's middle."""
        is_first = known.points == 0
        points = jnp.where(is_first, self.points or _FEWEST_POINTS, 3 * known.points)

        def of_batch(batch: Paired) -> ByEdge:
            clean = activations_on(graph.model, batch.examples)
            other = activations_on(graph.model, batch.others)

            def gradients_at(share: Float[Array, ""]) -> list[Array]:
                between = Edit(_INPUT, clean[_INPUT] + share * (other[_INPUT] - clean[_INPUT]))

                def metric(model: Model) -> tuple[Float[Array, ""], Activations]:
                    last = batch.examples.answer.shape[1]
                    logits, activations = model(batch.examples, edits=[between], last=last)
                    total = self._pair_metric(task, logits, batch).sum(where=batch.counts)
                    return total, activations

                return graph.gradients(metric, clean)

            def add(turn: Int[Array, ""], sums: list[Array]) -> list[Array]:
                index = jnp.where(is_first, turn, turn + (turn + 1) // 2)
                gradients = gradients_at((index + 0.5) / points)
                return jax.tree.map(jnp.add, sums, gradients)

            shapes = jax.eval_shape(gradients_at, jnp.zeros(()))
            zeros = jax.tree.map(jnp.zeros_like, shapes)
            sums = jax.lax.fori_loop(0, points - known.points, add, zeros)
            changes = jax.tree.map(jnp.subtract, graph.written(other), graph.written(clean))
            return graph.products(changes, sums)

        return _Integral(total=known.total + pairs.mean(of_batch, graph), points=points)


def activations_on(model: Model, examples: Example) -> Activations:
    """Run the model, with its final layer at the answer positions only."""
    return model(examples, last=examples.answer.shape[1]).activations


def by_edge(graph: Graph, values: Array) -> Labelled:
    """Label an array over the graph's sources and targets."""
    labels = {"source": graph.sources, "target": graph.targets}
    return Labelled(values, ["source", "target"], labels)
