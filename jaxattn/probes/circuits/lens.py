"""The logit lens, and each part's direct contribution to the answer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import example_losses, gives_answer
from jaxattn.probes.circuits.graph import Graph
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import SelectiveProbe, has_answer
from jaxattn.tasks import Task


class LogitLens(SelectiveProbe):
    """Read the answer out after each layer, and split its logit among the parts that wrote it.

    The lens gives the residual stream after a layer to the final norm and the readout:

    - `lens_loss` and `lens_accuracy`: over layer. The last layer's are the model's own.

    `answer_logit` is the answer's logit minus the mean of all logits, before any `readout_cap`.
    With the final norm's scale held as it is, that is the sum of these direct contributions:

    - `head_contribution`: over layer and head.
    - `mlp_contribution`: over layer, and 0 without MLPs.
    - `embedding_contribution`, and `bias_contribution` for all the biases.

    A head that works only through later layers contributes nothing directly. See `edges` for that.
    """

    name = "logit_lens"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"The probe {self.name} needs classes, and {task.name} has numbers.")
        graph = Graph.of(model, self.name)
        each = examples.in_batches(lambda batch: _read_out(graph, task, batch))
        counts = has_answer(examples)
        means = {k: jnp.moveaxis(x, 0, -1).mean(axis=-1, where=counts) for k, x in each.items()}
        return {k: Labelled(mean, ["layer", "head"][: mean.ndim]) for k, mean in means.items()}


def _read_out(graph: Graph, task: Task, batch: Example) -> dict[str, Array]:
    model, parts, last = graph.model, graph.parts, batch.answer.shape[1]
    layers, readout = range(parts.settings.layers), graph.readers[-1]
    activations = model(batch, last=last).activations
    streams = [activations[f"layer_{layer}.output"][:, -last:] for layer in layers]

    def lens(stream: Array) -> tuple[Array, Array]:
        logits = model(batch, edits=[Edit(readout.site, stream)], last=last).logits
        return example_losses(task, logits, batch), gives_answer(task, logits, batch.answer, batch)

    loss, accuracy = jax.vmap(lens, out_axes=1)(jnp.stack(streams))
    norm, mask = parts.norm("final_norm"), jnp.asarray(batch.mask)
    toward = parts.readout.T[batch.answer] - parts.readout.mean(axis=1)[None, None]
    direct = jnp.zeros((len(batch), len(graph.sources)))
    for at, written in enumerate(graph.written(activations)):
        if at in readout.writers:
            normed = norm.fold(written[:, :, -last:]) * norm.scale(streams[-1])[None]
            shares = jnp.einsum("sbpw,bpw->bsp", normed, toward).mean(-1, where=mask[:, None])
            direct = direct.at[:, graph.writers[at].sources].set(shares)

    bias = parts.params.get("readout", {}).get("bias", jnp.zeros(len(task.outputs)))
    logit = jnp.sum(norm(streams[-1]) * toward, axis=-1) + bias[batch.answer] - bias.mean()
    total, by_layer = logit.mean(axis=1, where=mask), direct[:, 1:].reshape(*loss.shape, -1)
    return {
        "lens_loss": loss,
        "lens_accuracy": accuracy,
        "answer_logit": total,
        "head_contribution": by_layer[..., : parts.settings.heads],
        "mlp_contribution": by_layer[..., parts.settings.heads :].sum(axis=-1),
        "embedding_contribution": direct[:, 0],
        "bias_contribution": total - direct.sum(axis=1),
    }
