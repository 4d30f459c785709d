"""Random keys that depend on their seed alone."""

import jax
from jax.typing import ArrayLike
from jaxtyping import PRNGKeyArray


def seeded_key(seed: ArrayLike) -> PRNGKeyArray:
    """Return `jax.random.key(seed)`, without the offset that JAX_RANDOM_SEED_OFFSET would add."""
    return jax.random.key(seed - jax.config.values["jax_random_seed_offset"])
