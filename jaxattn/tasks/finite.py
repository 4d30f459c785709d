"""Tasks whose examples are a fixed set, split into a training and a held-out side."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task

_SAMPLE_EXAMPLES = 4096
_SAMPLE_TOKENS = 65_536


class FiniteTask(Task):
    """Training goes through its examples by epochs, and evaluation never draws one twice.

    A side's arrays are an argument of the compiled step, so their size does not slow compilation.
    """

    @abstractmethod
    def side(self, held_out: bool) -> Any:
        """Return a pytree of NumPy arrays that holds the training or the `held_out` examples."""

    @abstractmethod
    def count(self, held_out: bool) -> int:
        """Return the number of training or `held_out` examples."""

    @abstractmethod
    def take(self, side: Any, rows: Int[Array | np.ndarray, "*batch"]) -> Example:
        """Return these `rows` of a `side`. Both may be traced, or both be NumPy's."""

    @abstractmethod
    def are_trained_on(self, examples: Example) -> Bool[np.ndarray, " batch"]:
        """Return whether the tokens of each of these examples occur on the training side."""

    @abstractmethod
    def describe_data(self) -> str:
        """Return a sentence that says how many examples there are, and how they were read."""

    @abstractmethod
    def overlap(self) -> int:
        """Return the number of held-out examples that also occur in training."""

    @property
    def has_random_split(self) -> bool:
        """Whether the held-out examples are known to be like the training ones."""
        return True

    def held_out_parts(self, most: int, seed: int) -> dict[str, Example]:
        """Return up to `most` examples of each named part, in the order of a `seed`, if any."""
        return {}

    def like_training(self, most: int) -> Example | None:
        """Return up to `most` examples that were set aside from the training side, if any were."""
        return None

    @property
    def level_names(self) -> dict[str, list[str]]:
        """For each stratum that a file gave as text, the name of each of its numbers."""
        return {}

    def columns_of(self, places: Int[np.ndarray, " row"], held_out: bool) -> dict[str, list[str]]:
        """Return what a file says of the examples at these `places` of one side, by column."""
        return {}

    def places(
        self, most: int, *, held_out: bool, seed: int = 0, skip: int = 0
    ) -> Int[np.ndarray, " row"]:
        """Return where on their side the examples of `subset` are."""
        return shuffled(self.count(held_out), seed)[skip : skip + most]

    def subset(self, most: int, *, held_out: bool, seed: int = 0, skip: int = 0) -> Example:
        """Return up to `most` different examples of one side, after `skip` of a seeded order."""
        rows = self.places(most, held_out=held_out, seed=seed, skip=skip)
        return self.take(self.side(held_out), rows)

    def training_sample(self, most: int = _SAMPLE_EXAMPLES) -> Example:
        """Return the training examples that probes measure: all of them, unless they are many."""
        length = self.take(self.side(False), np.arange(1)).tokens.shape[1]
        sample = self.subset(max(1, min(most, _SAMPLE_TOKENS // length)), held_out=False)
        # Without the barrier, XLA would run the embedding as it compiles.
        return jax.lax.optimization_barrier(sample)

    def sample(self, key: PRNGKeyArray) -> Example:
        return self._draw(key, held_out=False)

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        return self._draw(key, held_out=True)

    def _draw(self, key: PRNGKeyArray, held_out: bool) -> Example:
        row = jax.random.randint(key, (), 0, self.count(held_out))
        return self.take(jax.tree.map(jnp.asarray, self.side(held_out)), row)


def example_batch(task: Task, key: Array, size: int, held_out: bool = False) -> Example:
    """Up to `size` examples. A finite task's are taken on the host, so its data stays there."""
    if isinstance(task, FiniteTask):
        return task.subset(size, held_out=held_out)
    return task.batch(key, size, held_out=held_out)


def shuffled(count: int, seed: int) -> Int[np.ndarray, " row"]:
    """NumPy promises never to change the stream of `RandomState`, unlike that of `Generator`."""
    return np.random.RandomState(seed).permutation(np.arange(count, dtype=np.int32))
