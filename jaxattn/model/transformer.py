"""The one transformer, for trained, hand-built and pretrained weights alike."""

from typing import Literal

import flax.linen as nn
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.model.attention_functions import AttentionFunction, Softmax
from jaxattn.model.contract import Architecture, Signature
from jaxattn.model.decoder import Decoder
from jaxattn.model.heads import HeadList, require_heads
from jaxattn.model.layers import QueryKeyNorm
from jaxattn.positions import Encoding, Geometry, RoPE
from jaxattn.settings import Traced


class Transformer(Architecture):
    """A pre-norm transformer, for trained, hand-built and pretrained weights alike.

    By default, embeddings start at unit variance and projections at variance 1 / fan-in. The
    outputs of attention and of the MLP start divided by sqrt(2 * layers).

    Attributes:
        layers: The number of layers.
        width: The width of the residual stream.
        heads: The number of attention heads in each layer.
        key_heads: Fewer than `heads` shares each key and value among adjacent heads.
        query_key_width: The width of each head's queries and keys. By default `width / heads`.
        value_width: The width of each head's values. By default `width / heads`.
        mlp_width: The number of hidden units in each MLP. 0 gives attention only.
        mlp_gate: Whether to multiply the activation by a second projection, as Llama does.
        activation: The MLP's activation: `gelu` (the tanh form), `gelu_exact`, `relu` or `silu`.
        block: `sequential` runs attention and then the MLP. `parallel` runs both off one norm, as
            GPT-J does, and `parallel_two_norms` off two, as GPT-NeoX does.
        norm: The norm before attention, the MLP and the readout: `rms`, `layer` or `none`.
        norm_epsilon: What a norm adds to the mean square before it takes the root.
        input_norms: Whether to normalise the inputs of attention and the MLP. OLMo 2 does not.
        output_norms: Whether to normalise their outputs, as Gemma 2 and OLMo 2 do.
        query_key_norm: An RMS norm on queries and keys before they are rotated: over each `head`,
            as in Qwen 3, over the whole `layer`, as in OLMo 2, or `none`.
        attention_bias: Whether attention's projections have biases.
        mlp_bias: Whether the MLP's projections have biases.
        readout_bias: Whether the readout has a bias.
        tied_readout: Whether to read out through the token embeddings.
        embedding_scale: A factor on the token embeddings.
        residual: False drops the skip connection around attention.
        causal: False makes an encoder, in which a query sees later positions too, but no padding.
        attend_to_self: Whether a query sees its own position.
        windows: For each layer, how many positions a query sees, counting its own, or `null` for
            all. An encoder sees as far each way.
        length_scaling: Whether to multiply query i's logits by log(i + 1) / log(training length).
        logit_cap: Squashes each attention logit x to cap * tanh(x / cap).
        readout_cap: Squashes each output logit in the same way.
        init_std: One standard deviation for all initial token embeddings and projections, as in
            Hugging Face's models, which use 0.02.
        key_gain: A factor on the initial key weights. At 0, attention starts out uniform.
        dropout: The rate of dropout in training, on embeddings, patterns, and the outputs of
            attention and the MLP.
        embedding_dropout: False spares the embeddings from dropout.
        convolution: Adds to each embedding a learned depthwise mix of this many earlier tokens.
        ablated_heads: Heads whose output is zero, as in `[[layer, head], ...]`. It is short for the
            steering `ablate` over the whole run.
        frozen_heads: Heads whose weights do not train, in the same form. It is short for the
            steering `freeze` with `stop_gradient`.
        attention: What turns attention logits into weights: `softmax`, `linear` or `sigmoid`.
        position: The position encoding.
    """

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
    input_norms: bool = True
    output_norms: bool = False
    query_key_norm: QueryKeyNorm = "none"
    attention_bias: bool = False
    mlp_bias: bool = False
    readout_bias: bool = False
    tied_readout: bool = False
    embedding_scale: PositiveFloat = 1.0
    residual: bool = True
    causal: bool = True
    attend_to_self: bool = True
    windows: tuple[PositiveInt | None, ...] | None = None
    length_scaling: bool = False
    logit_cap: PositiveFloat | None = None
    readout_cap: PositiveFloat | None = None
    init_std: PositiveFloat | None = None
    key_gain: NonNegativeFloat = 1.0
    dropout: float = pydantic.Field(default=0.0, ge=0, lt=1)
    embedding_dropout: bool = True
    convolution: int = pydantic.Field(default=0, ge=0, le=64)
    ablated_heads: Traced[HeadList | None] = None
    frozen_heads: Traced[HeadList | None] = None
    attention: AttentionFunction = Softmax()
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
        named = *(self.ablated_heads or ()), *(self.frozen_heads or ())
        require_heads(named, [self.heads] * self.layers)
        if self.length_scaling and not self.causal:
            raise ValueError("length_scaling counts a causal query's keys. Turn it off.")
        if self.tied_readout and self.readout_bias:
            raise ValueError("a tied readout has no bias. Make one of the two false.")
        return self

    def unused(self) -> dict[str, str]:
        of_mlp = () if self.mlp_width else ("mlp_gate", "mlp_bias", "activation", "block")
        of_norm = []
        if self.norm == "none":
            of_norm = ["input_norms", "output_norms"]
            if self.query_key_norm == "none":
                of_norm.append("norm_epsilon")
        unused = dict.fromkeys(of_mlp, "mlp_width=0") | dict.fromkeys(of_norm, "norm=none")
        if not self.dropout:
            unused["embedding_dropout"] = "dropout=0"
        return unused

    def window(self, layer: int) -> int | None:
        """Return how many positions a query of layer `layer` sees, or None for all."""
        return self.windows[layer] if self.windows else None

    def geometry(self, signature: Signature) -> Geometry:
        """Return the sizes of each layer's attention, for a task with this `signature`."""
        return signature.geometry(self.width, self.heads, self.query_key_width, self.causal)

    def keeps_positions(self, layer: int) -> bool:
        return self.residual or layer == 0

    def module(self, signature: Signature) -> nn.Module:
        """Return the decoder as a Linen module, for a task with this `signature`."""
        if self.tied_readout and signature.output_size != signature.vocabulary_size:
            raise InputError("model.tied_readout needs a task whose outputs are its vocabulary.")
        if self.ablated_heads:
            raise InputError(
                "model.ablated_heads is a setting of a run. Outside one, silence a head with an "
                "edit of its head_output, as in model.with_edits(jaxattn.Edit(...))."
            )
        return Decoder(self, signature)
