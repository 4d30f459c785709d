"""Phases, defined by behaviour: labelling steps, and locating each boundary to the step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxattn.analysis.criteria import Criterion
from jaxattn.analysis.segments import held_segments
from jaxattn.analysis.timeline import Phase
from jaxattn.settings.phases import PhaseRules

CHANCE, TRANSITION, SYSTEMATIC, MEMORISED, FIRST_HEURISTIC = range(5)
_NAMES: Any = ("chance", "transition", "systematic", "memorised", "heuristic")
_STEPS_PER_LOOK = 12
_RESAMPLES = 200
_NUMBERS_AT_ONCE = 2**23


class Verdict(NamedTuple):
    """At one step: which examples the model gets right, and where it agrees with each heuristic."""

    correct: Bool[np.ndarray, " example"]
    agrees: Bool[np.ndarray, "heuristic example"]
    results: Mapping[str, np.ndarray] = {}  # All else that was measured.


@dataclass(frozen=True)
class Judge:
    """`hard` marks the examples that no heuristic gets right, at each level of difficulty."""

    rules: PhaseRules
    chance: float
    hard: Bool[np.ndarray, "*level example"]
    conflicts: dict[str, Bool[np.ndarray, " example"]]
    criterion: Criterion | None = None

    def labels(
        self, verdicts: Sequence[Verdict], weights: Float[np.ndarray, "sample example"]
    ) -> Int[np.ndarray, "sample step"]:
        """The first rule that each verdict meets, under each weighting of the examples."""

        def share(flags: np.ndarray, within: Any = None) -> np.ndarray:
            counted = weights  # Whole numbers, which float32 sums exactly.
            if within is not None:
                counted = weights.compress(within, axis=1)
                flags = flags.compress(within, axis=1)
            total = np.maximum(counted.sum(axis=1, keepdims=True, dtype=float), 1)
            return np.hstack([counted @ part.T for part in _in_parts(flags)]) / total

        def recorded(name: str) -> np.ndarray:
            return np.array([verdict.results.get(name, np.nan) for verdict in verdicts])

        correct = np.stack([verdict.correct for verdict in verdicts])
        agrees = np.stack([verdict.agrees for verdict in verdicts], axis=1)
        accuracy = share(correct)
        hard = np.atleast_2d(self.hard)
        if self.criterion is None:
            worst = np.min([accuracy, *(share(correct, level) for level in hard)], axis=0)
            is_solved = worst >= self.rules.systematic
            is_guessing = accuracy <= self.chance + self.rules.chance_margin
            fit = recorded("train_accuracy")
            held_out = share(correct, hard.any(axis=0))
        else:
            is_solved, is_guessing = (
                np.broadcast_to([bound.holds(one.results) for one in verdicts], accuracy.shape)
                for bound in (self.criterion.systematic, self.criterion.chance)
            )
            fit = recorded("train_token_accuracy")
            held_out = recorded("token_accuracy")

        rules = {SYSTEMATIC: is_solved}
        for index, conflict in enumerate(self.conflicts.values()):
            rules[FIRST_HEURISTIC + index] = share(agrees[index], conflict) >= self.rules.heuristic
        rules[MEMORISED] = (fit >= self.rules.systematic) & (held_out <= fit - self.rules.memorised)
        rules[CHANCE] = is_guessing
        return np.select(list(rules.values()), list(rules), TRANSITION)

    def label(self, verdicts: Sequence[Verdict]) -> Int[np.ndarray, " step"]:
        return self.labels(verdicts, np.ones((1, self.hard.shape[-1]), np.float32))[0]


Verdicts = Mapping[int, Verdict]  # By step.


def steps_to_measure(judge: Judge, recorded: Verdicts, between: Verdicts) -> set[int]:
    """The steps that locating needs next, given those `between` evaluations that it has.

    Ask again until there are none. Each answer serves all boundaries, so two or three suffice.
    """
    search = _Search(judge, {**recorded, **between})
    if recorded:
        _starts(judge, recorded, search)
    return search.unseen


def find_phases(
    judge: Judge, recorded: Verdicts, end: int, between: Verdicts | None
) -> list[Phase]:
    """The phases up to step `end`, from the recorded evaluations.

    `between` has the verdicts that `steps_to_measure` asked for. Without it, a boundary is the
    first evaluation of the new phase.
    """
    if not recorded:
        return []
    seen = {**recorded, **(between or {})}
    search = None if between is None else _Search(judge, seen)
    starts = _starts(judge, recorded, search)

    def has_interval(index: int) -> bool:
        """Only verdicts on single held-out examples can be resampled."""
        return index > 0 and judge.criterion is None and starts[index][0] != MEMORISED

    names = list(judge.conflicts)
    ends = [*(start for _, start in starts[1:]), end]
    return [
        Phase(
            name=_NAMES[min(label, FIRST_HEURISTIC)],
            heuristic=names[label - FIRST_HEURISTIC] if label >= FIRST_HEURISTIC else None,
            start=start,
            end=ends[index],
            start_interval=_interval(judge, seen, starts, ends, index)
            if has_interval(index)
            else None,
        )
        for index, (label, start) in enumerate(starts)
    ]


Test = Callable[[np.ndarray], np.ndarray]


def _has_changed(old: int, new: int) -> Test:
    """`transition` has no rule of its own: it begins where the old phase's rule stops holding."""
    return (lambda labels: labels != old) if new == TRANSITION else (lambda labels: labels == new)


