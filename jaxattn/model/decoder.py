"""The Linen modules of the transformer."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.activations import Tap
from jaxattn.model.attention import ALL_FEATURES, Attention, capped, dense, dropped, position_params
from jaxattn.model.contract import Signature
from jaxattn.positions import Geometry

if TYPE_CHECKING:
    from jaxattn.model.transformer import Transformer

_ACTIVATIONS: dict[str, Callable] = {
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def _norm(kind: str, epsilon: float) -> nn.Module | None:
    if kind == "none":
        return None
    return (nn.RMSNorm if kind == "rms" else nn.LayerNorm)(epsilon, use_fast_variance=False)


def _normed(norm: nn.Module | None, hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    return hidden if norm is None else norm(hidden)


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

    def setup(self) -> None:
        settings = self.settings
        gain = (2 * settings.layers) ** -0.5
        ablated = settings.ablated_heads
        self.attention_norm = _norm(settings.norm, settings.norm_epsilon)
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
        )
        self.attention_output_norm = (
            _norm(settings.norm, settings.norm_epsilon) if settings.output_norms else None
        )
        if settings.mlp_width:
            self.mlp_norm = _norm(settings.norm, settings.norm_epsilon)
            self.mlp_in = dense(settings.mlp_width, settings.mlp_bias)
            self.mlp_gate = dense(settings.mlp_width, settings.mlp_bias)
            self.mlp_out = dense(settings.width, settings.mlp_bias, gain)
            self.mlp_output_norm = (
                _norm(settings.norm, settings.norm_epsilon) if settings.output_norms else None
            )

    def __call__(
        self,
        hidden: Float[Array, "batch length width"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query width"]:
        settings, entering = self.settings, tap("input", hidden)
        normed = _normed(self.attention_norm, entering)
        attended = _normed(self.attention_output_norm, self.attention(normed, scale, tap, last))
        attended = dropped(self, tap("attention_output", attended), settings.dropout)
        entering, normed = entering[:, -attended.shape[1] :], normed[:, -attended.shape[1] :]
        hidden = entering + attended if settings.residual else attended
        if settings.mlp_width:
            if settings.block != "parallel":
                read = hidden if settings.block == "sequential" else entering
                normed = _normed(self.mlp_norm, read)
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
        return tap("mlp_output", _normed(self.mlp_output_norm, outer))

    def keys(self, hidden: Float[Array, "*axes width"]) -> Float[Array, "*axes head feature"]:
        return self.attention.keys(_normed(self.attention_norm, hidden))


class Decoder(nn.Module):
    settings: "Transformer"
    signature: Signature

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
        self.layer = [Block(settings, self.geometry, index) for index in range(settings.layers)]
        self.final_norm = _norm(settings.norm, settings.norm_epsilon)
        self.readout = dense(self.signature.output_size, settings.readout_bias)

    def __call__(
        self,
        tokens: Int[Array, "batch length *part"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query output"]:
        parts = tokens.reshape(*tokens.shape[:2], -1)
        hidden = tap("embedding", self.tokens(parts).sum(axis=2) * self.settings.embedding_scale)
        if self.settings.convolution:
            hidden = hidden + _earlier_tokens(hidden, self.convolution)
        if (added := self._position_embedding(tokens.shape[1])) is not None:
            hidden = hidden + added[None]
        hidden = dropped(self, hidden, self.settings.dropout)
        for index, block in enumerate(self.layer):
            is_final = index == len(self.layer) - 1
            hidden = block(hidden, scale, tap.within(f"layer_{index}"), last if is_final else None)
        readout = self.tokens.attend if self.settings.tied_readout else self.readout
        logits = readout(tap("final", _normed(self.final_norm, hidden)))
        return capped(logits, self.settings.readout_cap)

    def slot_logits(
        self,
        activations: dict[str, Array],
        layer: int,
        query: int,
        scale: Int[Array, " batch"] | None,
        features: Int[Array, " kept"] | slice = ALL_FEATURES,
    ) -> Float[Array, "batch head token slot"]:
        """The logit that position `query` would give to each earlier token in each earlier slot.

        An added position embedding stays in its slot, and the rest of the hidden vector moves.
        """
        block = self.layer[layer]
        moved = activations[f"layer_{layer}.input"][:, :query, None]
        added = self._position_embedding(query)
        if added is not None and (self.settings.residual or layer == 0):
            moved = moved + (added[None, :] - added[:, None])[None]
        rotated_query = activations[f"layer_{layer}.rotated_query"][:, query]
        return block.attention.slot_logits(rotated_query, block.keys(moved), scale, features)

    def attention_row(
        self,
        activations: dict[str, Array],
        layer: int,
        query: int,
        scale: Int[Array, " batch"] | None,
        features: Int[Array, " kept"] | slice,
    ) -> tuple[Float[Array, "batch head key"], Float[Array, "batch head"]]:
        """Position `query`'s attention if heads had only these features, and its logits' spread."""
        rotated_query = activations[f"layer_{layer}.rotated_query"][:, query]
        keys = activations[f"layer_{layer}.rotated_key"][:, : query + 1]
        logits, visible = self.layer[layer].attention.last_row(rotated_query, keys, scale, features)
        return jax.nn.softmax(logits, where=visible), logits.std(axis=-1, where=visible)

    def _position_embedding(self, length: int) -> Float[Array, "length width"] | None:
        encoding = self.settings.position
        params = position_params(self, encoding.init_embedding, self.geometry)
        return encoding.embed(params, jnp.arange(length), self.geometry)
