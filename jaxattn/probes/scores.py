"""Positional and symbolic scores (Urrutia et al., 2511.11579), without rerunning any layer."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe, by_layer
from jaxattn.tasks import Task


def swap_scores(
    slot_logits: Float[Array, "*axes slot slot"],
    attention: Float[Array, "*axes slot"],
    temperature: float,
) -> tuple[Float[Array, "*axes"], Float[Array, "*axes"]]:
    """The positional and symbolic score, from M[token, slot] and the query's attention D.

    Swapping slots i and j turns v = (D_i, D_j) into v'. The scores are the cosine of v' with v, and
    with v reversed, averaged over pairs with weights softmax(|D_i - D_j| / temperature). A cosine
    ignores the softmax's denominator, so only the direction of each vector is needed:

        v is parallel to (exp M[i,i], exp M[j,j]), and v' to (exp M[j,i], exp M[i,j]).
    """
    i, j = np.triu_indices(attention.shape[-1], k=1)
    before = jnp.arctan(jnp.exp(slot_logits[..., j, j] - slot_logits[..., i, i]))
    after = jnp.arctan(jnp.exp(slot_logits[..., i, j] - slot_logits[..., j, i]))
    weights = jax.nn.softmax(jnp.abs(attention[..., i] - attention[..., j]) / temperature)
    positional = jnp.sum(weights * jnp.cos(after - before), axis=-1)
    symbolic = jnp.sum(weights * jnp.sin(after + before), axis=-1)
    return positional, symbolic


class Scores(Probe):
    """Each head's `positional` and `symbolic` score, averaged over examples.

    A head that looks only at itself gets arbitrary scores, so it also gives the `entropy` of the
    query's attention in nats, and its `swappable_attention`: the share on the slots that move.

    Attributes:
        temperature: Small values put all the weight on the most unequal pair of slots.
        query: The position whose attention is scored. Negative values count from the end.
        fixed_prefix: Leading tokens that are never swapped.
    """

    name = "scores"
    examples: PositiveInt | None = 256
    temperature: PositiveFloat = 1e-4
    query: int = -1
    fixed_prefix: NonNegativeInt = 0

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        length = examples.tokens.shape[1]
        query = self.query + length if self.query < 0 else self.query
        if not self.fixed_prefix + 2 <= query < length:
            raise InputError(
                f"Scores need two slots to swap between fixed_prefix ({self.fixed_prefix}) and the "
                f"query ({self.query}), within {length} tokens. Change them, or drop the probe."
            )
        results = examples.in_batches(lambda batch: self._per_example(model, batch, query), size=32)
        return {
            name: Labelled(values.mean(axis=0), ["layer", "head"])
            for name, values in results.items()
        }

    def _per_example(
        self, model: Model, batch: Example, query: int
    ) -> dict[str, Float[Array, "batch layer head"]]:
        activations, module = model(batch).activations, model.module
        attention = by_layer(activations, "pattern")[..., query, :]
        layers = range(attention.shape[1])
        slot_logits = jnp.stack(
            [module.slot_logits(activations, layer, query, batch.scale) for layer in layers], axis=1
        )
        moving = slice(self.fixed_prefix, query)
        positional, symbolic = swap_scores(
            slot_logits[..., moving, moving], attention[..., moving], self.temperature
        )
        return {
            "positional": positional,
            "symbolic": symbolic,
            "entropy": entr(attention).sum(axis=-1),
            "swappable_attention": attention[..., moving].sum(axis=-1),
        }
