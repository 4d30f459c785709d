"""The logit lens, and each part's direct contribution to the answer."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.circuits.edges import activations_on
from jaxattn.probes.circuits.graph import Activations, Graph
from jaxattn.probes.circuits.pairing import Paired
from jaxattn.probes.contract import Labelled, Measurements
from jaxattn.probes.counterfactuals import SelectiveProbe, has_answer, map_over_examples
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks import Task
from jaxattn.tasks.losses import example_losses

_MEAN = "mean"
_PAIR = "pair"


class LogitLens(SelectiveProbe):
    """Read the answer out after each layer, and split its logit among the parts that wrote it.

    The lens gives the residual stream after a layer to the final norm and the readout:

    - `lens_loss` and `lens_accuracy`: over layer. The last layer's are the model's own.

    `answer_logit` is the answer's logit minus its `rival`'s, before any `readout_cap`. With the
    final norm's scale held as it is, that is the sum of these direct contributions:

    - `head_contribution`: over layer and head.
    - `mlp_contribution`: over layer, and 0 without MLPs.
    - `embedding_contribution`, and `bias_contribution` for all the biases.

    They are means over the examples that have a rival, which `rival_examples` counts. A head that
    works only through later layers contributes nothing directly. See `edges` for that.

    Attributes:
        rival: The name of the counterfactual with whose answer the right one is compared, or `mean`
            for the mean of all logits. If it is not set, it is `pair` where the task has that, as
            prompts with counterfactuals do, and otherwise `mean`.
    """

    name = "logit_lens"
    rival: str | None = None

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"The probe {self.name} needs classes, and {task.name} has numbers.")
        graph = Graph.of(model, self.name)
        rival = self.rival or _usual_rival(task, examples)
        if rival == _MEAN:
            examples = jax.tree.map(jnp.asarray, examples)
            pairs = Paired(examples, others=examples)
        else:
            pairs = Paired.of(task, examples, rival)

        def of_batch(batch: Paired) -> tuple[dict[str, Array], dict[str, Array]]:
            activations = activations_on(model, batch.examples)
            lens = _lens(graph, task, batch.examples, activations)
            return lens, _contributions(graph, batch, activations, against_mean=rival == _MEAN)

        lens, contributions = pairs.each(of_batch, graph)
        results: dict[str, Labelled | Array] = {"rival_examples": pairs.counts.sum()}
        for name, values in lens.items():
            results[name] = _mean(values, where=has_answer(examples))
        for name, values in contributions.items():
            results[name] = _mean(values, where=pairs.counts)
        return results


def _mean(values: Array, where: Array) -> Labelled:
    """Average over the examples an array that may also have a layer axis, and a head axis."""
    mean = jnp.moveaxis(values, 0, -1).mean(axis=-1, where=where)
    return Labelled(mean, ["layer", "head"][: mean.ndim])


def _usual_rival(task: Task, examples: Example) -> str:
    """Other counterfactuals draw their answers, which only adds noise to a comparison with all."""
    try:
        kinds = map_over_examples(task.counterfactuals, examples[:1], seeded_key(0)[None])
    except InputError as error:
        raise InputError(
            f"logit_lens compares the two answers of each pair. {error} To compare each answer "
            "with the mean logit instead, set rival=mean."
        ) from None
    return _PAIR if _PAIR in kinds else _MEAN


def _lens(graph: Graph, task: Task, batch: Example, activations: Activations) -> dict[str, Array]:
    last = batch.answer.shape[1]
    layers = range(graph.parts.settings.layers)
    streams = [activations[f"layer_{layer}.output"][:, -last:] for layer in layers]

    def read_out(stream: Float[Array, "batch answer width"]) -> dict[str, Array]:
        edit = Edit(graph.readers[-1].site, stream)
        logits = graph.model(batch, edits=[edit], last=last).logits
        return {
            "lens_loss": example_losses(task, logits, batch),
            "lens_accuracy": gives_answer(task, logits, batch.answer, batch),
        }

    return jax.vmap(read_out, out_axes=1)(jnp.stack(streams))


def _contributions(
    graph: Graph, batch: Paired, activations: Activations, against_mean: bool
) -> dict[str, Array]:
    parts = graph.parts
    readout = graph.readers[-1]
    answer = batch.examples.answer
    mask = jnp.asarray(batch.others.mask)

    def lead(by_output: Float[Array, "output ..."]) -> Float[Array, "batch answer ..."]:
        if against_mean:
            return by_output[answer] - by_output.mean(axis=0)[None, None]
        return by_output[answer] - by_output[batch.others.answer]

    last = answer.shape[1]
    stream = activations[readout.site][:, -last:]
    norm = parts.norm("final_norm")
    toward = lead(parts.readout.T)
    direct = jnp.zeros((len(answer), len(graph.sources)))
    written = graph.written(activations)
    for index in readout.writers:
        normed = norm.fold(written[index][:, :, -last:]) * norm.scale(stream)[None]
        by_answer = jnp.einsum("sbpw,bpw->bsp", normed, toward)
        shares = by_answer.mean(axis=-1, where=mask[:, None])
        direct = direct.at[:, graph.writers[index].indices].set(shares)

    no_bias = jnp.zeros(parts.readout.shape[1])
    bias = parts.params.get("readout", {}).get("bias", no_bias)
    logit = jnp.sum(norm(stream) * toward, axis=-1) + lead(bias)
    total = logit.mean(axis=1, where=mask)
    by_layer = direct[:, 1:].reshape(len(answer), parts.settings.layers, -1)
    return {
        "answer_logit": total,
        "head_contribution": by_layer[..., : parts.settings.heads],
        "mlp_contribution": by_layer[..., parts.settings.heads :].sum(axis=-1),
        "embedding_contribution": direct[:, 0],
        "bias_contribution": total - direct.sum(axis=1),
    }
