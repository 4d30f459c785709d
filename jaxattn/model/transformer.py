"""The one transformer, for trained, hand-built and pretrained weights alike."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.model.contract import Architecture, Params, Signature
from jaxattn.model.decoder import Decoder
from jaxattn.model.kernels import Kernels
from jaxattn.positions import Encoding, Geometry, RoPE
from jaxattn.settings import Traced

HeadList = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]  # As (layer, head).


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
    mlp_gate: bool = False
    activation: Literal["gelu", "gelu_exact", "relu", "silu"] = "gelu"
    block: Literal["sequential", "parallel", "parallel_two_norms"] = "sequential"
    norm: Literal["rms", "layer", "none"] = "rms"
    norm_epsilon: PositiveFloat = 1e-6
    output_norms: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    readout_bias: bool = False
    tied_readout: bool = False
    embedding_scale: PositiveFloat = 1.0
    residual: bool = True
    attend_to_self: bool = True
    windows: tuple[PositiveInt | None, ...] | None = None
    length_scaling: bool = False
    logit_cap: PositiveFloat | None = None
    readout_cap: PositiveFloat | None = None
    key_gain: NonNegativeFloat = 1.0
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    convolution: int = pydantic.Field(default=0, ge=0, le=64)
    ablated_heads: Traced[HeadList | None] = None
    frozen_heads: Traced[HeadList | None] = None
    position: Encoding = RoPE()

    @pydantic.model_validator(mode="after")
    def _heads_divide(self) -> "Transformer":
        if self.width % self.heads and not (self.query_key_width and self.value_width):
            raise ValueError(
                f"heads ({self.heads}) must divide width ({self.width}), unless query_key_width "
                "and value_width are both set."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _settings_agree(self) -> "Transformer":
        if self.windows is not None and len(self.windows) != self.layers:
            raise ValueError(f"windows needs a size, or null, for each of {self.layers} layers.")
        for layer, head in (*(self.ablated_heads or ()), *(self.frozen_heads or ())):
            if layer >= self.layers or head >= self.heads:
                raise ValueError(
                    f"there is no head [{layer}, {head}]. Layers run from 0 to {self.layers - 1} "
                    f"and heads from 0 to {self.heads - 1}."
                )
        if self.tied_readout and self.readout_bias:
            raise ValueError("a tied readout has no bias. Make one of the two false.")
        return self

    def idle(self) -> dict[str, str]:
        of_mlp = () if self.mlp_width else ("mlp_gate", "mlp_bias", "activation", "block")
        of_norm = ("norm_epsilon", "output_norms") if self.norm == "none" else ()
        return dict.fromkeys(of_mlp, "mlp_width=0") | dict.fromkeys(of_norm, "norm=none")

    def window(self, layer: int) -> int | None:
        return self.windows[layer] if self.windows else None

    def listed(self, heads: Any, layer: int) -> Bool[Array, " head"]:
        """Which of a layer's heads are among `heads`, which may be traced."""
        layers, numbers = jnp.asarray(heads, int).reshape(-1, 2).T[..., None]
        return jnp.any((layers == layer) & (numbers == jnp.arange(self.heads)[None]), axis=0)

    def without_frozen(self, changes: Params) -> Params:
        """A frozen head keeps its projections, with any keys and values that it shares."""
        if self.frozen_heads is None:
            return changes

        def kept(path: tuple, change: Array) -> Array:
            layer, *inner = (entry.key for entry in path)
            if inner[:1] != ["attention"]:
                return change
            frozen = self.listed(self.frozen_heads, int(layer.removeprefix("layer_")))
            if inner[1] in ("key", "value"):
                frozen = frozen.reshape(self.key_heads or self.heads, -1).any(axis=1)
            axis = {("output", "kernel"): 0, ("position", "table"): 1}.get(tuple(inner[1:]), -1)
            if axis == -1 and inner[1] in ("output", "position"):
                return change  # It belongs to no one head.
            frozen = jnp.repeat(frozen, change.shape[axis] // len(frozen))
            return jnp.where(
                jax.lax.broadcast_in_dim(frozen, change.shape, [axis % change.ndim]), 0, change
            )

        return jax.tree.map_with_path(kept, changes)

    def geometry(self, signature: Signature) -> Geometry:
        query_key_width = self.query_key_width or self.width // self.heads
        sizes = self.width, self.heads, query_key_width, signature.token_shape[0]
        return Geometry(*sizes, signature.relation, signature.held_out_length)

    def module(self, signature: Signature, kernels: Kernels) -> nn.Module:
        if self.tied_readout and signature.output_size != signature.vocabulary_size:
            raise InputError("model.tied_readout needs a task whose outputs are its vocabulary.")
        return Decoder(self, signature, kernels)
