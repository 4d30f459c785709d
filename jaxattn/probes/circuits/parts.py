"""The transformer's weights head by head, and its norms as linear maps, for probes of circuits."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.model import Model, Transformer

Vectors = Float[Array, "*axes width"]


@dataclass(frozen=True)
class FactoredNorm:
    """A norm is `fold(x) * scale(x) + bias`, in which only the scalar `scale` is not linear."""

    kind: str
    epsilon: float
    params: dict[str, Array]

    def centre(self, vectors: Vectors) -> Vectors:
        if self.kind == "layer":
            return vectors - vectors.mean(axis=-1, keepdims=True)
        return vectors

    def fold(self, vectors: Vectors) -> Vectors:
        return self.centre(vectors) * self.param("scale", 1.0, vectors)

    def scale(self, vectors: Vectors) -> Float[Array, "*axes 1"]:
        if self.kind == "none":
            return jnp.ones_like(vectors[..., :1])
        mean_square = jnp.square(self.centre(vectors)).mean(axis=-1, keepdims=True)
        return jax.lax.rsqrt(mean_square + self.epsilon)

    def __call__(self, vectors: Vectors) -> Vectors:
        return self.fold(vectors) * self.scale(vectors) + self.param("bias", 0.0, vectors)

    def param(self, name: str, default: float, like: Vectors) -> Array:
        return jnp.broadcast_to(self.params.get(name, default), like.shape)


@dataclass(frozen=True)
class Parts:
    """The weights of a model that is known to be the built-in transformer."""

    settings: Transformer
    params: dict[str, Any]

    @classmethod
    def of(cls, model: Model, probe: str) -> "Parts":
        if not isinstance(model.architecture, Transformer):
            raise InputError(
                f"The probe {probe} needs to know how the layers are wired, so it takes only the "
                f"built-in transformer, and not {model.architecture.name}. Use patch or ablate."
            )
        return cls(model.architecture, jax.tree.map(jnp.asarray, model.params))

    def norm(self, name: str, layer: int | None = None) -> FactoredNorm:
        """Return a norm by its name. One that the model lacks is the identity."""
        owner = self.params if layer is None else self.params[f"layer_{layer}"]
        params = owner.get(name, {})
        kind = self.settings.norm if params else "none"
        return FactoredNorm(kind=kind, epsilon=self.settings.norm_epsilon, params=params)

    def projection(self, layer: int, part: str, name: str = "kernel") -> Float[Array, "..."]:
        """Return the `query`, `key` or `value` kernel or bias, with last axes head and feature."""
        dense = self._attention(layer)[part]
        array = dense[name] if name in dense else jnp.zeros_like(dense["kernel"][0])
        heads = self.settings.heads
        distinct_heads = heads if part == "query" else self.settings.key_heads or heads
        by_head = array.reshape(*array.shape[:-1], distinct_heads, -1)
        return jnp.repeat(by_head, heads // distinct_heads, axis=-2)

    def folded(self, layer: int, part: str) -> Float[Array, "width head feature"]:
        """Return a projection's kernel, with the gain and the centring of the norm before it."""
        norm = self.norm("attention_norm", layer)
        kernel = self.projection(layer, part).T
        return norm.centre(kernel * norm.param("scale", 1.0, kernel)).T

    def head_gain(self, layer: int, part: str) -> Float[Array, "head feature"]:
        """Return the gain of the norm on each head's `query` or `key`, or 1 without one."""
        _, heads, features = self.projection(layer, part).shape
        norm = self._attention(layer).get(f"{part}_norm")
        gain = jnp.ones(features) if norm is None else norm["scale"]
        gain = gain.reshape(-1, features)
        return jnp.repeat(gain, heads // len(gain), axis=0)

    def output(self, layer: int) -> Float[Array, "head feature width"]:
        """Return the kernel of attention's output projection, by head."""
        kernel = self._attention(layer)["output"]["kernel"]
        return kernel.reshape(self.settings.heads, -1, self.settings.width)

    def written_by_heads(
        self, layer: int, heads: Float[Array, "batch position head feature"]
    ) -> Float[Array, "head batch position width"]:
        """Return what each head adds to the stream. An output norm takes its scale from all."""
        by_head = jnp.einsum("bphf,hfw->hbpw", heads, self.output(layer))
        norm = self.norm("attention_output_norm", layer)
        if norm.kind == "none":
            return by_head
        bias = self._attention(layer)["output"].get("bias", jnp.zeros(1))
        total = by_head.sum(axis=0) + bias[None, None]
        return norm.fold(by_head) * norm.scale(total)[None]

    @property
    def readout(self) -> Float[Array, "width output"]:
        """The matrix from the final norm's output to the logits."""
        if self.settings.tied_readout:
            return self.params["tokens"]["embedding"].T
        return self.params["readout"]["kernel"]

    def _attention(self, layer: int) -> dict[str, Any]:
        return self.params[f"layer_{layer}"]["attention"]
