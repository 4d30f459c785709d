"""Rotary position embeddings (Su et al., 2104.09864)."""

from typing import Literal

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
        cos, sin, planes = jnp.cos(turns), jnp.sin(turns), turns.shape[-1]
        turning, still = jnp.split(vectors, [2 * planes], axis=-1)
        axis, shape = (-2, (2, planes)) if self.pairing == "half" else (-1, (planes, 2))
        x, y = jnp.unstack(turning.reshape(*vectors.shape[:-1], *shape), axis=axis)
        turned = jnp.stack([x * cos - y * sin, x * sin + y * cos], axis=axis)
        return jnp.concatenate([turned.reshape(turning.shape), still], axis=-1)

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
