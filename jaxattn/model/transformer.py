"""The one transformer, for trained and hand-built weights alike."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.model.activations import Tap
from jaxattn.model.attention import Attention, dense, dropped, position_params
from jaxattn.model.contract import Architecture, Signature
from jaxattn.positions import Encoding, Geometry, RoPE


class Transformer(Architecture):
    """A pre-norm decoder. docs/settings.md describes each setting, and docs/api.md the sites."""

    name = "transformer"
    layers: PositiveInt = pydantic.Field(default=3, le=256)
    width: PositiveInt = 32
    heads: PositiveInt = 2
    key_heads: PositiveInt | None = None
    query_key_width: PositiveInt | None = None
    value_width: PositiveInt | None = None
    mlp_width: NonNegativeInt = 0
    activation: Literal["gelu", "relu", "silu"] = "gelu"
    block: Literal["sequential", "parallel"] = "sequential"
    norm: Literal["rms", "layer", "none"] = "rms"
    norm_epsilon: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    residual: bool = True
    attend_to_self: bool = True
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    position: Encoding = RoPE()

    @pydantic.model_validator(mode="after")
    def _heads_divide(self) -> "Transformer":
        if self.width % self.heads and not (self.query_key_width and self.value_width):
            raise ValueError(
                f"heads ({self.heads}) must divide width ({self.width}), unless query_key_width "
                "and value_width are both set."
            )
        return self

    def geometry(self, signature: Signature) -> Geometry:
        query_key_width = self.query_key_width or self.width // self.heads
        length = signature.token_shape[0]
        return Geometry(self.width, self.heads, query_key_width, length, signature.relation)

    def module(self, signature: Signature) -> nn.Module:
        return Decoder(self, signature)


def _norm(settings: Transformer) -> nn.Module | None:
    if settings.norm == "none":
        return None
    kind = nn.RMSNorm if settings.norm == "rms" else nn.LayerNorm
    return kind(epsilon=settings.norm_epsilon, use_fast_variance=False)


def _normed(norm: nn.Module | None, hidden: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    return hidden if norm is None else norm(hidden)


class Block(nn.Module):
    """Attention and an optional MLP: in turn, or in parallel off one norm as in GPT-J."""

    settings: Transformer
    geometry: Geometry

    def setup(self) -> None:
        settings = self.settings
        gain = (2 * settings.layers) ** -0.5
        self.attention_norm = _norm(settings)
        self.attention = Attention(
            settings.position,
            self.geometry,
            value_width=settings.value_width,
            key_heads=settings.key_heads,
            use_bias=settings.attention_bias,
            attend_to_self=settings.attend_to_self,
            output_gain=gain,
            dropout=settings.dropout,
        )
        if settings.mlp_width:
            self.mlp_norm = _norm(settings)
            self.mlp_in = dense(settings.mlp_width, settings.mlp_bias)
            self.mlp_out = dense(settings.width, settings.mlp_bias, gain)

    def __call__(
        self,
        hidden: Float[Array, "batch length width"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query width"]:
        hidden = tap("input", hidden)
        normed = _normed(self.attention_norm, hidden)
        attended = tap("attention_output", self.attention(normed, scale, tap, last))
        attended, kept = dropped(self, attended, self.settings.dropout), attended.shape[1]
        hidden = hidden[:, -kept:] + attended if self.settings.residual else attended
        if self.settings.mlp_width:
            parallel = self.settings.block == "parallel"
            read = normed[:, -kept:] if parallel else _normed(self.mlp_norm, hidden)
            inner = tap("mlp_hidden", getattr(jax.nn, self.settings.activation)(self.mlp_in(read)))
            hidden = hidden + dropped(
                self, tap("mlp_output", self.mlp_out(inner)), self.settings.dropout
            )
        return tap("output", hidden)

    def keys(self, hidden: Float[Array, "*axes width"]) -> Float[Array, "*axes head feature"]:
        return self.attention.keys(_normed(self.attention_norm, hidden))


class Decoder(nn.Module):
    settings: Transformer
    signature: Signature

    def setup(self) -> None:
        settings = self.settings
        self.geometry = settings.geometry(self.signature)
        unit_variance = nn.initializers.normal(1.0)
        self.tokens = nn.Embed(
            self.signature.vocabulary_size, settings.width, embedding_init=unit_variance
        )
        self.layer = [Block(settings, self.geometry) for _ in range(settings.layers)]
        self.final_norm = _norm(settings)
        self.readout = dense(self.signature.output_size, use_bias=False)

    def __call__(
        self,
        tokens: Int[Array, "batch length *part"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query output"]:
        parts = tokens.reshape(*tokens.shape[:2], -1)
        hidden = tap("embedding", self.tokens(parts).sum(axis=2))
        if (added := self._position_embedding(tokens.shape[1])) is not None:
            hidden = hidden + added[None]
        hidden = dropped(self, hidden, self.settings.dropout)
        for index, block in enumerate(self.layer):
            is_final = index == len(self.layer) - 1
            hidden = block(hidden, scale, tap.within(f"layer_{index}"), last if is_final else None)
        return self.readout(tap("final", _normed(self.final_norm, hidden)))

    def slot_logits(
        self,
        activations: dict[str, Array],
        layer: int,
        query: int,
        scale: Int[Array, " batch"] | None,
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
        return block.attention.slot_logits(rotated_query, block.keys(moved), scale)

    def _position_embedding(self, length: int) -> Float[Array, "length width"] | None:
        encoding = self.settings.position
        params = position_params(self, encoding.init_embedding, self.geometry)
        return encoding.embed(params, jnp.arange(length), self.geometry)
