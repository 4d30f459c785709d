"""Learning-rate schedules, as settings that build an optax schedule."""

from abc import abstractmethod
from typing import Any

import jax.numpy as jnp
import optax

from jaxattn.settings import Component


class Schedule(Component):
    """How the learning rate changes, as a factor on `train.learning_rate`.

    Give one as `train.schedule`. It is the whole schedule, so no warm-up is added to it.
    `check_schedule` tests it.

    Example:
        >>> import jaxattn, optax
        >>> class Halving(jaxattn.Schedule):
        ...     every: int = 100
        ...     def build(self):
        ...         return optax.exponential_decay(1.0, self.every, 0.5, staircase=True)
        >>> float(Halving().build()(250))
        0.25
    """

    @abstractmethod
    def build(self) -> optax.Schedule:
        """Return an optax schedule: a function from the number of updates so far to the factor."""


def warmup_then_decay(
    shape: str, warmup_steps: Any, decay_steps: Any, final_ratio: Any
) -> optax.Schedule:
    """The built-in schedules. Their numbers may be traced."""

    def factor(count: Any) -> Any:
        warm = jnp.minimum((count + 1) / jnp.maximum(warmup_steps, 1), 1)
        if shape == "constant":
            return warm
        length = jnp.maximum(decay_steps - warmup_steps, 1)
        done = jnp.clip((count - warmup_steps) / length, 0, 1)
        left = 1 - done if shape == "linear" else (1 + jnp.cos(jnp.pi * done)) / 2
        return warm * (left + final_ratio * (1 - left))

    return factor
