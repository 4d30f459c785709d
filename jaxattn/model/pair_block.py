"""The one encoder layer of Shin and Matzinger (2501.11765), whose attention has no softmax."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.model.contract import Architecture, Signature
from jaxattn.model.forward import site
from jaxattn.settings import Traced


class PairBlock(Architecture):
    """One encoder layer for the task `pairs`, whose attention has no softmax, scale or mask.

        S = X^T W X,   Z = X + v X S,   Y = C relu(B norm(Z) + b) + c

    A column of X is a one-hot category above a one-hot position, and S is key by query. The
    parameters are `query_key` (W), `value` (v), `mlp_in` (B, b) and `readout` (C, c).

    Attributes:
        mlp_width: The number of hidden units in the MLP.
        attends_to: `anything` keeps all of W. `positions` and `categories` keep only the part that
            joins two positions, or two categories.
        softmax: Whether to apply a softmax over the keys.
        norm: The norm before the MLP: `layer` or `none`.
        init_std: The standard deviation of the initial entries of W and v.
    """

    name = "pair_block"
    mlp_width: PositiveInt = 32
    attends_to: Literal["anything", "positions", "categories"] = "anything"
    softmax: bool = False
    norm: Literal["layer", "none"] = "layer"
    init_std: Traced[NonNegativeFloat] = 0.1

    def module(self, signature: Signature) -> nn.Module:
        """Return the layer as a Linen module, for a task with this `signature`."""
        length, *parts = signature.token_shape
        if parts != [2] or signature.vocabulary_size <= length:
            raise InputError(
                "model: pair_block reads tokens of a category and a position. Use the task "
                "`pairs`, or the model `transformer`."
            )
        return _Layer(self, signature)

    def allowed(self, signature: Signature) -> Bool[np.ndarray, "feature feature"]:
        """Return the entries of W that attention may use, for a task with this `signature`."""
        size = signature.vocabulary_size
        length = signature.token_shape[0]
        is_position = np.arange(size) >= size - length
        if self.attends_to == "positions":
            features = is_position
        elif self.attends_to == "categories":
            features = ~is_position
        else:
            features = np.ones(size, bool)
        return np.outer(features, features)


class _Layer(nn.Module):
    settings: PairBlock
    signature: Signature

    def setup(self) -> None:
        size = self.signature.vocabulary_size
        attention_init = nn.initializers.normal(self.settings.init_std)
        self.query_key = self.param("query_key", attention_init, (size, size))
        self.value = self.param("value", attention_init, (size, size))
        self.norm = nn.LayerNorm(use_fast_variance=False)
        mlp_init = nn.initializers.variance_scaling(1.0, "fan_in", "normal")
        self.mlp_in = nn.Dense(self.settings.mlp_width, kernel_init=mlp_init)
        self.readout = nn.Dense(self.signature.output_size, kernel_init=mlp_init)

    def __call__(
        self, tokens: Int[Array, "batch length 2"], last: int | None = None
    ) -> Float[Array, "batch query output"]:
        inputs = site("embedding", jax.nn.one_hot(tokens, len(self.value)).sum(axis=2))
        queries = inputs[:, -(last or 0) :]
        query_key = self.query_key * self.settings.allowed(self.signature)
        # On matrices this small, multiplying and summing is many times faster than a batched dot.
        logits = jnp.sum((queries @ query_key.T)[:, :, None] * inputs[:, None], axis=-1)
        logits = site("layer_0.logits", logits[:, None])
        pattern = jax.nn.softmax(logits) if self.settings.softmax else logits
        pattern = site("layer_0.pattern", pattern)
        mixed = jnp.sum(pattern[:, 0, :, :, None] * inputs[:, None], axis=2)
        hidden = queries + site("layer_0.attention_output", mixed @ self.value.T)
        if self.settings.norm == "layer":
            hidden = self.norm(hidden)
        hidden = site("layer_0.mlp_hidden", jax.nn.relu(self.mlp_in(hidden)))
        return self.readout(hidden)
