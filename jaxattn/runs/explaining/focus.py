"""A probe of what each head attends to, at the positions where its output matters."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Edit, Model
from jaxattn.probes.attention import after_earlier_copies, uniform_patterns
from jaxattn.probes.contract import Labelled, Measurements, by_layer
from jaxattn.probes.counterfactuals import SelectiveProbe, has_answer, map_over_examples
from jaxattn.probes.sites import as_shares
from jaxattn.tasks import Task
from jaxattn.tasks.losses import example_losses

Keys = Bool[Array, "#batch #query key"]


class Focus(SelectiveProbe):
    """Measure each head's attention on the task's roles, and on some simple patterns.

    A head may do its work far from the query. So each attending position counts by the squared
    gradient of the right answer with respect to the head's output there. The results are `focus`
    and `focus_uniform`, which is that of even attention, over layer, head and target.
    """

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def on_targets(batch: Example) -> tuple[Array, Array]:
            weights, patterns = _weights_and_patterns(model, task, batch)
            uniform = uniform_patterns(model, batch, patterns)[:, :, None]
            shape = (len(batch), *patterns.shape[-2:])
            masks = [jnp.broadcast_to(mask, shape) for mask in _targets(task, batch).values()]
            targets = jnp.stack(masks, axis=1).astype(float)
            return (
                jnp.einsum("blhqk,btqk->blht", weights[..., None] * patterns, targets),
                jnp.einsum("blhqk,btqk->blht", weights[..., None] * uniform, targets),
            )

        labels = {"target": list(_targets(task, examples))}
        counts = has_answer(examples)[:, None, None, None]
        names = ("focus", "focus_uniform")
        return {
            name: Labelled(shares.mean(axis=0, where=counts), ["layer", "head", "target"], labels)
            for name, shares in zip(names, examples.in_batches(on_targets, size=32), strict=True)
        }


def _weights_and_patterns(
    model: Model, task: Task, batch: Example
) -> tuple[Float[Array, "batch layer head query"], Float[Array, "batch layer head query key"]]:
    activations = model(batch).activations
    patterns = as_shares(by_layer(activations, "pattern"), model.attention_layers())
    nudges = {
        site: jnp.zeros_like(output)
        for site, output in activations.items()
        if site.endswith(".head_output")
    }

    def rightness(nudges: dict[str, Array]) -> Float[Array, ""]:
        edits = [Edit(site, nudge, keep=1) for site, nudge in nudges.items()]
        logits = model(batch, edits=edits).logits[:, -batch.answer.shape[1] :]
        if batch.answer.dtype.kind == "f":
            return example_losses(task, logits, batch).sum()
        # Unlike the loss, this has a gradient where the model is sure.
        right = jnp.take_along_axis(logits, jnp.maximum(batch.answer, 0)[..., None], axis=-1)
        return jnp.sum((right[..., 0] - logits.mean(axis=-1)) * jnp.asarray(batch.mask))

    gradients = by_layer(jax.grad(rightness)(nudges), "head_output")
    sizes = jnp.square(gradients).sum(axis=-1).swapaxes(2, 3)
    totals = sizes.sum(axis=-1, keepdims=True)
    return sizes / jnp.where(totals > 0, totals, 1), patterns


def _targets(task: Task, batch: Example) -> dict[str, Keys]:
    """The keys that a query might attend to, by description. Of equals, the first counts."""
    length = batch.tokens.shape[1]
    parts = jnp.asarray(batch.tokens).reshape(len(batch), length, -1)
    is_copy = jnp.all(parts[:, :, None] == parts[:, None], axis=-1)
    roles = map_over_examples(task.roles, batch)
    targets = {"its own position": jnp.eye(length, dtype=bool)[None]}
    for role, mask in roles.items():
        targets[task.descriptions.get(role, f"the {role}")] = mask[:, None]
    targets |= {
        "the previous position": jnp.eye(length, k=-1, dtype=bool)[None],
        "the first position": (jnp.arange(length) == 0)[None, None],
        "earlier copies of its own token": jnp.tril(is_copy, k=-1),
        "what follows earlier copies of its own token": after_earlier_copies(batch),
    }
    if batch.answer.dtype.kind != "f" and batch.answer.shape[1] == 1:
        token_of = {text: token for token, text in enumerate(task.vocabulary)}
        as_token = jnp.asarray(np.array([token_of.get(text, ABSTAIN) for text in task.outputs]))
        is_answer = (parts == as_token[batch.answer][..., None]).any(axis=-1)
        targets["tokens that equal the answer"] = is_answer[:, None]
    return targets
