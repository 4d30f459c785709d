"""In-context recall, which takes an induction head. After Singh et al. (2404.07129)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import permutation, uniform_index


class Recall(Task):
    """Given pairs of an item and a label, and then one of the items, answer with its label.

    For example, `x3 y1 x0 y7 x3` has the answer `y1`. No item or label occurs in two pairs. A model
    first guesses among the labels that it sees. Then a previous-token head and an induction head
    form together. After Olsson et al. (arXiv 2209.11895) and Singh et al. (arXiv 2404.07129).

    Attributes:
        pairs: The number of pairs before the query.
        items: The number of different items.
        labels: The number of different labels.
    """

    name = "recall"
    pairs: int = Field(default=4, ge=2)
    items: int = Field(default=32, ge=2, le=1024)
    labels: int = Field(default=16, ge=2, le=1024)

    @pydantic.model_validator(mode="after")
    def _pairs_can_differ(self) -> "Recall":
        if self.pairs > min(self.items, self.labels):
            raise ValueError(f"pairs ({self.pairs}) cannot exceed items or labels.")
        return self

    @property
    def outputs(self) -> Sequence[str]:
        """The labels `y0`, `y1`, ..."""
        return [f"y{label}" for label in range(self.labels)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The labels, and then the items `x0`, `x1`, ..."""
        items = [f"x{item}" for item in range(self.items)]
        return [*self.outputs, *items]

    @property
    def chance(self) -> float:
        """The accuracy of guessing among the labels in the context."""
        return 1 / self.pairs

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The one stratum, `answer_pair`: which pair holds the answer, from 0."""
        return {"answer_pair": range(self.pairs)}

    def sample(self, key: PRNGKeyArray) -> Example:
        noise = jax.random.uniform(key, (self.items + self.labels + 1,))
        items = self.labels + permutation(noise[: self.items])[: self.pairs]
        labels = permutation(noise[self.items : -1])[: self.pairs]
        pair = uniform_index(self.pairs, noise[-1])
        context = jnp.stack([items, labels], axis=1)
        tokens = jnp.append(context, items[pair])
        return Example(tokens=tokens, answer=labels[pair], strata={"answer_pair": pair})

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Make two copies of an example, in which another pair holds the answer.

        Args:
            example: One example, without a batch axis.
            key: A JAX random key with which to choose that pair.

        Returns:
            In `items`, the two pairs have exchanged their items. `query` asks for the other item.
        """
        tokens = jnp.asarray(example.tokens)
        match = self._match(example)
        shift = jax.random.randint(key, shape=(), minval=1, maxval=self.pairs)
        other = (match + 2 * shift) % (2 * self.pairs)
        other_item = tokens[other]
        other_label = tokens[other + 1]
        exchanged = tokens.at[match].set(other_item)
        exchanged = exchanged.at[other].set(tokens[match])
        return {
            "items": Example(tokens=exchanged, answer=other_label),
            "query": Example(tokens=tokens.at[-1].set(other_item), answer=other_label),
        }

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Name the positions of the `query`, the item that is its `match`, and the `target` label.

        Args:
            example: One example, without a batch axis.

        Returns:
            A mask over the positions for each role.
        """
        offsets = jnp.arange(len(example.tokens)) - self._match(example)
        return super().roles(example) | {"match": offsets == 0, "target": offsets == 1}

    def _match(self, example: Example) -> Int[Array, ""]:
        """Return the position of the item that the query repeats."""
        tokens = jnp.asarray(example.tokens)
        return jnp.argmax(tokens[:-1] == tokens[-1])
