"""The one encoder layer of Shin and Matzinger (2501.11765), whose attention has no softmax."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.model.activations import Tap
from jaxattn.model.contract import Architecture, Signature
from jaxattn.model.kernels import Kernels
from jaxattn.model.layers import Dense
from jaxattn.settings import Traced


class PairBlock(Architecture):
    """`S = X^T W X`, `Z = X + v X S`, `Y = C relu(B norm(Z) + b) + c`, with no scale or mask.

    A column of X is a one-hot category above a one-hot position, and S is key by query. The
    parameters are `query_key` (W), `value` (v), `mlp_in` (B, b) and `readout` (C, c).

    Attributes:
        attends_to: Keeps all of W, or only the block that joins two positions or two categories.
        softmax: Over the keys.
        init_std: Of the entries of W and v.
    """

    name = "pair_block"
    mlp_width: PositiveInt = 32
    attends_to: Literal["anything", "positions", "categories"] = "anything"
    softmax: bool = False
    norm: Literal["layer", "none"] = "layer"
    init_std: Traced[NonNegativeFloat] = 0.1

    def module(self, signature: Signature, kernels: Kernels) -> nn.Module:
        length, *parts = signature.token_shape
        if parts != [2] or signature.vocabulary_size <= length:
            raise InputError(
                "model: pair_block reads tokens of a category and a position. Use the task "
                "`pairs`, or the model `transformer`."
            )
        if kernels.precision != "float32":
            raise InputError("model: pair_block computes in float32 only. Drop train.precision.")
        return _Layer(self, signature)

    def allowed(self, signature: Signature) -> Bool[np.ndarray, "feature feature"]:
        """The entries of W that attention may use."""
        size, length = signature.vocabulary_size, signature.token_shape[0]
        is_position = np.arange(size) >= size - length
        kept = {"positions": is_position, "categories": ~is_position}
        features = kept.get(self.attends_to, np.ones(size, bool))
        return np.outer(features, features)


class _Layer(nn.Module):
    settings: PairBlock
    signature: Signature

    def setup(self) -> None:
        shape = (self.signature.vocabulary_size,) * 2
        init = nn.initializers.normal(self.settings.init_std)
        self.query_key = self.param("query_key", init, shape)
        self.value = self.param("value", init, shape)
        self.norm = nn.LayerNorm(use_fast_variance=False)
        self.mlp_in = Dense(self.settings.mlp_width, use_bias=True)
        self.readout = Dense(self.signature.output_size, use_bias=True)

    def __call__(
        self,
        tokens: Int[Array, "batch length 2"],
        scale: Int[Array, " batch"] | None,
        tap: Tap,
        last: int | None,
    ) -> Float[Array, "batch query output"]:
        inputs = tap("embedding", jax.nn.one_hot(tokens, len(self.value)).sum(axis=2))
        queries, tap = inputs[:, -(last or 0) :], tap.within("layer_0")
        query_key = self.query_key * self.settings.allowed(self.signature)
        # On matrices this small, multiplying and summing is many times faster than a batched dot.
        logits = jnp.sum((queries @ query_key.T)[:, :, None] * inputs[:, None], axis=-1)
        logits = tap("logits", logits[:, None])
        pattern = tap("pattern", jax.nn.softmax(logits) if self.settings.softmax else logits)
        mixed = jnp.sum(pattern[:, 0, :, :, None] * inputs[:, None], axis=2)
        hidden = queries + tap("attention_output", mixed @ self.value.T)
        hidden = self.norm(hidden) if self.settings.norm == "layer" else hidden
        return self.readout(tap("mlp_hidden", jax.nn.relu(self.mlp_in(hidden))))
