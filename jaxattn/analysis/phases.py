"""One member's phases, from its results at the evaluations and at any steps between."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxattn.analysis.boundaries import (
    Start,
    best_split,
    has_changed,
    located_starts,
    starts_at_evaluations,
)
from jaxattn.analysis.evidence import Evidence, Results, each_once
from jaxattn.analysis.labellers import HEURISTIC, MEMORISED, TRANSITION, labeller_for
from jaxattn.analysis.timeline import Phase
from jaxattn.store.evaluation_sets import HELD_OUT

_RESAMPLES = 200
_COUNTS_AT_ONCE = 2**23


class PhaseFinder:
    """Labels the `recorded` results. To locate boundaries, `add` those at the `wanted_steps`.

    Attributes:
        criterion: What `systematic` means, unless hard examples decide it.
    """

    def __init__(
        self, evidence: Evidence, recorded: Results, earlier: Sequence[Phase] = ()
    ) -> None:
        """A fork's `earlier` phases are its parent's, up to the fork's first step."""
        self.evidence = evidence
        self.recorded = recorded
        self._labeller, self.criterion = labeller_for(evidence, list(map(str, recorded[HELD_OUT])))
        self._hold = evidence.rules.hold
        self._earlier = earlier
        self._added: list[Results] = []
        self._scheduled = self._labels(recorded)
        self._between: dict[int, str] = {}
        if earlier and self._scheduled:
            # The parent's last phase has held, so it goes on until it has failed for as long.
            first = min(self._scheduled)
            self._scheduled |= dict.fromkeys(range(first - self._hold, first), _label(earlier[-1]))

    def wanted_steps(self) -> set[int]:
        if not self._scheduled:
            return set()
        _, wanted = located_starts(self._scheduled, self._between, self._hold)
        return wanted

    def add(self, results: Results) -> None:
        self._added.append(results)
        self._between |= self._labels(results)

    def phases(self, end: int, is_located: bool) -> list[Phase]:
        """The phases up to step `end`. Unless they are located, each starts at an evaluation."""
        if not self._scheduled:
            return []
        if is_located:
            starts, _ = located_starts(self._scheduled, self._between, self._hold)
        else:
            starts = starts_at_evaluations(self._scheduled, self._hold)
        ends = [*(start for _, start in starts[1:]), end]
        intervals = self._intervals(starts, ends, is_located)

        phases = []
        for index, (label, start) in enumerate(starts):
            name: Any = label.partition(":")[0]
            phase = Phase(
                name=name,
                heuristic=label.removeprefix(HEURISTIC) if name == "heuristic" else None,
                start=start,
                end=ends[index],
                start_interval=intervals.get(index),
            )
            phases.append(phase)
        if self._earlier:
            *before, continued = self._earlier
            return [*before, continued.model_copy(update={"end": ends[0]}), *phases[1:]]
        return phases

    def _labels(self, results: Results) -> dict[int, str]:
        steps = results[HELD_OUT].step.values.tolist()
        if not steps:
            return {}
        (labels,) = self._labeller(results, each_once(results))
        return dict(zip(steps, labels.tolist(), strict=True))

    def _intervals(
        self, starts: list[Start], ends: list[int], is_located: bool
    ) -> dict[int, tuple[int, int]]:
        """By each phase's index. Only verdicts on single held-out examples can be resampled."""
        if len(starts) < 2 or self.criterion:
            return {}
        parts = [self.recorded, *self._added] if is_located else [self.recorded]
        steps = np.concatenate([results[HELD_OUT].step.values for results in parts])
        sizes = {name: results.sizes["example"] for name, results in self.recorded.items()}
        at_once = max(1, _COUNTS_AT_ONCE // sum(sizes.values()))
        rows = []
        for first in range(0, _RESAMPLES, at_once):
            chosen = slice(first, first + at_once)
            counts = {name: _resamples(size)[chosen].astype("f4") for name, size in sizes.items()}
            rows.append(np.hstack([self._labeller(results, counts) for results in parts]))
        order = np.argsort(steps)
        resampled = np.concatenate(rows)[:, order]
        return {
            index: _interval(steps[order], resampled, starts, ends, index)
            for index, (label, _) in enumerate(starts)
            if index > 0 and label != MEMORISED
        }


def _label(phase: Phase) -> str:
    return HEURISTIC + phase.heuristic if phase.heuristic else phase.name


def _interval(
    steps: Int[np.ndarray, " step"],
    resampled: np.ndarray,
    starts: list[Start],
    ends: list[int],
    index: int,
) -> tuple[int, int]:
    """Where a phase starts if the examples are resampled, widened over steps never looked at."""
    labels = [label for label, _ in starts]
    first = index - 1
    last = index
    # A short transition must not hem the interval in, so the phase beyond it counts too.
    if labels[first] == TRANSITION and first and labels[first - 1] != labels[last]:
        first -= 1
    elif labels[last] == TRANSITION and labels[last + 1 : last + 2] not in ([], [labels[first]]):
        last += 1
    is_near = (steps >= starts[first][1]) & (steps < ends[last])
    near = steps[is_near]
    splits = best_split(has_changed(resampled[:, is_near], labels[index - 1], labels[index]))
    earliest = np.array([near[0], *(near + 1)])[splits]
    latest = np.array([*near, ends[last]])[splits]
    low = np.quantile(earliest, 0.025, method="lower")
    high = np.quantile(latest, 0.975, method="higher")
    _, start = starts[index]
    return int(min(low, start)), int(max(high, start))


@lru_cache(maxsize=8)
def _resamples(count: int) -> Int[np.ndarray, "sample example"]:
    """How often each example is drawn. All boundaries and members share these draws."""
    draws = np.random.default_rng(0)
    shares = np.full(count, 1 / count)
    return np.array([draws.multinomial(count, shares).astype(np.uint8) for _ in range(_RESAMPLES)])
