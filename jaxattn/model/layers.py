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

    Its weights start with the standard deviation `gain / sqrt(fan in)`.
    """

    features: tuple[int, ...]
    use_bias: bool
    gain: float = 1.0

    @nn.compact
    def __call__(self, hidden: Float[Array, "batch length in"], last: int | None = None) -> Array:
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "normal")
        kernel = self.param("kernel", init, (hidden.shape[-1], math.prod(self.features)), "float32")
        outputs = current_pass().kernels.project(hidden, kernel.reshape(-1, *self.features), last)
        return _add_bias(self, outputs) if self.use_bias else outputs


class Norm(nn.Module):
    """A norm of the `kind` `rms`, `layer` or `none`."""

    kind: str
    epsilon: float

    @nn.compact
    def __call__(self, hidden: Float[Array, "*axes width"]) -> Float[Array, "*axes width"]:
        if self.kind == "none":
            return hidden
        gain = self.param("scale", nn.initializers.ones, hidden.shape[-1:], "float32")
        centred = hidden if self.kind == "rms" else hidden - hidden.mean(axis=-1, keepdims=True)
        normed = current_pass().kernels.rms_norm(centred, gain, self.epsilon)
        return normed if self.kind == "rms" else _add_bias(self, normed)


class HeadNorm(nn.Module):
    """An RMS norm of queries or keys: of each head, or of the `layer`'s distinct `heads` as one."""

    kind: QueryKeyNorm
    heads: int
    epsilon: float

    @nn.compact
    def __call__(self, vectors: Float[Array, "batch length head feature"]) -> Array:
        *_, heads, features = vectors.shape
        rows, axes = (self.heads, (2, 3)) if self.kind == "layer" else (1, (3,))
        gain = self.param("scale", nn.initializers.ones, (rows * features,), "float32")
        gain = jnp.repeat(gain.reshape(1, 1, rows, features), heads // rows, axis=2)
        mean_square = jnp.square(vectors).mean(axis=axes, keepdims=True)
        return vectors * jax.lax.rsqrt(mean_square + self.epsilon) * gain


def _add_bias(module: nn.Module, array: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    bias = module.param("bias", nn.initializers.zeros, (math.prod(array.shape[2:]),), "float32")
    return array + bias.reshape(1, 1, *array.shape[2:])


def dropout(module: nn.Module, array: Float[Array, "*axes"], rate: float) -> Float[Array, "*axes"]:
    """Apply dropout in training, which is when the module has a `dropout` key."""
    if not rate or not module.has_rng("dropout"):
        return array
    return (
        array * jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, array.shape) / (1 - rate)
    )


def soft_cap(logits: Float[Array, "*axes"], cap: float | None) -> Float[Array, "*axes"]:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
