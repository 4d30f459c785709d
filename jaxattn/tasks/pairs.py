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
    """At each position, predict a number that depends on its category and on the one before it.

    An example is a sequence c of independent categories. The target at position i is
    `table[c[i - 1], c[i]]`, and the first position has none. A token has two parts, its category
    and its position. The loss is the squared error over the table's variance, so always answering
    with the mean costs 1.

    The task is after Shin and Matzinger (arXiv 2501.11765), who ask whether the table ends up in
    attention or in the MLP. It is meant for the model `PairBlock`.

    Attributes:
        categories: The number of categories, and so of the table's rows and columns.
        length: The number of positions in an example.
        table_seed: The seed from which the table is drawn. Its entries are standard normal.
        tolerance: An answer counts as right if it is within this many of the table's standard
            deviations.
    """

    name = "pairs"
    categories: int = Field(default=4, ge=2, le=256)
    length: int = Field(default=6, ge=2, le=1024)
    table_seed: NonNegativeInt = 0
    tolerance: PositiveFloat = 0.1

    @property
    def table(self) -> Float[np.ndarray, "previous current"]:
        """The target for each previous category (row) and current category (column)."""
        # NumPy never changes the stream of RandomState, as it may that of a Generator.
        generator = np.random.RandomState(self.table_seed)
        draws = generator.standard_normal((self.categories, self.categories))
        return draws.astype(np.float32)

    @property
    def vocabulary(self) -> Sequence[str]:
        """The categories `c0`, `c1`, ..., then the positions `@0`, `@1`, ..."""
        categories = [f"c{category}" for category in range(self.categories)]
        positions = [f"@{position}" for position in range(self.length)]
        return [*categories, *positions]

    @property
    def outputs(self) -> Sequence[str]:
        """The one output, `value`, which is a real number and not the logit of a class."""
        return ["value"]

    @property
    def chance(self) -> float:
        """The accuracy of guessing a real number, which is taken to be 0."""
        return 0.0

    def sample(self, key: PRNGKeyArray) -> Example:
        sequence = jax.random.randint(key, shape=(self.length,), minval=0, maxval=self.categories)
        position_tokens = self.categories + jnp.arange(self.length)
        tokens = jnp.stack([sequence, position_tokens], axis=1)
        table = jnp.asarray(self.table)
        return Example(tokens=tokens, answer=table[sequence[:-1], sequence[1:]])

    def loss(
        self, logits: Float[Array, "batch answer 1"], answer: Float[Array, "batch answer"]
    ) -> Float[Array, "batch answer"]:
        """Compute the squared error at each answer position, over the variance of the table.

        Args:
            logits: The model's one output at each answer position.
            answer: The targets.

        Returns:
            A loss for each position, shaped like `answer`.
        """
        return (logits[..., 0] - answer) ** 2 / self.table.var()

    def matches(
        self, logits: Float[Array, "batch answer 1"], answer: Float[Array, "batch answer"]
    ) -> Bool[Array, "batch answer"]:
        """Decide whether each output is within `tolerance` standard deviations of its target.

        Args:
            logits: The model's one output at each answer position.
            answer: The targets.

        Returns:
            A boolean for each position, shaped like `answer`.
        """
        return self.loss(logits, answer) <= self.tolerance**2
