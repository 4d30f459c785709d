"""What penalties, steering and stages share: they act from a start step to a stop."""

from typing import Self

from jaxtyping import Array, Bool, Int
from pydantic import NonNegativeInt, model_validator

from jaxattn.settings import Settings, Traced


class Timed(Settings):
    """An intervention that takes part in some of a run's updates.

    Attributes:
        start: It acts on the updates after this step.
        stop: It acts up to the update that leads to this step. By default it never stops.
    """

    start: Traced[NonNegativeInt] = 0
    stop: Traced[NonNegativeInt | None] = None

    @model_validator(mode="after")
    def _stops_after_it_starts(self) -> Self:
        if self.stop is not None and self.start is not None and self.stop <= self.start:
            raise ValueError(f"stop ({self.stop}) must come after start ({self.start}).")
        return self

    def is_due(self, step: Int[Array, ""] | int) -> Bool[Array, ""] | bool:
        """Return whether the update that leads to `step` lies between the start and the stop."""
        return (step > self.start) & (self.stop is None or step <= self.stop)
