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
class Norm:
    """A norm is `fold(x) * scale(x) + bias`, in which only the scalar `scale` is not linear."""

    kind: str
    epsilon: float
    params: dict[str, Array]

    def centre(self, vectors: Vectors) -> Vectors:
        return vectors - vectors.mean(axis=-1, keepdims=True) if self.kind == "layer" else vectors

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

    def norm(self, name: str, layer: int | None = None) -> Norm:
        """A norm that the model lacks has no parameters, and is the identity."""
        params = (self.params if layer is None else self.params[f"layer_{layer}"]).get(name, {})
        return Norm(self.settings.norm if params else "none", self.settings.norm_epsilon, params)

    def projection(self, layer: int, part: str, name: str = "kernel") -> Float[Array, "..."]:
        """The `query`, `key` or `value` kernel or bias, whose last axes are head and feature."""
        own = self.params[f"layer_{layer}"]["attention"][part]
        heads = self.settings.heads
        array = own[name] if name in own else jnp.zeros_like(own["kernel"][0])
        shared = heads if part == "query" else self.settings.key_heads or heads
        return jnp.repeat(array.reshape(*array.shape[:-1], shared, -1), heads // shared, axis=-2)

    def folded(self, layer: int, part: str) -> Float[Array, "width head feature"]:
        """A projection's kernel, with the gain and the centring of the norm before it."""
        norm = self.norm("attention_norm", layer)
        kernel = self.projection(layer, part).T
        return norm.centre(kernel * norm.param("scale", 1.0, kernel)).T

    def head_gain(self, layer: int, part: str) -> Float[Array, "head feature"]:
        """The gain of the norm on each head's `query` or `key`, or 1 without one."""
        own = self.params[f"layer_{layer}"]["attention"]
        shape = self.projection(layer, part).shape
        gain = own.get(f"{part}_norm", {"scale": jnp.ones(shape[2])})["scale"].reshape(-1, shape[2])
        return jnp.repeat(gain, shape[1] // len(gain), axis=0)

    def output(self, layer: int) -> Float[Array, "head feature width"]:
        kernel = self.params[f"layer_{layer}"]["attention"]["output"]["kernel"]
        return kernel.reshape(self.settings.heads, -1, self.settings.width)

    def written_by_heads(
        self, layer: int, heads: Float[Array, "batch position head feature"]
    ) -> Float[Array, "head batch position width"]:
        """What each head adds to the residual stream. An output norm keeps its scale of all."""
        each = jnp.einsum("bphf,hfw->hbpw", heads, self.output(layer))
        norm = self.norm("attention_output_norm", layer)
        if norm.kind == "none":
            return each
        bias = self.params[f"layer_{layer}"]["attention"]["output"].get("bias", jnp.zeros(1))
        return norm.fold(each) * norm.scale(each.sum(axis=0) + bias[None, None])[None]

    @property
    def readout(self) -> Float[Array, "width output"]:
        is_tied = self.settings.tied_readout
        return self.params["tokens"]["embedding"].T if is_tied else self.params["readout"]["kernel"]
