"""The Linen modules of the transformer."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.activations import Edit, Tap
from jaxattn.model.attention import ALL_FEATURES, Attention, position_params
from jaxattn.model.contract import Signature
from jaxattn.model.kernels import Kernels
from jaxattn.model.layers import Dense, Norm, capped, dropped
from jaxattn.model.vocabulary import BareTokens
from jaxattn.positions import Geometry, Pairs

if TYPE_CHECKING:
    from jaxattn.model.transformer import Transformer

_ACTIVATIONS: dict[str, Callable] = {
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def _earlier_tokens(
    hidden: Float[Array, "batch length width"], weights: Float[Array, "back width"]
) -> Float[Array, "batch length width"]:
    """A causal depthwise convolution. Row k of the weights is for the token k + 1 back."""
    reach, length = len(weights), hidden.shape[1]
    padded = jnp.pad(hidden, [(0, 0), (reach, 0), (0, 0)])
    shifted = [padded[:, start : start + length] for start in reversed(range(reach))]
    return reduce(
        jnp.add, [row[None, None] * one for row, one in zip(weights, shifted, strict=True)]
    )


class Block(nn.Module):
    """Attention and an optional MLP: in turn, or in parallel as in GPT-J and GPT-NeoX."""

    settings: "Transformer"
    geometry: Geometry
    index: int
    kernels: Kernels

    def setup(self) -> None:
        settings = self.settings
        gain = (2 * settings.layers) ** -0.5
        ablated = settings.ablated_heads
        norm = partial(Norm, epsilon=settings.norm_epsilon, kernels=self.kernels)
        output_norm = settings.norm if settings.output_norms else "none"
        self.attention_norm, self.attention_output_norm = norm(settings.norm), norm(output_norm)
        self.attention = Attention(
            settings.position,
            self.geometry,
            value_width=settings.value_width,
            key_heads=settings.key_heads,
            use_bias=settings.attention_bias,
            attend_to_self=settings.attend_to_self,
            window=settings.window(self.index),
            length_scaling=settings.length_scaling,
            logit_cap=settings.logit_cap,
            head_mask=None if ablated is None else ~settings.listed(ablated, self.index),
            key_gain=settings.key_gain,
            output_gain=gain,
            dropout=settings.dropout,
            kernels=self.kernels,
        )
        if settings.mlp_width:
            dense = partial(Dense, use_bias=settings.mlp_bias, kernels=self.kernels)
            self.mlp_norm, self.mlp_output_norm = norm(settings.norm), norm(output_norm)
            self.mlp_in, self.mlp_gate = dense(settings.mlp_width), dense(settings.mlp_width)
            self.mlp_out = dense(settings.width, gain=gain)

    def __call__(
        self,
        hidden: Float[Array, "batch length width"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
        tokens: BareTokens | None = None,
    ) -> Float[Array, "batch query width"]:
        settings, entering = self.settings, self.kernels.kept(tap("input", hidden))
        normed = self.attention_norm(entering)
        attended = self.attention_output_norm(self.attention(normed, scale, tap, last, tokens))
        attended = dropped(self, tap("attention_output", attended), settings.dropout)
        entering, normed = entering[:, -attended.shape[1] :], normed[:, -attended.shape[1] :]
        hidden = entering + attended if settings.residual else attended
        if settings.mlp_width:
            if settings.block != "parallel":
                read = hidden if settings.block == "sequential" else entering
                normed = self.mlp_norm(read)
            hidden = hidden + dropped(self, self._mlp(normed, tap), settings.dropout)
        return tap("output", hidden)

    def _mlp(self, normed: Float[Array, "*axes width"], tap: Tap) -> Float[Array, "*axes width"]:
        activation, inner = _ACTIVATIONS[self.settings.activation], self.mlp_in(normed)
        inner = (
            activation(self.mlp_gate(normed)) * inner
            if self.settings.mlp_gate
            else activation(inner)
        )
        outer = self.mlp_out(tap("mlp_hidden", inner))
        return tap("mlp_output", self.mlp_output_norm(outer))

    def keys(
        self, hidden: Float[Array, "batch token slot width"]
    ) -> Float[Array, "batch token slot head feature"]:
        keys = self.attention.keys(self.attention_norm(jax.lax.collapse(hidden, 1, 3)))
        return keys.reshape(*hidden.shape[:3], *keys.shape[2:])


class Decoder(nn.Module):
    settings: "Transformer"
    signature: Signature
    kernels: Kernels

    def setup(self) -> None:
        settings = self.settings
        self.geometry = settings.geometry(self.signature)
        unit_variance = nn.initializers.normal(1.0)
        self.tokens = nn.Embed(
            self.signature.vocabulary_size, settings.width, embedding_init=unit_variance
        )
        if settings.convolution:
            shape = settings.convolution, settings.width
            self.convolution = self.param("convolution", nn.initializers.normal(0.5), shape)
        self.layer = [
            Block(settings, self.geometry, index, self.kernels) for index in range(settings.layers)
        ]
        self.final_norm = Norm(settings.norm, settings.norm_epsilon, self.kernels)
        self.readout = Dense(self.signature.output_size, settings.readout_bias, self.kernels)

    def __call__(
        self,
        tokens: Int[Array, "batch length *part"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query output"]:
        parts = tokens.reshape(*tokens.shape[:2], -1)
        embedded = self.kernels.embedded(self.tokens.embedding, parts)
        hidden = tap("embedding", embedded * self.settings.embedding_scale)
        if self.settings.convolution:
            hidden = hidden + _earlier_tokens(hidden, self.convolution)
        if (added := self._position_embedding(tokens.shape[1])) is not None:
            hidden = hidden + added[None]
        hidden = dropped(self, hidden, self.settings.dropout)
        bare = self._bare(parts) if last == 1 and added is None and not tap.edits else None
        for index, block in enumerate(self.layer):
            queries = last if index == len(self.layer) - 1 else None
            hidden = block(hidden, scale, tap.within(f"layer_{index}"), queries, bare)
        readout = self.tokens.attend if self.settings.tied_readout else self.readout
        logits = readout(tap("final", self.final_norm(hidden)))
        # A traced token cannot raise an error, and must not pass for another or for none.
        is_known = jnp.all((parts >= 0) & (parts < self.signature.vocabulary_size), axis=(1, 2))
        return jnp.where(
            is_known[:, None, None], capped(logits, self.settings.readout_cap), jnp.nan
        )

    def slot_logits(
        self,
        activations: dict[str, Array],
        layer: int,
        slots: int,
        query: int | Int[Array, ""],
        scale: Int[Array, " batch"] | None,
        edits: Sequence[Edit],
        features: Int[Array, " kept"] | slice = ALL_FEATURES,
    ) -> Float[Array, "batch head token slot"]:
        """The logit that position `query` would give to each of the first tokens in each slot.

        An added position embedding stays in its slot, and the rest of the hidden vector moves.
        """
        block, entering = self.layer[layer], activations[f"layer_{layer}.input"]
        moved, added = entering[:, :slots, None], self._position_embedding(slots)
        if added is not None and (self.settings.residual or layer == 0):
            moved = moved + (added[None, :] - added[:, None])[None]
        rotated_query = activations[f"layer_{layer}.rotated_query"][:, query]
        pairs = Pairs.of(jnp.array([query]), jnp.arange(slots), scale)
        tap = Tap(edits, entering.shape[1]).within(f"layer_{layer}")
        return block.attention.slot_logits(rotated_query, block.keys(moved), pairs, tap, features)

    def attention_row(
        self,
        activations: dict[str, Array],
        layer: int,
        slots: int,
        query: int | Int[Array, ""],
        scale: Int[Array, " batch"] | None,
        features: Int[Array, " kept"] | slice,
    ) -> tuple[Float[Array, "batch head key"], Float[Array, "batch head"]]:
        """Position `query`'s attention if heads had only these features, and its logits' spread."""
        rotated_query = activations[f"layer_{layer}.rotated_query"][:, query]
        keys = activations[f"layer_{layer}.rotated_key"][:, : slots + 1]
        pairs = Pairs.of(jnp.array([query]), jnp.arange(slots + 1), scale)
        attention = self.layer[layer].attention
        logits, visible = attention.row_logits(rotated_query, keys, pairs, features)
        return jax.nn.softmax(logits, where=visible), logits.std(axis=-1, where=visible)

    def _bare(self, parts: Int[Array, "batch length part"]) -> BareTokens | None:
        """For one layer that reads the bare embeddings, as those of the frequency study do."""
        settings, table = self.settings, self.tokens.embedding
        extras = settings.convolution, settings.dropout, settings.attention_bias, settings.key_heads
        if settings.layers > 1 or settings.norm != "none" or any(extras):
            return None
        return BareTokens(parts, table * settings.embedding_scale)

    def _position_embedding(self, length: int) -> Float[Array, "length width"] | None:
        encoding = self.settings.position
        params = position_params(self, encoding.init_embedding, self.geometry)
        return encoding.embed(params, jnp.arange(length), self.geometry)
