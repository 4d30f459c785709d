"""What the phase tracker finds for one member."""

from typing import Any, Literal

import pydantic

from jaxattn.analysis.setting_names import describe_settings
from jaxattn.runtime.display import html_table
from jaxattn.settings.phases import PhaseRules
from jaxattn.store.manifest import may_help


class Phase(pydantic.BaseModel, frozen=True):
    """A span of steps in which a member behaves in one way.

    Attributes:
        name: `chance` while it guesses, and `heuristic` while it follows a shortcut. `memorised`
            if it is right on its training examples and not on fresh ones like them, and `narrow` if
            it is right on those and not on some other set or level. `systematic` once it solves
            the examples that no shortcut does, in every set. `undecided` if the examples cannot
            tell, and `transition` between these.
        start: The first step of the phase.
        end: The step after its last.
        heuristic: In a `heuristic` phase, the name of the shortcut.
        start_interval: The 95% interval of `start`, over resamplings of the evaluation examples.
            None where training accuracy or another metric decides it.
    """

    name: Literal[
        "chance", "heuristic", "transition", "systematic", "memorised", "narrow", "undecided"
    ]
    start: int
    end: int
    heuristic: str | None = None
    start_interval: tuple[int, int] | None = None


class Shortcut(pydantic.BaseModel, frozen=True):
    """A simple rule that explains a member's wrong answers over a span of steps.

    Attributes:
        member: The member's id.
        rule: `constant` always gives one answer. `copy` answers with the token at `position`, and
            `table` maps that token to an answer. `commonest` gives the input's commonest token.
            `pair` maps the tokens at `position` and `second_position`, and `neighbour` the token
            that lies `position` after the first `marker`.
        position: Counted from 0, or if negative from the end, where -1 is the answering position.
        part: Which part of that position it reads, if tokens have several.
        answer: The answer of a `constant` rule.
        start: The first evaluation at which the member follows the rule.
        end: The next evaluation at which it does not, or the step after its last.
        agreement: How often the member gives the rule's answer where that is wrong, as the median
            over those evaluations.
        agreement_shuffled: The same with the member's answers shuffled among those examples. For a
            constant, which shuffling cannot change, it is that of a uniform guess.
        errors_explained: The share of the member's wrong answers that are the rule's. Several
            rules count together if they explain most of those between them.
        accuracy: How often the rule is right on the evaluation examples.
        training_accuracy: The same on training examples.
    """

    member: int
    rule: Literal["constant", "copy", "commonest", "table", "pair", "neighbour"]
    position: int | None = None
    part: int | None = None
    answer: str | None = None
    second_position: int | None = None
    marker: str | None = None
    start: int
    end: int
    agreement: float
    agreement_shuffled: float
    errors_explained: float = 0.0
    accuracy: float
    training_accuracy: float = 0.0

    def describe(self) -> str:
        """Return the rule in a few words, as in `copy position 0`."""
        if self.rule == "pair":
            return f"look up positions {self.position} and {self.second_position}"
        if self.rule == "neighbour":
            offset = self.position or 0
            side = "after" if offset > 0 else "before"
            return f"look up the token {abs(offset)} {side} {self.marker}"
        place = f"position {self.position}"
        if self.part is not None:
            place += f", part {self.part}"
        words = {"constant": f"always {self.answer}", "commonest": "the commonest token"}
        return words.get(self.rule, f"{'copy' if self.rule == 'copy' else 'look up'} {place}")


class Intervention(pydantic.BaseModel, frozen=True):
    """A span of steps over which a member's training is changed.

    Attributes:
        kind: An item of `train.steering`, of `train.penalties`, or a stage of `train.curriculum`.
        name: What it does, in a few words.
        start: It acts on the updates after this step.
        end: It acts up to the update that leads to this step.
        strength: Its strength, or a penalty's weight.
    """

    kind: Literal["steering", "penalty", "stage"]
    name: str
    start: int
    end: int
    strength: float


