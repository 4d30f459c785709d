"""The thresholds that define phases. Training stores them and analysis applies them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from jaxattn.settings.base import Settings

AUTO = "auto"
# A head stands clear of its shuffled control from this many of that control's standard deviations.
CLEARANCE = 3.0


class PhaseRules(Settings):
    """The thresholds that divide a member's training into phases.

    Attributes:
        systematic: A member is `systematic` from this accuracy, on all examples and on those that
            no heuristic gets right.
        by: The stratum, such as `depth`, at whose worst level that accuracy is taken. `auto` is the
            task's own measure of difficulty, and `null` pools all levels.
        metric: The recorded result that decides, such as `token_accuracy` or `loss`. `auto` is the
            task's own, which is `accuracy` except for text.
        above: A member is `systematic` once that result is at least this. A result with axes,
            such as `induction`, needs one such entry. For an accuracy, the default is `systematic`.
        below: The same for a result that falls. For the loss, the default is the best baseline's.
        memorised: A member has `memorised` if its training accuracy reaches `systematic`, and its
            accuracy on fresh examples like those is at least this much lower.
        adopt_shortcuts: Whether the rules that `jaxattn shortcuts` finds count as heuristics.
            `auto` counts those that beat guessing, wherever a shallow model is fitted.
        residual: A mixture of strategies names a phase only while it misses the model's
            distribution by at most this many nats.
        heuristic: A member follows a heuristic if it gives this share of that heuristic's wrong
            answers.
        chance_margin: A member is at `chance` up to this much accuracy above the task's chance
            level.
        hold: A phase counts once it has held for this many evaluations in a row.
        purity: A pure head has one score within this of 1, the other within this of 0, and at
            least this share of its attention on the slots that the scores swap.
    """

    systematic: float = Field(default=0.9, gt=0, le=1)
    by: str | None = AUTO
    heuristic: float = Field(default=0.5, gt=0, le=1)
    chance_margin: float = Field(default=0.1, ge=0, le=1)
    hold: int = Field(default=3, ge=1)
    purity: float = Field(default=0.1, gt=0, lt=0.5)
    metric: str = AUTO
    above: float | None = None
    below: float | None = None
    memorised: float = Field(default=0.2, gt=0, le=1)
    adopt_shortcuts: bool | Literal["auto"] = "auto"
    residual: float = Field(default=0.1, gt=0)

    @model_validator(mode="after")
    def _one_threshold(self) -> Self:
        if self.above is not None and self.below is not None:
            raise ValueError("above and below are both set. Make one null.")
        return self
