"""The facts of one member's account, each beside its baseline."""

from typing import Any, Literal

import pydantic

from jaxattn.analysis.timeline import HeadScores, Timeline

Part = Literal["shortcuts", "transition", "heads", "causes", "data"]
When = Literal["before", "after"]


class TakenShortcut(pydantic.BaseModel, frozen=True):
    """A shortcut that a member followed, from step `start` up to `end`.

    Attributes:
        words: What it is, as in `answering with the constant on line 1`.
        measure: What `strength` measures: its `agreement` with the shortcut's wrong answers, or the
            `weight` of a strategy.
        baseline: The same figure for what `baseline_name` says, such as `before training`.
    """

    name: str
    words: str
    start: int
    end: int
    measure: Literal["agreement", "weight"] = "agreement"
    strength: float
    baseline: float
    baseline_name: str


class Transition(pydantic.BaseModel, frozen=True):
    """The `step` from which a member did what `goal` says, and its interval from `low` to `high`.

    Attributes:
        basis: What the interval covers.
        accuracy: At the end, on what `examples` names.
        baseline: The same for what `baseline_name` says.
        sets: The evaluation sets on all of which it passes.
        harder: Its worst level's accuracy under each of the task's harder settings, where
            no shortcut works. `chance` is that of guessing.
    """

    step: int
    low: int | None
    high: int | None
    basis: str
    goal: str
    examples: str
    accuracy: float
    baseline: float
    baseline_name: str
    sets: list[str] = []
    harder: dict[str, float] = {}
    chance: float | None = None


class Carrier(pydantic.BaseModel, frozen=True):
    """A head that carries much of the answer, at a `step` before or after the model changed.

    Attributes:
        share: How much of a changed input's effect on the answer passes through this head.
        others_share: The same for the median of the other heads, if there are any.
        target: What gets most of its attention beyond what even attention would give, if anything
            clearly does.
        attention: Its attention on that, beside `attention_uniform`.
        scores: Its positional and symbolic scores, if they can be measured.
    """

    when: When
    step: int
    layer: int
    head: int
    share: float
    others_share: float | None
    target: str | None
    attention: float | None
    attention_uniform: float | None
    scores: HeadScores | None

    @property
    def name(self) -> str:
        return f"L{self.layer}H{self.head}"


class Cause(pydantic.BaseModel, frozen=True):
    """How many steps later one `arm` of a fork learns the rule than the arm `against`.

    Attributes:
        heads: Those that the arm froze in this member, from step `start`.
        stop: The step at which the forks end.
        delay: The mean over `pairs`, with its 95% interval. None stands for unknown or open.
        censored: The pairs in which a fork had not learnt the rule by `stop`.
        fork: The fork's folder, within that of the explanation.
    """

    arm: Literal["frozen", "placebo"]
    against: Literal["control", "placebo"]
    heads: list[str]
    start: int
    stop: int
    delay: float | None
    low: float | None
    high: float | None
    verdict: str
    pairs: int
    censored: int
    fork: str


class Kind(pydantic.BaseModel, frozen=True):
    """A kind of training example, and what it did to the model from step `start` to `stop`.

    Attributes:
        influence: The sum over its `rows`. A negative one lowers the error.
        z_score: That sum in standard deviations of the sums of as many random rows.
        effect: `pushed` or `held back`, if that is clear among all the kinds that were tried.
        correlation: How well the influences rank real retrainings.
    """

    kind: str
    rows: int
    influence: float
    z_score: float
    effect: Literal["pushed", "held back"] | None
    start: int
    stop: int
    correlation: float


class Account(pydantic.BaseModel, frozen=True):
    """What `explain` found about one member. A part that is empty claims nothing.

    Attributes:
        member: The member's id.
        shortcuts: Those that it followed, with their steps.
        transition: When it learnt the rule, if it did.
        heads: Those that carry its answer, before and after.
        causes: What freezing those heads did, beside a placebo. Seeds share these figures.
        data: What each kind of training example did.
        gaps: Why each empty part is empty.
        shares: Every head's share of the answer, before and after.
        seeds: The members that were explained together with it.
        timeline: Its phases. A series of checkpoints has none.
    """

    member: int
    shortcuts: list[TakenShortcut] = []
    transition: Transition | None = None
    heads: list[Carrier] = []
    causes: list[Cause] = []
    data: list[Kind] = []
    gaps: dict[Part, str] = {}
    shares: dict[When, dict[str, float]] = {}
    seeds: list[int] = [0]
    timeline: Timeline | None = None

    def to_json(self) -> dict[str, Any]:
        """Return it as plain data, with the member's swept settings in place of its timeline."""
        settings = self.timeline.settings if self.timeline else {}
        return self.model_dump(mode="json", exclude={"timeline"}) | {"settings": settings}