def _spaced(first: int, last: int, count: int) -> list[int]:
    return np.unique(np.linspace(first, last, count).round().astype(int)).tolist()


def _best_split(changed: Bool[np.ndarray, "*sample step"]) -> Int[np.ndarray, "*sample"]:
    """The index that leaves fewest steps on its wrong side, from 0 to their number."""
    gain = np.cumsum(np.where(changed, -1, 1), axis=-1)
    return np.argmax(np.concatenate([np.zeros_like(gain[..., :1]), gain], axis=-1), axis=-1)


class _Search:
    """Looks between evaluations. It answers None while it lacks steps, which go into `unseen`."""

    def __init__(self, judge: Judge, seen: Verdicts) -> None:
        self._judge = judge
        self._seen = seen
        self.unseen: set[int] = set()

    def labels(self, steps: list[int]) -> Int[np.ndarray, " step"] | None:
        unseen = set(steps) - self._seen.keys()
        if unseen:
            self.unseen |= unseen
            return None
        return self._judge.label([self._seen[step] for step in steps])

    def locate(self, test: Test, before: int, after: int) -> int | None:
        """Narrow the gap between two evaluations until it is one step.

        Looking at many steps at once and splitting them is steadier under noise than bisection.
        """
        while after - before > 1:
            steps = _spaced(before, after, _STEPS_PER_LOOK)
            labels = self.labels(steps[1:-1])
            if labels is None:
                return None
            split = _best_split(test(labels))
            before = steps[split]
            after = steps[split + 1]
        return after

    def holds_to_the_end(self, label: int, before: int, after: int, last: int) -> bool:
        """Whether a rule that begins between two evaluations holds from there to step `last`."""
        start = self.locate(_has_changed(TRANSITION, label), before, after)
        if start is None:
            return False
        hold = self._judge.rules.hold
        labels = self.labels(_spaced(start, last, hold))
        return labels is not None and labels.tolist() == [label] * hold


def _starts(judge: Judge, recorded: Verdicts, search: _Search | None) -> list[tuple[int, int]]:
    """Each phase's label and first step."""
    steps = sorted(recorded)
    labels = judge.label([recorded[step] for step in steps]).tolist()
    segments = held_segments(labels, judge.rules.hold, between=TRANSITION, opening=CHANCE)

    def boundary(old: int, new: int, index: int) -> int:
        """Between the evaluation at `index` and the one before."""
        located = search and search.locate(_has_changed(old, new), steps[index - 1], steps[index])
        return located or steps[index]

    last = labels[-1]
    if search and segments[-1][0] == TRANSITION and last not in (TRANSITION, CHANCE):
        # Too few evaluations are left for the last rule to hold, so look at the steps between.
        index = max(at for at, label in enumerate(labels) if label != last) + 1
        if search.holds_to_the_end(last, steps[index - 1], steps[index], steps[-1]):
            segments = [*(one for one in segments if one[1] < index), (last, index)]

    starts = [(segments[0][0], steps[0])]
    for (old, _), (new, index) in pairwise(segments):
        start = boundary(old, new, index)
        if TRANSITION not in (old, new):
            left = boundary(old, TRANSITION, index)
            if left < start:
                starts.append((TRANSITION, left))
        starts.append((new, start))
    return starts


def _interval(
    judge: Judge,
    seen: Verdicts,
    starts: list[tuple[int, int]],
    ends: list[int],
    index: int,
) -> tuple[int, int]:
    """Where a phase starts if the examples are resampled, widened over steps never looked at."""
    labels = [label for label, _ in starts]
    start = starts[index][1]
    test = _has_changed(labels[index - 1], labels[index])
    first = index - 1
    last = index
    # A short transition must not hem the interval in, so the phase beyond it counts too.
    if labels[first] == TRANSITION and first and labels[first - 1] != labels[last]:
        first -= 1
    elif labels[last] == TRANSITION and labels[last + 1 : last + 2] not in ([], [labels[first]]):
        last += 1
    end = ends[last]
    seen = {step: verdict for step, verdict in seen.items() if starts[first][1] <= step < end}
    steps = sorted(seen)
    count = judge.hard.shape[-1]
    verdicts = [seen[step] for step in steps]
    resampled = [judge.labels(verdicts, weights) for weights in _in_parts(_resamples(count))]
    splits = _best_split(test(np.concatenate(resampled)))
    earliest = np.array([steps[0], *(step + 1 for step in steps)])[splits]
    latest = np.array([*steps, end])[splits]
    low = np.quantile(earliest, 0.025, method="lower")
    high = np.quantile(latest, 0.975, method="higher")
    return int(min(low, start)), int(max(high, start))


@lru_cache(maxsize=1)
def _resamples(count: int) -> Int[np.ndarray, "sample example"]:
    """How often each example is drawn. All boundaries and members share these draws."""
    draws = np.random.default_rng(0)
    shares = np.full(count, 1 / count)
    return np.array([draws.multinomial(count, shares).astype(np.uint8) for _ in range(_RESAMPLES)])


def _in_parts(rows: np.ndarray) -> Iterator[Float[np.ndarray, "row example"]]:
    """A few rows at a time as floats, so that memory stays small with many examples."""
    size = max(1, _NUMBERS_AT_ONCE // max(1, rows.shape[1]))
    return (rows[start : start + size].astype(np.float32) for start in range(0, len(rows), size))
