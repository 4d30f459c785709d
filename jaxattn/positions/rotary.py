"""Rotary position embeddings (Su et al., 2104.09864)."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.settings import Traced


class RoPE(Encoding):
    """Turns each two-dimensional plane of a query or key by its position times the plane's angle.

    Attributes:
        base: Plane k of P turns by `base ** (-k / P)` per token, so plane 0 is the fastest.
        planes: How many planes turn. Features past them are left as they are. By default, all.
        pairing: Plane k is features (k, k + P) if `half`, or (2k, 2k + 1) if `interleaved`.
    """

    name = "rope"
    base: Traced[PositiveFloat] = 10_000.0
    planes: PositiveInt | None = None
    pairing: Literal["half", "interleaved"] = "half"

    def plane_angles(self, geometry: Geometry) -> Float[Array, " plane"]:
        """Radians per token. Computed on every call: a cached table would outlive its base."""
        planes = self._plane_count(geometry)
        return jnp.asarray(self.base, jnp.float32) ** -(jnp.arange(planes) / planes)

    def rotate(
        self,
        vectors: Float[Array, "batch length head feature"],
        positions: Int[Array, " length"],
        geometry: Geometry,
    ) -> Float[Array, "batch length head feature"]:
        turns = jnp.outer(positions, self.plane_angles(geometry))[None, :, None]
        cos, sin = jnp.cos(turns), jnp.sin(turns)
        # Without the barrier, XLA computes the sines again for every example and head.
        cos, sin = jax.lax.optimization_barrier((self._paired(cos, cos), self._paired(-sin, sin)))
        turning, still = jnp.split(vectors, [cos.shape[-1]], axis=-1)
        return jnp.concatenate([turning * cos + self._partners(turning) * sin, still], axis=-1)

    def _paired(
        self, first: Float[Array, "*axes plane"], second: Float[Array, "*axes plane"]
    ) -> Float[Array, "*axes 2*plane"]:
        """A value for each plane's first and second feature, in the order of the features."""
        pairs = jnp.stack([first, second], axis=-2 if self.pairing == "half" else -1)
        return pairs.reshape(*first.shape[:-1], -1)

    def _partners(self, vectors: Float[Array, "*axes feature"]) -> Float[Array, "*axes feature"]:
        """In each feature's place, the other feature of its plane."""
        if self.pairing == "half":
            return jnp.roll(vectors, vectors.shape[-1] // 2, axis=-1)
        return jnp.flip(vectors.reshape(*vectors.shape[:-1], -1, 2), -1).reshape(vectors.shape)

    def _plane_count(self, geometry: Geometry) -> int:
        width = geometry.query_key_width
        if self.planes is None and width % 2:
            raise InputError(
                f"RoPE turns pairs of features, but queries and keys are {width} wide. "
                "Make model.query_key_width (by default width / heads) even."
            )
        if self.planes and 2 * self.planes > width:
            raise InputError(
                f"{self.planes} RoPE planes need model.query_key_width={2 * self.planes} or more, "
                f"not {width}."
            )
        return self.planes or width // 2
