"""The thresholds that define phases. Training stores them and analysis applies them."""

from pydantic import Field

from jaxattn.settings.base import Settings

AUTO = "auto"
# A head stands clear of its shuffled control from this many of that control's standard deviations.
CLEARANCE = 3.0


class PhaseRules(Settings):
    """The thresholds that divide a member's training into phases.

    Attributes:
        systematic: A member is `systematic` from this accuracy on the examples that no heuristic
            gets right.
        by: The stratum, such as `depth`, at whose worst level that accuracy is taken. `auto` is the
            task's own measure of difficulty, and `null` pools all levels.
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
