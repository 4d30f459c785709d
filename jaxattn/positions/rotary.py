"""Rotary position embeddings (Su et al., 2104.09864)."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int
from pydantic import PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.settings import Traced

Bit = Literal[0, 1]


class RoPE(Encoding):
    """Rotary position embeddings, which turn queries and keys by angles that grow with position.

    The features of each head are paired into two-dimensional planes. Each plane is rotated by the
    token's position times that plane's angle, so a logit depends on the two positions only through
    their distance (Su et al., arXiv 2104.09864). Set at most one of `base`, `base_angle` and
    `angles`.

    Attributes:
        base: Plane k of P turns by `base ** (-k / P)` radians per token, so plane 0 is the fastest.
            It is 10,000 unless it, `base_angle` or `angles` is set.
        base_angle: In place of `base`, turns every plane by `base_angle * pi / n` radians per
            token, where a training example has n tokens before its query. 0 is no position
            encoding.
        angles: In place of `base`, lists each plane's angle in radians per token.
        planes: The number of planes that turn; the features after them are left as they are. If it
            is not set, there is one for each of `angles`, or else all features turn.
        plane_mask: A 1 or 0 for each plane, or a row of them for each head. A plane with 0 adds
            nothing to the logit.
        pairing: Which features make up plane k of P: (k, k + P) with `half`, and (2k, 2k + 1) with
            `interleaved`.

    Example:
        >>> from jaxattn.positions import Geometry, RoPE
        >>> geometry = Geometry(width=16, heads=2, query_key_width=8, length=32)
        >>> [round(angle, 3) for angle in RoPE(base=16).plane_angles(geometry).tolist()]
        [1.0, 0.5, 0.25, 0.125]
        >>> RoPE().plane_features(geometry).tolist()
        [[0, 4], [1, 5], [2, 6], [3, 7]]
    """

    name = "rope"
    base: Traced[PositiveFloat | None] = None
    base_angle: Traced[float | None] = None
    angles: Traced[tuple[float, ...] | None] = pydantic.Field(default=None, min_length=1)
    planes: PositiveInt | None = None
    plane_mask: Traced[tuple[Bit, ...] | tuple[tuple[Bit, ...], ...] | None] = None
    pairing: Literal["half", "interleaved"] = "half"

    @pydantic.model_validator(mode="after")
    def _one_source_of_angles(self) -> "RoPE":
        keys = ("base", "base_angle", "angles")
        sources = [key for key in keys if getattr(self, key) is not None]
        if len(sources) > 1:
            raise ValueError(f"{sources[0]} and {sources[1]} both set the angles. Make one null.")
        if not sources:
            self.__dict__["base"] = 10_000.0  # The settings are frozen to setattr.
        if self.angles and self.planes not in (None, len(self.angles)):
            raise ValueError(f"planes is {self.planes} but there are {len(self.angles)} angles.")
        row_sizes = {np.size(row) for row in self.plane_mask or ()}
        if len(row_sizes) > 1:
            raise ValueError("every row of plane_mask needs one entry for each plane.")
        return self

    def plane_angles(self, geometry: Geometry) -> Float[Array, " plane"]:
        """Compute the angle by which each plane turns from one token to the next.

        Args:
            geometry: The sizes of the model and its task.

        Returns:
            Each plane's angle in radians.
        """
        planes = self._plane_count(geometry)
        if self.angles is not None:
            return jnp.asarray(self.angles, jnp.float32)
        if self.base_angle is not None:
            angle = self.base_angle * jnp.pi / (geometry.length - 1)
            return jnp.full(planes, angle, jnp.float32)
        return jnp.asarray(self.base, jnp.float32) ** -(jnp.arange(planes) / planes)

    def plane_features(self, geometry: Geometry) -> Int[np.ndarray, "plane 2"]:
        """Find the two features of a query or key that make up each plane.

        Args:
            geometry: The sizes of the model and its task.

        Returns:
            A row of two feature indices for each plane.
        """
        features = np.arange(2 * self._plane_count(geometry))
        if self.pairing == "half":
            return features.reshape(2, -1).T
        return features.reshape(-1, 2)

    def rotate(
        self,
        vectors: Float[Array, "batch length head feature"],
        positions: Int[Array, " length"],
        geometry: Geometry,
    ) -> Float[Array, "batch length head feature"]:
        radians = jnp.outer(positions, self.plane_angles(geometry))[None, :, None]
        plane_weights = self._mask_array(geometry)
        cos = jnp.cos(radians) * plane_weights
        sin = jnp.sin(radians) * plane_weights
        cos = self._per_feature(cos, cos)
        sin = self._per_feature(-sin, sin)
        # Without the barrier, XLA computes the sines again for every example and head.
        cos, sin = jax.lax.optimization_barrier((cos, sin))
        rotary, unrotated = jnp.split(vectors, [cos.shape[-1]], axis=-1)
        rotated = rotary * cos + self._swap_in_planes(rotary) * sin
        return jnp.concatenate([rotated, unrotated], axis=-1)

    def _per_feature(
        self, first: Float[Array, "*axes plane"], second: Float[Array, "*axes plane"]
    ) -> Float[Array, "*axes 2*plane"]:
        """Lay out values for each plane's first and second feature in the order of the features."""
        axis = -2 if self.pairing == "half" else -1
        pairs = jnp.stack([first, second], axis=axis)
        return pairs.reshape(*first.shape[:-1], -1)

    def _swap_in_planes(
        self, vectors: Float[Array, "*axes feature"]
    ) -> Float[Array, "*axes feature"]:
        """Exchange the two features of each plane."""
        leading = vectors.shape[:-1]
        if self.pairing == "half":
            swapped = jnp.flip(vectors.reshape(*leading, 2, -1), axis=-2)
        else:
            swapped = jnp.flip(vectors.reshape(*leading, -1, 2), axis=-1)
        return swapped.reshape(vectors.shape)

    def _mask_array(self, geometry: Geometry) -> Float[Array, "1 1 head plane"] | float:
        if self.plane_mask is None:
            return 1.0
        mask = jnp.asarray(self.plane_mask, jnp.float32)
        planes = self._plane_count(geometry)
        if mask.shape not in ((planes,), (geometry.heads, planes)):
            raise InputError(
                f"model.position.plane_mask needs {planes} entries, or {geometry.heads} rows of "
                f"them (one for each head), not the shape {mask.shape}."
            )
        return mask.reshape(1, 1, -1, planes)

    def _plane_count(self, geometry: Geometry) -> int:
        width = geometry.query_key_width
        planes = self.planes if self.angles is None else len(self.angles)
        if planes is None and width % 2:
            raise InputError(
                f"RoPE turns pairs of features, but queries and keys are {width} wide. "
                "Make model.query_key_width (by default width / heads) even."
            )
        if planes and 2 * planes > width:
            raise InputError(
                f"{planes} planes need model.query_key_width={2 * planes} or more, not {width}."
            )
        return planes or width // 2
