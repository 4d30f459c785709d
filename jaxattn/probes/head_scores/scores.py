"""Positional and symbolic scores of whole heads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import BY_QUERY_AND_KEY, Attention, Edit
from jaxattn.probes.contract import (
    by_layer,
)
from jaxattn.probes.head_scores.slots import (
    ALL_FEATURES,
    query_logits,
    slot_logits_by_features,
)
from jaxattn.probes.head_scores.swap_probe import ModelFor, SwapProbe, swappable_in
from jaxattn.probes.head_scores.swaps import Spans, scores_of_weights, swap_scores
from jaxattn.probes.head_scores.weighing import (
    Row,
    after_each_swap,
    are_softmax,
)
from jaxattn.probes.sites import are_distributions, as_shares


class Scores(SwapProbe):
    """Measure whether each head attends by position or by symbol (Urrutia et al., 2511.11579).

    Swap two tokens before the query. If the head's attention stays on the same positions, its
    `positional` score is 1. If it follows the tokens, its `symbolic` score is 1. Both are averaged
    over pairs of positions and over examples.

    A head that looks only at itself gets arbitrary scores, so it also gives the `entropy` of the
    query's attention in nats, and its `swappable_attention`: the share on the slots that move.
    With a `fixed_prefix`, `prefix_attention` is the share on that.

    Weights that are no distribution, as under linear attention, have no entropy. Their shares are
    of their absolute values, and negative weights can give scores down to -1.

    Much of a score is the encoding's geometry, and not learning. So `positional_shuffled` and
    `symbolic_shuffled` give what the head scores with its query and key weights shuffled.
    `clearance` is how far its positional minus its symbolic score lies from theirs, in their
    standard deviations. A head stands clear as positional from 3 up, and as symbolic from -3 down.

    Under `train.steering`, a head is scored on its own attention, before any bias or clamp.

    Attributes:
        level: `layer` swaps the hidden vectors that enter each layer, in closed form. `input` swaps
            the tokens and reruns the whole model, once for each pair.

    Example:
        >>> import jax, jaxattn
        >>> task = jaxattn.tasks.Index(length=4)
        >>> model, examples = jaxattn.theory.index_head(task), task.batch(jax.random.key(0), 8)
        >>> scores = jaxattn.probes.Scores()(model, task, examples)
        >>> round(scores["positional"].values.item(), 2)
        1.0
    """

    name = "scores"
    level: Literal["layer", "input"] = "layer"
    shuffles: int = Field(default=8, ge=0, le=1000)

    def _sites_past_the_formula(self) -> tuple[str, ...]:
        return ("pattern",) if self.level == "input" else BY_QUERY_AND_KEY

    def _per_example(
        self,
        model_for: ModelFor,
        layers: list[Attention],
        batch: Example,
        activations: dict[str, Array],
        blocks: Spans,
    ) -> dict[str, Array]:
        query = blocks.query
        model = model_for(batch)
        swappable = swappable_in(model, layers, batch, blocks)
        patterns = by_layer(activations, "pattern")  # It refuses layers that differ in shape.
        if self.level == "layer":
            slot_logits = slot_logits_by_features(
                model, layers, batch, activations, query, slots=blocks.edges[-1]
            )
            # This spares the control every other query's attention.
            logits = query_logits(model, layers, batch, activations, query)
            positional, symbolic, attention = self._swapped_in_layers(
                model, layers, batch, blocks, logits, slot_logits(ALL_FEATURES)
            )
        else:
            attention = patterns[..., query, :]
            positional, symbolic = self._swapped_at_input(
                model_for, layers, batch, blocks, attention
            )
        results = {"positional": positional, "symbolic": symbolic}
        if are_distributions(layers):
            results["entropy"] = entr(attention).sum(axis=-1)
        attention = as_shares(attention, layers)
        swappable_sizes = swappable * blocks.sizes[None, None, None]
        results["swappable_attention"] = jnp.sum(blocks.mean(attention) * swappable_sizes, axis=-1)
        if self.fixed_prefix:
            results["prefix_attention"] = attention[..., : self.fixed_prefix].sum(axis=-1)
        return results

    def _swapped_at_input(
        self,
        model_for: ModelFor,
        layers: list[Attention],
        batch: Example,
        blocks: Spans,
        attention: Row,
    ) -> tuple[Array, Array]:
        model = model_for(batch)
        if model.steering and _steers_attention(model.steering(batch)):
            raise InputError(
                "Scores with level=input cannot tell a head's own attention from its steering. "
                "Use level=layer, or replay with train.steering=[]."
            )
        if are_softmax(layers):
            score = swap_scores
            swapped = blocks.pooled(_moved_at_input(model_for, batch, blocks))
        else:
            score = scores_of_weights
            rerun = partial(_rerun, model_for, batch, blocks.query, "pattern")
            swapped = after_each_swap(rerun, blocks, batch.tokens.shape[1])
        swappable = swappable_in(model, layers, batch, blocks)
        return score(swapped, blocks.mean(attention), self.temperature, swappable)


def _rerun(
    model_for: ModelFor, batch: Example, query: int | Array, site: str, order: Int[Array, " slot"]
) -> Row:
    """Return the query's row of a `site`, when the model is run on the tokens in this `order`."""
    reordered = replace(batch, tokens=jnp.asarray(batch.tokens)[:, order])
    model = model_for(reordered)
    return by_layer(model(reordered).activations, site)[..., query, :]


def _steers_attention(edits: Sequence[Edit]) -> bool:
    return not all(edit.site.endswith("head_output") for edit in edits)


def _moved_at_input(
    model_for: ModelFor, batch: Example, blocks: Spans
) -> Float[Array, "batch layer head token block"]:
    """Compute `Spans.moved` from reruns. Scores only compare logits of the same rerun."""
    length = batch.tokens.shape[1]
    earlier, later = np.triu_indices(len(blocks), k=1)
    pairs = jnp.asarray(np.stack([earlier, later], axis=1))
    swapped = jax.vmap(lambda pair: blocks.swapped_order(pair, length))(pairs)
    orders = jnp.concatenate([jnp.arange(length)[None], swapped])
    rerun_of = np.zeros((len(blocks), len(blocks)), int)  # Rerun 0 swaps nothing.
    rerun_of[earlier, later] = 1 + np.arange(len(pairs))
    rerun_of[later, earlier] = rerun_of[earlier, later]

    logits = partial(_rerun, model_for, batch, blocks.query, "logits")
    reruns = jnp.moveaxis(jax.lax.map(logits, orders), 0, -2)
    return reruns[..., rerun_of[blocks.owners()], blocks.destinations()]
