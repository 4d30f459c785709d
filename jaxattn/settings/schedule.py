"""The steps at which a run is evaluated."""

from pydantic import Field, PositiveInt

from jaxattn.settings.base import Settings
from jaxattn.settings.tracing import HostOnly


class EvaluationSchedule(Settings):
    """Dense early and sparse late. It does not depend on the run's length, so a run can grow.

    Attributes:
        every: The first gap between evaluations, in steps. Later gaps are multiples of it.
        growth: The gap grows to this share of the step number. 0 keeps it fixed.
    """

    every: HostOnly[PositiveInt] = 10
    growth: HostOnly[float] = Field(default=0.05, ge=0, le=1)

    def steps(self, first: int, last: int) -> list[int]:
        """The scheduled steps from `first` to `last`, and both ends."""
        steps = {first, last}
        step = 0
        while step < last:
            steps.add(max(step, first))
            step += self.every * max(1, int(step * self.growth / self.every))
        return sorted(steps)
