"""Projections, norms and dropout, with the parameters of their Flax namesakes."""

import math
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.model.forward import current_pass

QueryKeyNorm = Literal["none", "head", "layer"]


class Dense(nn.Module):
    """A projection onto axes of the sizes `features`, of every position or of the `last` few.

    Its weights start with the standard deviation `gain / sqrt(fan in)`, or `gain * init_std`.
    """

    features: tuple[int, ...]
    use_bias: bool
    gain: float = 1.0
    init_std: float | None = None

    @nn.compact
    def __call__(self, hidden: Float[Array, "batch length in"], last: int | None = None) -> Array:
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "normal")
        if self.init_std:
            init = nn.initializers.normal(self.gain * self.init_std)
        shape = (hidden.shape[-1], math.prod(self.features))
        kernel = self.param("kernel", init, shape, "float32")
        outputs = current_pass().kernels.project(hidden, kernel.reshape(-1, *self.features), last)
        if self.use_bias:
            return _add_bias(self, outputs)
        return outputs


class Norm(nn.Module):
    """A norm of the `kind` `rms`, `layer` or `none`."""

    kind: str
    epsilon: float

    @nn.compact
    def __call__(self, hidden: Float[Array, "*axes width"]) -> Float[Array, "*axes width"]:
        if self.kind == "none":
            return hidden
        gain = self.param("scale", nn.initializers.ones, hidden.shape[-1:], "float32")
        kernels = current_pass().kernels
        if self.kind == "rms":
            return kernels.rms_norm(hidden, gain, self.epsilon)
        centred = hidden - hidden.mean(axis=-1, keepdims=True)
        return _add_bias(self, kernels.rms_norm(centred, gain, self.epsilon))


class HeadNorm(nn.Module):
    """An RMS norm of queries or keys: of each head, or of the `layer`'s distinct `heads` as one."""

    kind: QueryKeyNorm
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, vectors: Float[Array, "batch length head feature"]) -> Array:
        *_, heads, features = vectors.shape
        rows = self.heads if self.kind == "layer" else 1
        axes = (2, 3) if self.kind == "layer" else (3,)
        gain = self.param("scale", nn.initializers.ones, (rows * features,), "float32")
        gain = jnp.repeat(gain.reshape(1, 1, rows, features), heads // rows, axis=2)
        mean_square = jnp.square(vectors).mean(axis=axes, keepdims=True)
        return vectors * jax.lax.rsqrt(mean_square + self.epsilon) * gain


def _add_bias(module: nn.Module, array: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    features = array.shape[2:]
    bias = module.param("bias", nn.initializers.zeros, (math.prod(features),), "float32")
    return array + bias.reshape(1, 1, *features)


def dropout(module: nn.Module, array: Float[Array, "*axes"], rate: float) -> Float[Array, "*axes"]:
    """Apply dropout in training, which is when the module has a `dropout` key."""
    if not rate or not module.has_rng("dropout"):
        return array
    is_kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, array.shape)
    return array * is_kept / (1 - rate)


def soft_cap(logits: Float[Array, "*axes"], cap: float | None) -> Float[Array, "*axes"]:
    """Squash logits to between `-cap` and `cap`, if there is a cap."""
    if cap is None:
        return logits
    return cap * jnp.tanh(logits / cap)
