"""Projections, norms and dropout, with the parameters of their Flax namesakes."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from jaxattn.model.kernels import Kernels


class Dense(nn.Module):
    """Its weights start with standard deviation `gain / sqrt(fan in)`."""

    features: int
    use_bias: bool
    kernels: Kernels = Kernels()
    gain: float = 1.0

    @nn.compact
    def __call__(self, inputs: Float[Array, "batch length in"]) -> Float[Array, "batch length out"]:
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "normal")
        kernel = self.param("kernel", init, (inputs.shape[-1], self.features), "float32")
        outputs = self.kernels.product("bki,io->bko", inputs, kernel)
        return _biased(self, outputs) if self.use_bias else outputs


class Norm(nn.Module):
    """`rms`, `layer` or `none`."""

    kind: str
    epsilon: float
    kernels: Kernels = Kernels()

    @nn.compact
    def __call__(
        self, hidden: Float[Array, "batch length width"]
    ) -> Float[Array, "batch length width"]:
        if self.kind == "none":
            return hidden
        gain = self.param("scale", nn.initializers.ones, hidden.shape[-1:], "float32")
        if self.kind == "rms":
            return self.kernels.normalised(hidden, gain, self.epsilon)
        centred = hidden - hidden.mean(axis=-1, keepdims=True)
        return _biased(self, self.kernels.normalised(centred, gain, self.epsilon))


def _biased(
    module: nn.Module, array: Float[Array, "batch length width"]
) -> Float[Array, "batch length width"]:
    return (
        array + module.param("bias", nn.initializers.zeros, array.shape[-1:], "float32")[None, None]
    )


def dropped(module: nn.Module, array: Float[Array, "*axes"], rate: float) -> Float[Array, "*axes"]:
    """Dropout, in training only: that is, if the module has a `dropout` key."""
    if not rate or not module.has_rng("dropout"):
        return array
    kept = jax.random.bernoulli(module.make_rng("dropout"), 1 - rate, array.shape)
    return array * kept / (1 - rate)


def capped(logits: Float[Array, "*axes"], cap: float | None) -> Float[Array, "*axes"]:
    return logits if cap is None else cap * jax.numpy.tanh(logits / cap)
