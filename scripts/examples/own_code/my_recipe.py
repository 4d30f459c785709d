"""An architecture, an optimiser, a schedule and a penalty of one's own.

Train with them: jaxattn run scripts/examples/own_code/my_recipe.yaml
"""

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

import jaxattn


class PostNorm(jaxattn.Architecture):
    """Attention layers with the norm after each residual sum, as in the first transformers."""

    layers: int = 2
    width: int = 16
    position: jaxattn.Encoding = jaxattn.positions.RoPE()

    def module(self, signature: jaxattn.Signature) -> nn.Module:
        return PostNormModule(self, signature)


class PostNormModule(nn.Module):
    settings: PostNorm
    signature: jaxattn.Signature

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        width, encoding = self.settings.width, self.settings.position
        geometry = self.signature.geometry(width, heads=2)
        hidden = nn.Embed(self.signature.vocabulary_size, width)(tokens)
        hidden = jaxattn.add_positions(self, hidden, encoding, geometry)
        for layer in range(self.settings.layers):
            hidden = jaxattn.site(f"layer_{layer}.input", hidden)
            hidden = nn.LayerNorm()(hidden + jaxattn.Attention(encoding, geometry)(hidden))
        return nn.Dense(self.signature.output_size, name="readout")(hidden)


class GuardedLion(jaxattn.Optimizer):
    """Lion, which skips up to three updates in a row whose gradient is not finite."""

    beta1: jaxattn.Traced[float] = 0.9

    def build(self, learning_rate: Array, weight_decay: Array) -> optax.GradientTransformation:
        lion = optax.lion(learning_rate, self.beta1, weight_decay=weight_decay)
        return optax.apply_if_finite(lion, max_consecutive_errors=3)


class Halving(jaxattn.Schedule):
    """Halve the learning rate every so many steps."""

    every: int = 100

    def build(self) -> optax.Schedule:
        return optax.exponential_decay(1.0, self.every, decay_rate=0.5, staircase=True)


class AttentionEntropy(jaxattn.Penalty):
    """The mean entropy of the first layer's attention. A positive weight sharpens its heads."""

    def value(
        self, model: jaxattn.Model, activations: dict, batch: jaxattn.Example, step: Array
    ) -> Array:
        pattern = activations["layer_0.pattern"]
        return -jnp.sum(pattern * jnp.log(pattern + 1e-9), axis=-1).mean()
