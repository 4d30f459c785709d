"""Terms added to the logit that depend on the distance alone."""

import math

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxattn.positions.contract import Encoding, Geometry
from jaxattn.positions.relations import Pairs


class ALiBi(Encoding):
    """Each head subtracts a fixed slope times the distance (Press et al., 2108.12409).

    Of H heads, head h has the slope `2 ** (-8 (h + 1) / H)`. If H is no power of two, the power
    below it comes first, and the other heads take every second slope of the power above.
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
        places = np.append(np.arange(power) + 1, np.arange(geometry.heads - power) + 0.5)
        slopes = jnp.asarray(2 ** (-8 * places / power), jnp.float32)
        return slopes[None, :, None, None] * (pairs.key - pairs.query)[:, None]


class T5(Encoding):
    """A learned number for each head and bucket of distances (Raffel et al., 1910.10683).

    Half the buckets hold one distance each. The rest widen geometrically up to `max_distance`, and
    the last holds everything beyond. Each layer has a table of its own, which starts at zero.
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
        return {"table": jnp.zeros((self.buckets, geometry.heads))}

    def bias(
        self,
        params: dict[str, Array],
        queries: Float[Array, "batch query head feature"],
        pairs: Pairs,
        geometry: Geometry,
    ) -> Float[Array, "1 head query key"]:
        by_distance = params["table"][self.bucket_of(np.arange(pairs.key.size + 1))]
        return jnp.moveaxis(by_distance[jnp.maximum(pairs.query - pairs.key, 0)], -1, 1)

    def bucket_of(self, distances: Int[np.ndarray, " distance"]) -> Int[np.ndarray, " distance"]:
        exact = self.buckets // 2
        way = np.log(np.maximum(distances, exact) / exact) / np.log(self.max_distance / exact)
        wide = exact + (way * (self.buckets - exact) + 1e-9).astype(int)
        return np.minimum(distances, np.minimum(wide, self.buckets - 1))
