"""Terms added to the logit that depend on the distance alone."""

import math

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.positions.relations import Pairs


class ALiBi(Encoding):
    """Linear biases: each head subtracts a fixed slope times the distance from its logits.

    This is the encoding of Press et al. (arXiv 2108.12409). Of H heads, head h has the slope
    `2 ** (-8 (h + 1) / H)`. If H is not a power of two, the first heads take the slopes for the
    power of two below H, and the others take every second slope for the power above.
    """

    name = "alibi"

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "1 head query key"]:
        power = 2 ** int(math.log2(geometry.heads))
        whole_ranks = np.arange(power) + 1
        half_ranks = np.arange(geometry.heads - power) + 0.5
        slope_ranks = np.append(whole_ranks, half_ranks)
        slopes = jnp.asarray(2 ** (-8 * slope_ranks / power), jnp.float32)
        offsets = (pairs.key - pairs.query)[:, None]
        if not geometry.causal:
            offsets = -abs(offsets)
        return slopes[None, :, None, None] * offsets


class T5(Encoding):
    """A learned number for each layer, head and bucket of distances, added to the logits.

    This is the encoding of Raffel et al. (arXiv 1910.10683), except that each layer has a table of
    its own. The tables start at zero. In an encoder, later keys have as many buckets again.

    Attributes:
        buckets: The number of buckets. The first half hold one distance each, and the rest widen
            geometrically up to `max_distance`.
        max_distance: The distance up to which the buckets widen, which must be at least `buckets`.
            The last bucket also holds every greater distance.
    """

    name = "t5"
    buckets: int = pydantic.Field(default=32, ge=2, le=4096)
    max_distance: int = 128

    @pydantic.model_validator(mode="after")
    def _buckets_fit(self) -> "T5":
        if self.max_distance < self.buckets:
            raise ValueError(f"max_distance must be at least buckets ({self.buckets}).")
        return self

    def init_bias(self, key: PRNGKeyArray, geometry: Geometry) -> dict[str, Array]:
        rows = self.buckets if geometry.causal else 2 * self.buckets
        return {"table": jnp.zeros((rows, geometry.heads))}

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "1 head query key"]:
        distances = pairs.query - pairs.key
        buckets = self.bucket_of(np.arange(pairs.key.size + 1))
        if geometry.causal:
            distances = jnp.maximum(distances, 0)
        else:  # A negative distance counts from the end.
            buckets = np.append(buckets, self.buckets + buckets[:0:-1])
        by_distance = params["table"][buckets]
        return jnp.moveaxis(by_distance[distances], -1, 1)

    def bucket_of(self, distances: Int[np.ndarray, " distance"]) -> Int[np.ndarray, " distance"]:
        """Find the bucket into which each distance falls.

        Args:
            distances: Query positions minus key positions, none of them negative.

        Returns:
            Each one's row of the table, from 0 to `buckets - 1`.
        """
        exact = self.buckets // 2  # This many buckets hold one distance each.
        log_distances = np.log(np.maximum(distances, exact) / exact)
        log_fraction = log_distances / np.log(self.max_distance / exact)
        wide_bucket = exact + (log_fraction * (self.buckets - exact) + 1e-9).astype(int)
        return np.minimum(distances, np.minimum(wide_bucket, self.buckets - 1))
