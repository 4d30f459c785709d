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
        is_ablated = np.zeros_like(graph.is_edge)
        for source, target in self.edges:
            row = _index_of(source, graph.sources)
            column = _index_of(target, graph.targets)
            if not graph.is_edge[row, column]:
                raise InputError(f"{target} does not read {source}. Name the source first.")
            is_ablated[row, column] = True

        ablated = Accuracy().measure(without_edges(graph, is_ablated, examples), task, examples)
        intact = Accuracy().measure(model, task, examples)
        results = {f"ablated_{name}": result for name, result in ablated.items()}
        results["intact_accuracy"] = intact["accuracy"]
        results["intact_loss"] = intact["loss"]
        return results


def _index_of(name: str, known: list[str]) -> int:
    if name not in known:
        raise InputError(f"The model has no part '{name}'. {suggest(name, known)}")
    return known.index(name)


def without_edges(graph: Graph, ablated: EdgeSet | np.ndarray, examples: Example) -> Model:
    """Return the model in which these edges carry their sources' mean outputs on the `examples`."""
    activations = activations_on(graph.model, examples)
    is_present = unpadded(graph.model, examples)[None, :, :, None]
    means = []
    for written in graph.written(activations):
        positions = written.shape[2]
        mean = written.mean(axis=1, keepdims=True, where=is_present[:, :, -positions:])
        means.append(jnp.nan_to_num(mean))
    return graph.patched(jnp.asarray(ablated), means)
