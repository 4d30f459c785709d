"""The Linen modules of the transformer."""

from collections.abc import Callable
from functools import partial, reduce
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxattn.model.attention import Attention, add_positions
from jaxattn.model.contract import Signature
from jaxattn.model.forward import current_pass, site
from jaxattn.model.layers import Dense, Norm, dropout, soft_cap
from jaxattn.positions import Geometry

if TYPE_CHECKING:
    from jaxattn.model.transformer import Transformer

_ACTIVATIONS: dict[str, Callable] = {
    "gelu": jax.nn.gelu,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Decoder(nn.Module):
    """Embed the tokens, apply each layer, normalise, and read out."""

    settings: "Transformer"
    signature: Signature

    def setup(self) -> None:
        settings = self.settings
        signature = self.signature
        self.geometry = settings.geometry(signature)
        init = nn.initializers.normal(settings.init_std or 1.0)
        self.tokens = nn.Embed(signature.vocabulary_size, settings.width, embedding_init=init)
        if settings.convolution:
            shape = settings.convolution, settings.width
            self.convolution = self.param("convolution", nn.initializers.normal(0.5), shape)
        self.layer = [DecoderLayer(settings, self.geometry, n) for n in range(settings.layers)]
        self.final_norm = Norm(settings.norm, settings.norm_epsilon)
        self.readout = Dense(
            (signature.output_size,), settings.readout_bias, init_std=settings.init_std
        )

    def __call__(
        self, tokens: Int[Array, "batch length *part"], last: int | None = None
    ) -> Float[Array, "batch query output"]:
        settings = self.settings
        parts = tokens.reshape(*tokens.shape[:2], -1)
        hidden = current_pass().kernels.embed(self.tokens.embedding, parts)
        if settings.embedding_scale != 1:
            hidden = hidden * settings.embedding_scale
        hidden = site("embedding", hidden)
        if settings.convolution:
            hidden = hidden + _causal_convolution(hidden, self.convolution)
        hidden = add_positions(self, hidden, settings.position, self.geometry)
        if settings.embedding_dropout:
            hidden = dropout(self, hidden, settings.dropout)
        for layer in self.layer:
            hidden = layer(hidden, last if layer is self.layer[-1] else None)
        readout = self.tokens.attend if settings.tied_readout else self.readout
        return soft_cap(readout(site("final", self.final_norm(hidden))), settings.readout_cap)


class DecoderLayer(nn.Module):
    """Attention and an optional MLP: in turn, or in parallel as in GPT-J and GPT-NeoX."""

    settings: "Transformer"
    geometry: Geometry
    index: int

    def setup(self) -> None:
        settings = self.settings
        gain = 1.0 if settings.init_std else (2 * settings.layers) ** -0.5
        norm = partial(
            Norm, settings.norm if settings.input_norms else "none", settings.norm_epsilon
        )
        output_norm = partial(
            Norm, settings.norm if settings.output_norms else "none", settings.norm_epsilon
        )
        self.attention_norm = norm()
        self.attention_output_norm = output_norm()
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
            key_gain=settings.key_gain,
            output_gain=gain,
            dropout=settings.dropout,
            query_key_norm=settings.query_key_norm,
            norm_epsilon=settings.norm_epsilon,
            function=settings.attention,
            init_std=settings.init_std,
        )
        if settings.mlp_width:
            dense = partial(Dense, use_bias=settings.mlp_bias, init_std=settings.init_std)
            self.mlp_norm = norm()
            self.mlp_output_norm = output_norm()
            self.mlp_in = dense((settings.mlp_width,))
            self.mlp_gate = dense((settings.mlp_width,))
            self.mlp_out = dense((settings.width,), gain=gain)

    def __call__(
        self, inputs: Float[Array, "batch length width"], last: int | None
    ) -> Float[Array, "batch query width"]:
        settings = self.settings
        layer = f"layer_{self.index}"
        inputs = current_pass().kernels.materialise(site(f"{layer}.input", inputs))
        normed = self.attention_norm(inputs)
        attended = self.attention_output_norm(self.attention(normed, last=last))
        attended = dropout(self, site(f"{layer}.attention_output", attended), settings.dropout)
        inputs = inputs[:, -(last or 0) :]
        normed = normed[:, -(last or 0) :]
        hidden = inputs + attended if settings.residual else attended
        if settings.mlp_width:
            read = site(f"{layer}.mlp_input", hidden if settings.block == "sequential" else inputs)
            if settings.block != "parallel":
                normed = self.mlp_norm(read)
            elif read is not inputs:  # It was edited, so attention's norm of it is out of date.
                normed = self.attention_norm(read)
            hidden = hidden + dropout(self, self._mlp(normed, layer), settings.dropout)
        return site(f"{layer}.output", hidden)

    def _mlp(self, normed: Float[Array, "*axes width"], layer: str) -> Float[Array, "*axes width"]:
        activation = _ACTIVATIONS[self.settings.activation]
        inner = self.mlp_in(normed)
        if self.settings.mlp_gate:
            inner = activation(self.mlp_gate(normed)) * inner
        else:
            inner = activation(inner)
        outer = self.mlp_out(site(f"{layer}.mlp_hidden", inner))
        return site(f"{layer}.mlp_output", self.mlp_output_norm(outer))


def _causal_convolution(
    hidden: Float[Array, "batch length width"], weights: Float[Array, "back width"]
) -> Float[Array, "batch length width"]:
    """A depthwise convolution, in which row k of the weights is for the token k + 1 back."""
    reach = len(weights)
    length = hidden.shape[1]
    padded = jnp.pad(hidden, [(0, 0), (reach, 0), (0, 0)])
    shifted = [padded[:, start : start + length] for start in reversed(range(reach))]
    return reduce(jnp.add, map(jnp.multiply, weights[:, None, None], shifted))
