"""What a swap does to a query's weights, whichever function makes them from its logits.

Swaps under a softmax have a closed form instead, in `swaps.swap_scores`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxattn.examples import Example
from jaxattn.model import Attention, Edit, Model
from jaxattn.model.attention_functions import Linear, Sigmoid, Softmax
from jaxattn.model.forward import ForwardPass
from jaxattn.positions import Pairs
from jaxattn.probes.contract import by_layer
from jaxattn.probes.head_scores.slots import kernels_for
from jaxattn.probes.head_scores.swaps import Spans

Row = Float[Array, "batch layer head key"]  # One query's logits or weights.
Swapped = Float[Array, "batch layer head block partner"]  # Mean weights in each partner's place.


def are_softmax(layers: Sequence[Attention]) -> bool:
    return all(type(layer.function) is Softmax for layer in layers)


def weights_of(
    model: Model, layers: Sequence[Attention], batch: Example, query: int | Array, logits: Row
) -> Row:
    """Return the weights that the `query` gives to the keys if it has these logits."""
    if any(layer.function is None for layer in layers):
        return _as_the_module_weighs(model, batch, query, logits)
    pairs = Pairs.of(jnp.array([query]), jnp.arange(logits.shape[-1]), batch.scale)
    is_padding = model.signature.is_padding(batch.tokens)
    rows = []
    for index, layer in enumerate(layers):
        assert layer.function
        with ForwardPass(kernels=kernels_for(model, batch)).opened():  # A softmax is tuned.
            weights = layer.function(
                logits[:, index, :, None], layer.visible(pairs, is_padding)[:, None]
            )
        rows.append(weights[:, :, 0])
    return jnp.stack(rows, axis=1)


def _as_the_module_weighs(model: Model, batch: Example, query: int | Array, logits: Row) -> Row:
    """A subclass of `Attention` may have its own code between the two sites, so run that."""
    by_site = {f"layer_{n}.logits": logits[:, n, :, None] for n in range(logits.shape[1])}
    edits = [Edit(site, row) for site, row in by_site.items()]
    unsteered = replace(model, steering=None)
    return by_layer(unsteered(batch, edits=edits).activations, "pattern")[..., query, :]


def swapped_weights(
    model: Model,
    layers: Sequence[Attention],
    batch: Example,
    blocks: Spans,
    logits: Row,
    slot_logits: Float[Array, "batch layer head token slot"],
) -> Swapped:
    """Swap each pair of blocks, given the query's `logits` and each token's logit in each slot."""
    if all(type(layer.function) in (Linear, Sigmoid) for layer in layers):
        return _weighed_one_by_one(layers, blocks, slot_logits)
    slots = jnp.arange(slot_logits.shape[-1])

    def weights_in(order: Int[Array, " slot"]) -> Row:
        tokens = order[: len(slots)]
        is_moved = (tokens != slots)[None, None, None]
        inside = jnp.where(is_moved, slot_logits[..., tokens, slots], logits[..., : len(slots)])
        row = logits.at[..., : len(slots)].set(inside)
        return weights_of(model, layers, batch, blocks.query, row)

    return after_each_swap(weights_in, blocks, logits.shape[-1])


def _weighed_one_by_one(
    layers: Sequence[Attention],
    blocks: Spans,
    slot_logits: Float[Array, "batch layer head token slot"],
) -> Swapped:
    """No weight depends on another key's logit, so no swap needs a row of its own."""
    moved = blocks.moved(slot_logits)
    weights = []
    for index, layer in enumerate(layers):
        assert layer.function
        weights.append(layer.function(moved[:, index], jnp.ones(moved[:, index].shape, bool)))
    return blocks.averaged(jnp.stack(weights, axis=1))


def after_each_swap(
    weights_in: Callable[[Int[Array, " slot"]], Row], blocks: Spans, length: int
) -> Swapped:
    """`weights_in` gives the query's weights on the slots, for the token that stands in each."""
    earlier, later = np.triu_indices(len(blocks), k=1)
    bounds = jnp.asarray(blocks.bounds)

    def of_pair(pair: Int[Array, " 2"]) -> Float[Array, "batch layer head 2"]:
        order = blocks.swapped_order(pair, length)
        holds = (order[None] >= bounds[pair, None]) & (order[None] < bounds[pair + 1, None])
        shares = holds / jnp.maximum(holds.sum(axis=1, keepdims=True), 1)
        return weights_in(order) @ shares.T

    means = jax.lax.map(of_pair, jnp.asarray(np.stack([earlier, later], axis=1)))
    means = jnp.moveaxis(means, 0, -2)
    swapped = jnp.zeros((*means.shape[:-2], len(blocks), len(blocks)))
    swapped = swapped.at[..., earlier, later].set(means[..., 0])
    return swapped.at[..., later, earlier].set(means[..., 1])
