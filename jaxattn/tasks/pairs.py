"""Category pairs: a regression on each position's category and the one before it.

After Shin and Matzinger (2501.11765).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from pydantic import Field, NonNegativeInt, PositiveFloat

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task


class CategoryPairs(Task):
    """The target at position i is `table[c[i - 1], c[i]]`. The first position has none.

    A token's two parts are its category and its position. The loss is the squared error over the
    table's variance, so answering with the mean costs 1.

    Attributes:
        table_seed: Draws the table, from a standard normal distribution.
        tolerance: An answer is right if it is within this many of the table's standard deviations.
    """

    name = "pairs"
    categories: int = Field(default=4, ge=2, le=256)
    length: int = Field(default=6, ge=2, le=1024)
    table_seed: NonNegativeInt = 0
    tolerance: PositiveFloat = 0.1

    @property
    def table(self) -> Float[np.ndarray, "previous current"]:
        # NumPy never changes the stream of RandomState, as it may that of a Generator.
        draws = np.random.RandomState(self.table_seed).standard_normal((self.categories,) * 2)
        return draws.astype(np.float32)

    @property
    def vocabulary(self) -> Sequence[str]:
        categories = [f"c{category}" for category in range(self.categories)]
        return [*categories, *(f"@{position}" for position in range(self.length))]

    @property
    def outputs(self) -> Sequence[str]:
        return ["value"]

    @property
    def chance(self) -> float:
        return 0.0

    def sample(self, key: PRNGKeyArray) -> Example:
        drawn = jax.random.randint(key, (self.length,), 0, self.categories)
        tokens = jnp.stack([drawn, self.categories + jnp.arange(self.length)], axis=1)
        return Example(tokens, answer=jnp.asarray(self.table)[drawn[:-1], drawn[1:]])

    def loss(
        self, logits: Float[Array, "batch answer 1"], answer: Float[Array, "batch answer"]
    ) -> Float[Array, "batch answer"]:
        return (logits[..., 0] - answer) ** 2 / self.table.var()

    def matches(
        self, logits: Float[Array, "batch answer 1"], answer: Float[Array, "batch answer"]
    ) -> Bool[Array, "batch answer"]:
        return self.loss(logits, answer) <= self.tolerance**2
