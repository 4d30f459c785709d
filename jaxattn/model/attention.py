"""Causal multi-head attention under any position encoding."""

import math
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError
from jaxattn.model.activations import Tap
from jaxattn.model.kernels import Kernels
from jaxattn.model.layers import Dense, capped, dropped
from jaxattn.model.vocabulary import BareTokens
from jaxattn.positions import Encoding, Geometry, Pairs

ALL_FEATURES = slice(None)


def position_params(module: nn.Module, init: Callable, geometry: Geometry) -> dict[str, Array]:
    """An encoding's parameters, kept under `position`, which is absent if it has none."""
    if module.is_initializing() and (params := init(module.make_rng("params"), geometry)):
        module.put_variable("params", "position", params)
    return dict(module.get_variable("params", "position", {}))


class Attention(nn.Module):
    """Causal attention, for use in any Linen model.

    Attributes:
        encoding: Its `rotate` and `bias` act here. Its `embed` is for the enclosing model to add.
        geometry: The widths and the number of query heads.
        value_width: Per head. By default `width / heads`.
        key_heads: Fewer than `heads` shares each key and value among adjacent query heads.
        attend_to_self: Whether a query sees its own position.
        window: A query sees this many positions, counting its own.
        length_scaling: Multiply query i's logits by log(i + 1) / log(training length), so that
            attention does not thin out on longer inputs.
        logit_cap: Squash the logits to `cap * tanh(logit / cap)`.
        head_mask: Multiplies each head's output.
        key_gain: Scales the initial key projection.
        output_gain: Scales the initial output projection.
        dropout: Of the attention pattern. It acts only if the module is given a `dropout` key.
    """

    encoding: Encoding
    geometry: Geometry
    value_width: int | None = None
    key_heads: int | None = None
    use_bias: bool = False
    attend_to_self: bool = True
    window: int | None = None
    length_scaling: bool = False
    logit_cap: float | None = None
    head_mask: Bool[Array, " head"] | None = None
    key_gain: float = 1.0
    output_gain: float = 1.0
    dropout: float = 0.0
    kernels: Kernels = Kernels()

    def setup(self) -> None:
        heads, width = self.geometry.heads, self.geometry.width
        key_heads = self.key_heads or heads
        if heads % key_heads:
            raise InputError(f"key_heads ({key_heads}) must divide heads ({heads}).")
        dense = partial(Dense, use_bias=self.use_bias, kernels=self.kernels)
        self.query = dense(heads * self.geometry.query_key_width)
        self.key = dense(key_heads * self.geometry.query_key_width, gain=self.key_gain)
        self.value = dense(key_heads * (self.value_width or width // heads))
        self.output = dense(width, gain=self.output_gain)

    def __call__(
        self,
        hidden: Float[Array, "batch length width"],
        scale: Int[Array, " batch"] | None = None,
        tap: Tap | None = None,
        last: int | None = None,
        tokens: BareTokens | None = None,
    ) -> Float[Array, "batch query width"]:
        """Attend from every position, or the `last` few. `tokens` is `hidden` in a quicker form."""
        tap, length = tap or Tap(), hidden.shape[1]
        first = length - (last or length)
        at_keys = jnp.arange(length)
        at_queries = at_keys[first:]
        pairs = Pairs.of(at_queries, at_keys, scale)

        queries = tokens.projected(self.query, first) if tokens else self.query(hidden[:, first:])
        keys = tokens.projected(self.key) if tokens else self.key(hidden)
        queries = tap("query", _split_heads(queries, self.geometry.heads))
        keys = tap("key", self._per_query_head(keys))
        values = tap("value", self._per_query_head(self.value(hidden)))
        queries = tap("rotated_query", self._rotated(queries, at_queries))
        keys = tap("rotated_key", self._rotated(keys, at_keys))

        content = self.kernels.product("bqhf,bkhf->bhqk", queries, keys) * keys.shape[-1] ** -0.5
        logits = tap("logits", self._adjusted(content + self._bias(queries, pairs), pairs))
        pattern = dropped(self, tap("pattern", self._pattern(logits, pairs)), self.dropout)
        if tokens:
            heads = tokens.mixed(self.value, pattern)
        else:
            heads = self.kernels.product("bhqk,bkhf->bqhf", pattern, values)
        if self.head_mask is not None:
            heads = heads * self.head_mask[None, None, :, None]
        heads = tap("head_output", heads)
        return self.output(jax.lax.collapse(heads, 2))

    def keys(
        self, hidden: Float[Array, "batch length width"]
    ) -> Float[Array, "batch length head feature"]:
        """The key that each query head sees, before it is rotated."""
        return self._per_query_head(self.key(hidden))

    def slot_logits(
        self,
        rotated_query: Float[Array, "batch head feature"],
        keys: Float[Array, "batch token #slot head feature"],
        pairs: Pairs,
        tap: Tap,
        features: Int[Array, " kept"] | slice = ALL_FEATURES,
    ) -> Float[Array, "batch head token token"]:
        """The logit that one query would give to each token in each slot.

        `features` leaves the other features of the keys out of the product. The edits of keys in
        `tap` stay in their slots.
        """
        batch, count, _, heads, width = keys.shape
        repeated = jnp.broadcast_to(rotated_query[:, None], (batch, count, heads, width))
        if tap.edits_at("key", "rotated_key"):
            by_slot, keys = repeated, self._edited_in_each_slot(keys, tap)
        else:
            # q . rotate(k, slot) = rotate^T(q, slot) . k, which rotates n vectors and not n * n.
            rotate = partial(self._rotated, positions=jnp.arange(count))
            (by_slot,) = jax.vjp(rotate, repeated)[1](repeated)
        by_slot = by_slot[..., features] * width**-0.5
        content = jnp.einsum("bshf,btshf->bhts", by_slot, keys[..., features])
        return self._adjusted(content + self._bias(rotated_query[:, None], pairs), pairs)

    def row_logits(
        self,
        rotated_query: Float[Array, "batch head feature"],
        rotated_keys: Float[Array, "batch key head feature"],
        pairs: Pairs,
        features: Int[Array, " kept"] | slice,
    ) -> tuple[Float[Array, "batch head key"], Bool[Array, "1 1 key"]]:
        """The logits of one query, from some features, and the keys that it sees."""
        query = rotated_query[:, None]
        content = jnp.einsum("bqhf,bkhf->bhqk", query[..., features], rotated_keys[..., features])
        logits = content * query.shape[-1] ** -0.5 + self._bias(query, pairs)
        return self._adjusted(logits, pairs)[:, :, 0], self.visible(pairs)

    def visible(self, pairs: Pairs) -> Bool[Array, "1 query key"]:
        """Which keys each query sees."""
        distance = pairs.query - pairs.key
        earlier = distance >= (0 if self.attend_to_self else 1)
        return earlier if self.window is None else earlier & (distance < self.window)

    def _rotated(
        self, vectors: Float[Array, "batch length head feature"], positions: Int[Array, " length"]
    ) -> Float[Array, "batch length head feature"]:
        return self.encoding.rotate(vectors, positions, self.geometry)

    def _edited_in_each_slot(
        self, keys: Float[Array, "batch token #slot head feature"], tap: Tap
    ) -> Float[Array, "batch token token head feature"]:
        """Each token's rotated key in each slot. Edits are shaped for the whole input."""
        slots = jnp.minimum(jnp.arange(tap.length), keys.shape[2] - 1)

        def of_token(own: Array) -> Array:
            rotated = self._rotated(tap("key", own[:, slots]), jnp.arange(tap.length))
            return tap("rotated_key", rotated)[:, : keys.shape[1]]

        return jax.vmap(of_token, 1, 1)(keys)

    def _pattern(
        self, logits: Float[Array, "batch head query key"], pairs: Pairs
    ) -> Float[Array, "batch head query key"]:
        """Softmax over the visible keys. A query that sees none attends to nothing."""
        visible = self.visible(pairs)[:, None]
        return (
            self.kernels.softmax(jnp.where(visible, logits, jnp.finfo(logits.dtype).min)) * visible
        )

    def _adjusted(
        self, logits: Float[Array, "batch head query key"], pairs: Pairs
    ) -> Float[Array, "batch head query key"]:
        if self.length_scaling:
            logits = (
                logits * jnp.log(pairs.query[None] + 1) / math.log(max(self.geometry.length, 2))
            )
        return capped(logits, self.logit_cap)

    def _bias(
        self, queries: Float[Array, "batch query head feature"], pairs: Pairs
    ) -> Float[Array, "#batch #head #query #key"] | float:
        params = position_params(self, self.encoding.init_bias, self.geometry)
        bias = self.encoding.bias(params, queries, pairs, self.geometry)
        return 0.0 if bias is None else bias

    def _per_query_head(
        self, projected: Float[Array, "*axes joined"]
    ) -> Float[Array, "*axes head feature"]:
        key_heads = self.key_heads or self.geometry.heads
        return jnp.repeat(_split_heads(projected, key_heads), self.geometry.heads // key_heads, -2)


def _split_heads(
    projected: Float[Array, "*axes joined"], heads: int
) -> Float[Array, "*axes head feature"]:
    return projected.reshape(*projected.shape[:-1], heads, -1)
