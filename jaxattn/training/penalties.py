"""The contract of a term that is added to the task's loss."""

from abc import abstractmethod
from typing import Self

from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, NonNegativeInt, model_validator
from pydantic.alias_generators import to_snake

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.settings import Component, Traced


class Penalty(Component):
    """A term of the training objective: the task's loss plus `weight * value` for each penalty.

    List penalties under `train.penalties`. `run.training_log` holds each one's unweighted value at
    every step, as `penalty_<label>`, also where it does not act. `check_penalty` tests one.

    Attributes:
        weight: The factor on the penalty's value. At 0 it is only logged, as for a control.
        start: It acts on the updates after this step.
        stop: It acts up to the update that leads to this step. By default it never stops.
        label: Its name in the log. By default that of its class, in snake case.

    Example:
        >>> import jaxattn, jax.numpy as jnp
        >>> class SmallOutputs(jaxattn.Penalty):
        ...     def value(self, model, activations, batch, step):
        ...         return jnp.mean(activations["layer_0.head_output"] ** 2)
        >>> SmallOutputs(weight=0.1).log_name
        'penalty_small_outputs'
    """

    weight: Traced[float] = 1.0
    start: Traced[NonNegativeInt] = 0
    stop: Traced[NonNegativeInt | None] = None
    label: str | None = Field(default=None, pattern=r"^\w+$")

    @model_validator(mode="after")
    def _stops_after_it_starts(self) -> Self:
        if self.stop is not None and self.stop <= self.start:
            raise ValueError(f"stop ({self.stop}) must come after start ({self.start}).")
        return self

    @abstractmethod
    def value(
        self, model: Model, activations: dict[str, Array], batch: Example, step: Int[Array, ""]
    ) -> Float[Array, ""]:
        """Compute the penalty. This runs under `jit`, `vmap` and `grad`.

        Args:
            model: The network with its present weights. It can be run again, under edits too.
            activations: Every site, at every position, of the pass that gives the task's loss.
            batch: The training examples of that pass.
            step: The step that this update leads to, counting from 1.

        Returns:
            One number. Make it a mean over the batch, so that it does not grow with the batch.
        """

    @property
    def log_name(self) -> str:
        """The name of this penalty's value in `run.training_log`."""
        return f"penalty_{self.label or to_snake(type(self).__name__.partition('#')[0])}"

    def acts_at(self, step: Int[Array, ""]) -> Bool[Array, ""]:
        """Return whether the penalty takes part in the update that leads to `step`."""
        return (step > self.start) & (self.stop is None or step <= self.stop) & (self.weight != 0)