class ClearHead(pydantic.BaseModel, frozen=True):
    """A span in which a head stands clear of its shuffled control, toward one `kind`."""

    layer: int
    head: int
    kind: Literal["positional", "symbolic"]
    start: int
    end: int


class PureHead(pydantic.BaseModel, frozen=True):
    """A segment in which a head is pure, to the nearest evaluation.

    `lead` is how many steps before the member's transition it began; negative if it lags.
    `is_clear` says whether it stands clear of its shuffled control for most of the segment, and is
    None if that control was not recorded.
    """

    layer: int
    head: int
    kind: Literal["positional", "symbolic"]
    start: int
    end: int
    lead: int | None
    is_clear: bool | None = None


class HeadScores(pydantic.BaseModel, frozen=True):
    """One head's scores, beside those that it gets when its queries and keys are shuffled.

    `clear_as` is the kind toward which it stands clear of that control, if it does.
    """

    layer: int
    head: int
    positional: float
    symbolic: float
    positional_shuffled: float
    symbolic_shuffled: float
    clear_as: Literal["positional", "symbolic"] | None


class LevelAccuracy(pydantic.BaseModel, frozen=True):
    """The accuracy on the `examples` at one level of a file's stratum, or of another column.

    `baseline` is that of the best shortcut there, or of guessing if that is higher.
    """

    stratum: str
    level: str
    examples: int
    accuracy: float
    baseline: float


