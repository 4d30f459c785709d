"""One member's phases, from its results at the evaluations and at any steps between."""

from functools import lru_cache

import numpy as np
import xarray as xr
from jaxtyping import Int

from jaxattn.analysis.boundaries import (
    Start,
    best_split,
    has_changed,
    located_starts,
    starts_at_evaluations,
)
from jaxattn.analysis.labellers import HEURISTIC, MEMORISED, TRANSITION, Labeller, in_parts
from jaxattn.analysis.timeline import Phase

_RESAMPLES = 200


class PhaseFinder:
    """Labels the `recorded` results. To locate boundaries, `add` those at the `wanted_steps`."""

    def __init__(self, labeller: Labeller, recorded: xr.Dataset, hold: int) -> None:
        self._labeller = labeller
        self._hold = hold
        self._results = [recorded]
        self._examples = recorded.sizes["example"]
        self._scheduled = self._labels(recorded)
        self._between: dict[int, str] = {}

    def wanted_steps(self) -> set[int]:
        if not self._scheduled:
            return set()
        _, wanted = located_starts(self._scheduled, self._between, self._hold)
        return wanted

    def add(self, results: xr.Dataset) -> None:
        self._results.append(results)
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
        steps, resampled = self._resampled_labels(is_located)

        phases = []
        for index, (label, start) in enumerate(starts):
            interval = None
            # Only verdicts on single held-out examples can be resampled.
            if index > 0 and label != MEMORISED and len(resampled) == _RESAMPLES:
                interval = _interval(steps, resampled, starts, ends, index)
            name, _, heuristic = label.partition(":")
            phase = Phase(
                name=name,  # type: ignore[arg-type]
                heuristic=heuristic if label.startswith(HEURISTIC) else None,
                start=start,
                end=ends[index],
                start_interval=interval,
            )
            phases.append(phase)
        return phases

    def _labels(self, results: xr.Dataset) -> dict[int, str]:
        if not results.sizes["step"]:
            return {}
        (labels,) = self._labeller(results, np.ones((1, self._examples), np.float32))
        return dict(zip(results.step.values.tolist(), labels.tolist(), strict=True))

    def _resampled_labels(self, is_located: bool) -> tuple[np.ndarray, np.ndarray]:
        """The steps that were looked at, in order, and their labels under each resampling."""
        parts = self._results if is_located else self._results[:1]
        steps = np.concatenate([results.step.values for results in parts])
        rows = []
        for counts in in_parts(_resamples(self._examples)):
            rows.append(np.hstack([self._labeller(results, counts) for results in parts]))
        order = np.argsort(steps)
        return steps[order], np.concatenate(rows)[:, order]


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


@lru_cache(maxsize=1)
def _resamples(count: int) -> Int[np.ndarray, "sample example"]:
    """How often each example is drawn. All boundaries and members share these draws."""
    draws = np.random.default_rng(0)
    shares = np.full(count, 1 / count)
    return np.array([draws.multinomial(count, shares).astype(np.uint8) for _ in range(_RESAMPLES)])
