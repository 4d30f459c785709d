"""How a model does without some of its edges."""

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from jaxattn.errors import InputError, suggest
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.behaviour import Accuracy
from jaxattn.probes.circuits.edges import activations_on
from jaxattn.probes.circuits.graph import EdgeSet, Graph
from jaxattn.probes.contract import Measurements, Probe
from jaxattn.probes.sites import unpadded
from jaxattn.tasks import Task


class AblateEdges(Probe):
    """Give the results of `accuracy`, under the prefix `ablated_`, with some edges ablated.

    Each of those edges carries its source's mean output over the examples that reach each position.
    The whole model's `intact_accuracy` and `intact_loss` on the same examples stand beside them.

    Attributes:
        edges: The edges, each as a source and a target, as in `[[L0H0, L1H0.value]]`.
    """

    name = "ablate_edges"
    examples: int | None = Field(default=1024, ge=1)
    edges: tuple[tuple[str, str], ...]

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if len(examples) < 2:
            raise InputError(
                f"The probe {self.name} needs two examples or more: the mean of one example is "
                "that example, so nothing would be ablated."
            )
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
        results = {f"ablated_{name}": result for name, result in found.items()}
        intact = Accuracy().measure(model, task, examples)
        return results | {"intact_accuracy": intact["accuracy"], "intact_loss": intact["loss"]}


def without_edges(graph: Graph, ablated: EdgeSet | np.ndarray, examples: Example) -> Model:
    """The model in which these edges carry their sources' mean outputs on the `examples`."""
    activations = activations_on(graph.model, examples)
    is_present = unpadded(graph.model, examples)[None, :, :, None]
    means = [
        jnp.nan_to_num(one.mean(1, keepdims=True, where=is_present[:, :, -one.shape[2] :]))
        for one in graph.written(activations)
    ]
    return graph.patched(jnp.asarray(ablated), means)
