"""The logit that one query would give to each token, if that token stood in each slot.

It is computed from the sites that `Attention` declares, and with that layer's own logit function.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Attention, Edit, Model
from jaxattn.model.kernels import Kernels
from jaxattn.positions import Pairs

Features = Int[Array, " kept"] | slice  # Those of a head's query and key features that count.
ALL_FEATURES = slice(None)


def slot_logits_by_features(
    model: Model,
    layers: list[Attention],
    batch: Example,
    activations: dict[str, Array],
    query: int | Int[Array, ""],
    slots: int,
) -> Callable[[Features], Array]:
    """Return a function from features to the logit of each token in each of the first `slots`.

    Its result is over batch, layer, head, token and slot. The keys are computed only once, here.
    """
    kernels = kernels_for(model, batch)
    pairs = _pairs(batch, query, slots)

    def in_layer(layer: int, attention: Attention) -> Callable[[Features], Array]:
        key_sites = (f"layer_{layer}.key", f"layer_{layer}.rotated_key")
        edits = [edit for edit in model.edits if edit.site in key_sites]
        keys_by_slot = _keys_by_slot(model, layer, batch, activations, slots)
        if edits:
            keys_by_slot = _edited_in_each_slot(
                keys_by_slot, attention, edits, length=batch.tokens.shape[1]
            )
        rotated_query = activations[f"layer_{layer}.rotated_query"][:, query][:, None]

        def logits(features: Features) -> Float[Array, "batch head token slot"]:
            batch_size, _, heads, width = rotated_query.shape
            queries = jnp.broadcast_to(rotated_query, (batch_size, slots, heads, width))
            if not edits:  # Edited keys are rotated already.
                # q . rotate(k, slot) = rotate^T(q, slot) . k rotates n vectors, and not n * n.
                rotate = partial(attention.rotate, positions=jnp.arange(slots))
                _, rotate_transposed = jax.vjp(rotate, queries)
                (queries,) = rotate_transposed(queries)
            queries = queries[..., features]
            keys = keys_by_slot[..., features]
            if keys.shape[2] == 1:
                products = kernels.einsum("bqhf,bkhf->bhqk", keys[:, :, 0], queries)
            else:
                products = jnp.einsum("bshf,btshf->bhts", queries, keys)
            return attention.logits(products, rotated_query, pairs)

        return logits

    by_layer = [in_layer(layer, attention) for layer, attention in enumerate(layers)]

    def in_all_layers(features: Features) -> Float[Array, "batch layer head token slot"]:
        return jnp.stack([logits(features) for logits in by_layer], axis=1)

    return in_all_layers


def query_logits(
    model: Model,
    layers: list[Attention],
    batch: Example,
    activations: dict[str, Array],
    query: int | Int[Array, ""],
    features: Features = ALL_FEATURES,
) -> Float[Array, "batch layer head key"]:
    """Return the query's own logits, before any steering, if the heads had only these features."""
    kernels = kernels_for(model, batch)
    pairs = _pairs(batch, query, batch.tokens.shape[1])
    rows = []
    for layer, attention in enumerate(layers):
        queries = activations[f"layer_{layer}.rotated_query"][:, query][:, None]
        keys = activations[f"layer_{layer}.rotated_key"]
        products = kernels.einsum("bqhf,bkhf->bhqk", queries[..., features], keys[..., features])
        rows.append(attention.logits(products, queries, pairs)[:, :, 0])
    return jnp.stack(rows, axis=1)


def kernels_for(model: Model, batch: Example) -> Kernels:
    batch_size, length = batch.tokens.shape[:2]
    return replace(model.kernels, precision="float32").for_pass(batch_size, length)


def _pairs(batch: Example, query: int | Int[Array, ""], keys: int) -> Pairs:
    return Pairs.of(jnp.array([query]), jnp.arange(keys), batch.scale)


def _keys_by_slot(
    model: Model, layer: int, batch: Example, activations: dict[str, Array], slots: int
) -> Float[Array, "batch token #slot head feature"]:
    """Return each token's key in each slot, before any edit or rotation.

    A position embedding stays in its slot, and all else moves. Without one, a token has the same
    key in every slot, and the slot axis has the size 1.
    """
    key = f"layer_{layer}.key"
    inputs = f"layer_{layer}.input"
    if activations[key].shape[:2] != batch.tokens.shape[:2]:
        raise InputError(f"Scores need a key for each token, and {key} has another shape.")
    other_edits = tuple(edit for edit in model.edits if edit.site != key)
    unedited = replace(model, edits=other_edits, kernels=Kernels())
    if "position_embedding" not in activations or not model.architecture.keeps_positions(layer):
        if len(other_edits) < len(model.edits):
            activations = unedited(batch).activations
        return activations[key][:, :slots, None]
    if inputs not in activations:
        raise InputError(
            f"To leave the position embedding in place, scores need the site {inputs}. Before "
            f"that layer's norm, add: hidden = jaxattn.site('{inputs}', hidden)."
        )
    added = activations["position_embedding"]

    @jax.jit  # So that the rest of the model is dropped, even when the probe is called directly.
    def all_in_slot(slot: Int[Array, ""]) -> Float[Array, "batch token head feature"]:
        moved = activations[inputs] + (added[:, slot][:, None] - added)
        output = unedited(batch, edits=[Edit(inputs, moved)])
        return output.activations[key][:, :slots]

    return jax.vmap(all_in_slot, out_axes=2)(jnp.arange(slots))


def _edited_in_each_slot(
    keys: Float[Array, "batch token #slot head feature"],
    attention: Attention,
    edits: list[Edit],
    length: int,
) -> Float[Array, "batch token token head feature"]:
    """Return each token's rotated key in each slot. Edits are for the whole input, and stay put."""
    slots = jnp.minimum(jnp.arange(length), keys.shape[2] - 1)

    def edited(vectors: Array, site: str) -> Array:
        for edit in edits:
            if edit.site.endswith(site):
                vectors = edit.apply(vectors)
        return vectors

    def of_token(by_slot: Array) -> Array:
        vectors = edited(by_slot[:, slots], ".key")
        vectors = attention.rotate(vectors, jnp.arange(length))
        vectors = edited(vectors, ".rotated_key")
        return vectors[:, : keys.shape[1]]

    return jax.vmap(of_token, in_axes=1, out_axes=1)(keys)
