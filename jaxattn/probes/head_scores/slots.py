"""The logit that one query would give to each token, if that token stood in each slot.

It is computed from the sites that `Attention` declares, and with that layer's own logit function.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Attention, Edit, Model
from jaxattn.model.kernels import Kernels
from jaxattn.positions import Pairs

_ALL = slice(None)


@dataclass(frozen=True)
class QueryRow:
    """One layer's attention from position `query` to the first `slots` positions.

    Attributes:
        keys: Each token's key in each slot. The slot axis has the size 1 where they are all alike.
        is_rotated: Whether those keys are rotated already.
    """

    attention: Attention
    kernels: Kernels
    query: int | Int[Array, ""]
    scale: Int[Array, " batch"] | None
    rotated_query: Float[Array, "batch head feature"]
    rotated_keys: Float[Array, "batch length head feature"]
    keys: Float[Array, "batch token #slot head feature"]
    is_rotated: bool
    is_padding: Bool[Array, "batch length"]

    @classmethod
    def in_each_layer(
        cls,
        model: Model,
        layers: list[Attention],
        batch: Example,
        activations: dict[str, Array],
        query: int | Int[Array, ""],
        slots: int,
    ) -> list["QueryRow"]:
        rows = []
        scale = None if batch.scale is None else jnp.asarray(batch.scale)
        is_padding = model.signature.is_padding(batch.tokens)
        kernels = replace(model.kernels, precision="float32").for_pass(*batch.tokens.shape[:2])
        for layer, attention in enumerate(layers):
            key = f"layer_{layer}.key"
            rotated_key = f"layer_{layer}.rotated_key"
            if activations[key].shape[:2] != batch.tokens.shape[:2]:
                raise InputError(f"Scores need a key for each token, and {key} has another shape.")
            edits = [edit for edit in model.edits if edit.site in (key, rotated_key)]
            keys = _keys_by_slot(model, layer, batch, activations, slots)
            if edits:
                keys = _edited_in_each_slot(keys, attention, edits, batch.tokens.shape[1])
            rotated_query = activations[f"layer_{layer}.rotated_query"][:, query]
            vectors = rotated_query, activations[rotated_key], keys
            rows.append(cls(attention, kernels, query, scale, *vectors, bool(edits), is_padding))
        return rows

    def slot_logits(
        self, features: Int[Array, " kept"] | slice = _ALL
    ) -> Float[Array, "batch head token slot"]:
        """The logit of each token in each slot, from these features of the keys alone."""
        batch, slots, _, heads, width = self.keys.shape
        queries = jnp.broadcast_to(self.rotated_query[:, None], (batch, slots, heads, width))
        if not self.is_rotated:
            # q . rotate(k, slot) = rotate^T(q, slot) . k, which rotates n vectors and not n * n.
            rotate = partial(self.attention.rotate, positions=jnp.arange(slots))
            (queries,) = jax.vjp(rotate, queries)[1](queries)
        queries = queries[..., features]
        keys = self.keys[..., features]
        if keys.shape[2] == 1:
            products = self.kernels.einsum("bqhf,bkhf->bhqk", keys[:, :, 0], queries)
        else:
            products = jnp.einsum("bshf,btshf->bhts", queries, keys)
        return self.attention.logits(products, self.rotated_query[:, None], self._pairs(slots))

    def attention_and_spread(
        self, features: Int[Array, " kept"] | slice = _ALL, keys: int | None = None
    ) -> tuple[Float[Array, "batch head key"], Float[Array, "batch head"]]:
        """The attention if heads had only these features, and its logits' standard deviation."""
        query = self.rotated_query[:, None]
        seen = self.rotated_keys[:, : keys or self.keys.shape[1] + 1]
        pairs = self._pairs(seen.shape[1])
        products = self.kernels.einsum("bqhf,bkhf->bhqk", query[..., features], seen[..., features])
        logits = self.attention.logits(products, query, pairs)
        visible = self.attention.visible(pairs, self.is_padding[:, : seen.shape[1]])[:, None]
        attention = self.kernels.softmax(jnp.where(visible, logits, jnp.finfo(logits.dtype).min))
        return (attention * visible)[:, :, 0], logits.std(axis=-1, where=visible)[:, :, 0]

    def _pairs(self, keys: int) -> Pairs:
        return Pairs.of(jnp.array([self.query]), jnp.arange(keys), self.scale)


def _keys_by_slot(
    model: Model, layer: int, batch: Example, activations: dict[str, Array], slots: int
) -> Float[Array, "batch token #slot head feature"]:
    """Keys before any edit. A position embedding stays in its slot, and all else moves."""
    key = f"layer_{layer}.key"
    inputs = f"layer_{layer}.input"
    others = tuple(edit for edit in model.edits if edit.site != key)
    unedited = replace(model, edits=others, kernels=Kernels())
    if "position_embedding" not in activations or not model.architecture.keeps_positions(layer):
        seen = activations if len(others) == len(model.edits) else unedited(batch).activations
        return seen[key][:, :slots, None]
    if inputs not in activations:
        raise InputError(
            f"To leave the position embedding in place, scores need the site {inputs}. Before "
            f"that layer's norm, add: hidden = jaxattn.site('{inputs}', hidden)."
        )
    added = activations["position_embedding"]

    @jax.jit  # So that the rest of the model is dropped, even when the probe is called directly.
    def all_in_slot(slot: Int[Array, ""]) -> Float[Array, "batch token head feature"]:
        moved = activations[inputs] + (added[:, slot][:, None] - added)
        return unedited(batch, edits=[Edit(inputs, moved)]).activations[key][:, :slots]

    return jax.vmap(all_in_slot, out_axes=2)(jnp.arange(slots))


def _edited_in_each_slot(
    keys: Float[Array, "batch token #slot head feature"],
    attention: Attention,
    edits: list[Edit],
    length: int,
) -> Float[Array, "batch token token head feature"]:
    """Each token's rotated key in each slot. Edits are shaped for the whole input, and stay put."""
    slots = jnp.minimum(jnp.arange(length), keys.shape[2] - 1)

    def edited(vectors: Array, site: str) -> Array:
        for edit in edits:
            vectors = edit.apply(vectors) if edit.site.endswith(site) else vectors
        return vectors

    def of_token(own: Array) -> Array:
        rotated = attention.rotate(edited(own[:, slots], ".key"), jnp.arange(length))
        return edited(rotated, ".rotated_key")[:, : keys.shape[1]]

    return jax.vmap(of_token, 1, 1)(keys)
