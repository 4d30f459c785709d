"""Where each phase starts: at which evaluation, and then at which step before it."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np
from jaxtyping import Bool, Int

from jaxattn.analysis.labellers import CHANCE, TRANSITION
from jaxattn.analysis.spans import segment

_STEPS_PER_LOOK = 12

ByStep = Mapping[int, str]
Start = tuple[str, int]  # A phase's label and first step.


def starts_at_evaluations(scheduled: ByStep, hold: int) -> list[Start]:
    """Each phase starts at its first evaluation."""
    steps = sorted(scheduled)
    spans = segment([scheduled[step] for step in steps], hold, TRANSITION, opening=CHANCE)
    return [(span.label, steps[span.first]) for span in spans]


def located_starts(scheduled: ByStep, between: ByStep, hold: int) -> tuple[list[Start], set[int]]:
    """The starts as far as the labels `between` evaluations tell, and the steps to label next.

    Ask again until no step is wanted. Each answer serves all boundaries, so two or three suffice.
    """
    known = {**scheduled, **between}
    steps = sorted(scheduled)
    before = {after: earlier for earlier, after in pairwise(steps)}
    wanted: set[int] = set()

    def labels_at(some_steps: list[int]) -> np.ndarray | None:
        unknown = set(some_steps) - known.keys()
        wanted.update(unknown)
        return None if unknown else np.array([known[step] for step in some_steps])

    def locate(old: str, new: str, evaluation: int) -> int | None:
        """Looking at many steps at once and splitting them is steadier than bisection."""
        low = before[evaluation]
        high = evaluation
        while high - low > 1:
            looked_at = _spaced(low, high, _STEPS_PER_LOOK)
            labels = labels_at(looked_at[1:-1])
            if labels is None:
                return None
            split = best_split(has_changed(labels, old, new))
            low = looked_at[split]
            high = looked_at[split + 1]
        return high

    coarse = starts_at_evaluations(scheduled, hold)
    last = scheduled[steps[-1]]
    if coarse[-1][0] == TRANSITION and last not in (TRANSITION, CHANCE):
        # Too few evaluations are left for the last label to hold, so look at the steps between.
        last_other = max(step for step in steps if scheduled[step] != last)
        evaluation = steps[steps.index(last_other) + 1]
        start = locate(TRANSITION, last, evaluation)
        labels = None if start is None else labels_at(_spaced(start, steps[-1], hold))
        if labels is not None and labels.tolist() == [last] * hold:
            coarse = [(label, step) for label, step in coarse if step < evaluation]
            coarse.append((last, evaluation))

    starts = coarse[:1]
    for (old, _), (new, evaluation) in pairwise(coarse):
        start = locate(old, new, evaluation) or evaluation
        if TRANSITION not in (old, new):
            left = locate(old, TRANSITION, evaluation) or evaluation
            if left < start:
                starts.append((TRANSITION, left))
        starts.append((new, start))
    return starts, wanted


def has_changed(labels: np.ndarray, old: str, new: str) -> Bool[np.ndarray, "*axes"]:
    """`transition` has no rule of its own: it begins where the old phase's rule stops holding."""
    if new == TRANSITION:
        return labels != old
    return labels == new


def best_split(changed: Bool[np.ndarray, "*sample step"]) -> Int[np.ndarray, "*sample"]:
    """The index that leaves fewest steps on its wrong side, from 0 to their number."""
    gain = np.cumsum(np.where(changed, -1, 1), axis=-1)
    return np.argmax(np.concatenate([np.zeros_like(gain[..., :1]), gain], axis=-1), axis=-1)


def _spaced(first: int, last: int, count: int) -> list[int]:
    return np.unique(np.linspace(first, last, count).round().astype(int)).tolist()