class Timeline(pydantic.BaseModel, frozen=True):
    """What became of one member: its phases, and when its heads turned pure.

    Attributes:
        member: The member's id in its run.
        settings: Its swept settings.
        phases: Its phases, in order. A fork's begin with its parent's.
        outcome: Its last phase, `diverged`, or `pending` before its first step is saved.
        transition_step: The start of its final `systematic` phase. None if it ends in another.
        heuristic_end: The end of its last `heuristic` phase. None if it is still in it.
        lost_step: The end of its last `systematic` phase, if it did not come back to one.
        reason: Where a member falls short, or why the outcome is `undecided`.
        first_step: The step at which its own training began.
        diverged_step: The step from which its weights are NaN, if there is one.
        last_step: The last step that was looked at.
        finished: Whether that is the end of its training.
        located: Whether boundaries are exact steps, or only the nearest later evaluation.
        resolution: Within how many steps its transition is known: 1 if it is located.
        copy_distance: If they were located on close copies of steps that are not stored, how far
            the furthest is from training's weights, as a share of their norm. Otherwise 0.
        clear_heads: The spans in which a head stands clear of its shuffled control.
        pure_heads: The spans in which a head is purely positional or purely symbolic.
        last_scores: Each head's scores at the last step, with their shuffled control.
        rules: The rules that found all this. `rules.by` is the stratum whose worst level decided.
        sets: The evaluation sets that decided.
        heuristics: The shortcuts that were tried.
        shallow: A sentence on the shallow model, if one was fitted.
        unit: Whether accuracy is counted by whole `example` or by `token`.
        hard_examples: How many evaluation examples no heuristic gets right. These decide whether
            it is `systematic`. None while the member is `pending`.
        hard_examples_by_level: That count at each level of `rules.by`.
        learnt: For each stratum and value, the evaluation from which its accuracy stays at the
            `systematic` threshold or above.
        learnt_hard: The same on the examples that no heuristic gets right.
        criterion: What `systematic` means, if another result than accuracy decides it.
        last_results: The loss and the other recorded results at the last step, with any baselines.
            Of a result with axes, it has the highest entry.
        last_by_level: For a file, the last accuracy at each level of its strata, and of its other
            columns that have up to 32 values.
        shortcuts: The rules that were found and counted as heuristics, under `adopt_shortcuts`.
        data: For a finite task, how many examples it has, and how many are on both sides.
        overlap: How many of its held-out examples also occur in training.
        interventions: When its steering, penalties and stages act. None of strength 0 is listed.
    """

    member: int
    settings: dict[str, Any]
    outcome: str
    phases: list[Phase] = []
    transition_step: int | None = None
    heuristic_end: int | None = None
    diverged_step: int | None = None
    last_step: int | None = None
    finished: bool = False
    located: bool = False
    resolution: int = 1
    copy_distance: float = 0.0
    pure_heads: list[PureHead] = []
    learnt: dict[str, dict[int, int | None]] = {}
    rules: PhaseRules = PhaseRules(by=None)
    learnt_hard: dict[str, dict[int, int | None]] = {}
    hard_examples: int | None = None
    hard_examples_by_level: dict[int, int] = {}
    last_scores: list[HeadScores] = []
    criterion: str | None = None
    last_results: dict[str, float] = {}
    shortcuts: list[Shortcut] = []
    data: str = ""
    overlap: int = 0
    interventions: list[Intervention] = []
    lost_step: int | None = None
    reason: str = ""
    first_step: int = 0
    clear_heads: list[ClearHead] = []
    sets: list[str] = []
    heuristics: list[str] = []
    shallow: str = ""
    last_by_level: list[LevelAccuracy] = []
    unit: Literal["example", "token"] = "example"

    @property
    def was_forked_systematic(self) -> bool:
        """Whether it is a fork that was systematic from its first step, and stayed so."""
        if self.transition_step is None or not self.first_step:
            return False
        return self.transition_step <= self.first_step

    @property
    def began_systematic(self) -> bool:
        """Whether it is a fork that was systematic already, since a step that is not known."""
        return self.first_step > 0 and self.transition_step == self.phases[0].start > 0

    def describe_steering(self) -> str:
        """Return a sentence on results under steering, or nothing if none can have helped."""
        steering = [one.name.split()[0] for one in self.interventions if one.kind == "steering"]
        if not any(map(may_help, steering)):
            return ""
        return (
            "Phases are those of the weights alone, without the steering. Recorded results are "
            "those of the steered model, except those by set."
        )

    def describe_rule(self) -> str:
        """Return a sentence that says what `systematic` means here, and what decided it."""
        sets = f", in each of {', '.join(self.sets)}" if len(self.sets) > 1 else ""
        if self.criterion:
            return f"Systematic means {self.criterion}{sets}."
        rule = f"Systematic means {100 * self.rules.systematic:g}% right"
        if self.unit == "token":
            rule += " by token"
        if self.heuristics:
            rule += f" where no shortcut works (tried: {', '.join(self.heuristics)})"
        deciding = f"{self.unit.title()}s that decide"
        if self.rules.by:
            counts = ", ".join(f"{n:,} at {at}" for at, n in self.hard_examples_by_level.items())
            return f"{rule}{sets}, at every {self.rules.by}. {deciding}: {counts}."
        return f"{rule}{sets}. {deciding}: {self.hard_examples or 0:,}."

    def describe_outcome(self) -> str:
        """Return what there is to say of its outcome beyond the name, or nothing."""
        sentences = [self.reason] if self.reason else []
        if self.lost_step is not None:
            sentences.append(f"It was systematic, and lost the rule at step {self.lost_step:,}.")
        if self.was_forked_systematic:
            sentences.append(
                f"It was systematic already when it was forked at {self.first_step:,}."
            )
        return " ".join(sentences)

    def __repr__(self) -> str:
        who = f"member {self.member}"
        if self.settings:
            who += f" ({describe_settings(self.settings)})"
        spans = [f"{phase.name} from {phase.start}" for phase in self.phases]
        if self.diverged_step is not None:
            spans.append(f"diverged at {self.diverged_step}")
        return f"Timeline({who}: {', '.join(spans) or self.outcome})"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return html_table(repr(self), [dict(phase) for phase in self.phases])


class Timelines(list[Timeline]):
    """A list of timelines, which prints one to a line, and shows as a table in a notebook."""

    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self)) + "]"

    def _repr_html_(self) -> str:
        shown = "outcome", "transition_step", "heuristic_end", "last_step"
        rows = [
            {"member": one.member, **one.settings, **{key: getattr(one, key) for key in shown}}
            for one in self
        ]
        return html_table("Timelines", rows)
