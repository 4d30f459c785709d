"""Sums over a moving window. After Gopalani and Hu (arXiv 2506.13688)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task


class WindowSum(Task):
    """After some numbers and `=`, write the sum of each number and the one before it.

    Sums are taken modulo `modulus`, and the first number has none before it. So `3 5 6 =` is
    answered by `3 1 4`, modulo 7. Each answer needs the positions `length` and `length + 1` back.
    The loss stays on a plateau until attention finds them, and then drops. After Gopalani and Hu
    (arXiv 2506.13688).

    Attributes:
        length: How many numbers there are.
        modulus: The numbers run from 0 to one less than this.
    """

    name = "window_sum"

    length: int = Field(default=8, ge=2, le=4096)
    modulus: int = Field(default=7, ge=2, le=10_000)

    @property
    def vocabulary(self) -> Sequence[str]:
        """The numbers, and `=`."""
        return [*self.outputs, "="]

    @property
    def outputs(self) -> Sequence[str]:
        """The numbers."""
        return [str(number) for number in range(self.modulus)]

    def sample(self, key: PRNGKeyArray) -> Example:
        numbers = jax.random.randint(key, (self.length,), 0, self.modulus)
        sums = (numbers + jnp.append(0, numbers[:-1])) % self.modulus
        equals = jnp.array([self.modulus])
        return Example(tokens=jnp.concatenate([numbers, equals, sums[:-1]]), answer=sums)
