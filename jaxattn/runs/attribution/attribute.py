"""`Run.attribute`: each example's influence, which is given only if retrainings bear it out."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from scipy import stats

from jaxattn.errors import InputError
from jaxattn.runs.attribution.examples import describe_rows, rows_trained_on
from jaxattn.runs.attribution.sums import by_kind
from jaxattn.runs.attribution.targets import Measure, compiled_target, target_examples, usual_target
from jaxattn.runs.run_history import RunHistory
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.store import Arrays
from jaxattn.training.copies import CLOSE
from jaxattn.training.influence import Window

RETRAININGS = 16
DROPPED_SHARE = 0.1
LEAST_CORRELATION = 0.7  # Chance reaches this about once in 600 checks.
_MOST_EXAMPLES = 2_000_000


@dataclass(frozen=True)
class Trial:
    """The derivative through one window, and its check.

    Attributes:
        rows: The rows that the window trains on, in order.
        row_of: For each example of each batch, its place among those.
        dropped: The rows that each retraining leaves out.
        retrained: How far each retraining moved the target.
        distance: How far the window's last weights are from the run's, as a share of their norm.
    """

    window: Window
    value: float
    rows: Int[np.ndarray, " row"]
    row_of: Int[np.ndarray, "step example"]
    by_example: Float[np.ndarray, "step example"]
    dropped: Int[np.ndarray, "retraining dropped"]
    retrained: Float[np.ndarray, " retraining"]
    distance: float

    def by_row(self, by_example: np.ndarray) -> Float[np.ndarray, " row"]:
        return np.bincount(self.row_of.ravel(), by_example.ravel())

    def predicted(self, by_example: np.ndarray) -> Float[np.ndarray, " retraining"]:
        return -self.by_row(by_example)[self.dropped].sum(axis=1)

    def correlation(self, by_example: np.ndarray) -> float:
        predicted = self.predicted(by_example)
        if not np.isfinite(predicted).all() or not np.ptp(predicted) or not np.ptp(self.retrained):
            return np.nan
        return float(stats.spearmanr(predicted, self.retrained).statistic)

    @cached_property
    def fault(self) -> str:
        """Why it gives no ranking, or nothing if it does."""
        correlation = self.correlation(self.by_example)
        if not self.distance <= CLOSE:
            return (
                f"trained again, it misses the run's weights by {self.distance:.2g} of their norm"
            )
        if np.isnan(correlation):
            return "the derivative is zero or not finite, or the retrainings do not move the target"
        if correlation < LEAST_CORRELATION:
            return (
                f"the derivative ranks {RETRAININGS} retrainings at {correlation:.2f}, and "
                f"{LEAST_CORRELATION} is needed"
            )
        return ""


class Attribution:
    """One member and one target, over any window."""

    def __init__(
        self,
        history: RunHistory,
        member: int,
        target: str | Measure | None,
        where: Mapping[str, Any],
        progress: bool = False,
    ) -> None:
        self._history = history
        self._member = member
        self._device = worker_devices()[0]
        self._reporter = Reporter(progress)
        target = usual_target(history.config(member).task) if target is None else target
        self._examples = target_examples(history, member, target, where, self._device)
        self.target = compiled_target(history, member, target, self._examples, self._device)
        name = target if isinstance(target, str) else getattr(target, "__name__", "target")
        self._name = ", ".join([name, *(f"{key} {level}" for key, level in where.items())])

    def results(self, start: int, stop: int) -> xr.Dataset:
        self._require_window(start, stop)
        trial = self._try(start, stop)
        influence = trial.by_row(trial.by_example)
        steps = range(start + 1, stop + 1)
        examples = describe_rows(self._history, self._member, steps, trial.rows, self._device)
        strata = self._history.config(self._member).task.strata
        results = by_kind(influence * np.nan if trial.fault else influence, examples, list(strata))

        products = trial.window.gradient_products(self.target)
        results["retraining_correlation"] = trial.correlation(trial.by_example)
        results["gradient_product_correlation"] = trial.correlation(products)
        results["retrained_change"] = ("retraining", trial.retrained)
        results["predicted_change"] = ("retraining", trial.predicted(trial.by_example))
        results["target_value"] = trial.value
        results.attrs = {"target": self._name, "start": start, "stop": stop, "member": self._member}
        results.attrs["target_examples"] = len(self._examples)
        if trial.fault:
            results.attrs |= self._withheld(trial)
        return results

    def window(self, start: int, stop: int) -> Window:
        place = (self._member, start)
        states, _ = self._history.states([place])
        programs = self._history.group(self._member).programs
        config = self._history.config(self._member)
        return Window(programs, config, states[place], (start, stop), self._device)

    def _require_window(self, start: int, stop: int) -> None:
        records = self._history.records
        group, _ = records.manifest.place(self._member)
        records.steps([start, stop], [group])
        if stop <= start:
            raise InputError(f"stop ({stop}) must come after start ({start}).")
        batch = self._history.config(self._member).batch_size
        if (stop - start) * batch > _MOST_EXAMPLES:
            raise InputError(
                f"The window trains on {(stop - start) * batch:,} examples, and the limit is "
                f"{_MOST_EXAMPLES:,}. Take at most {_MOST_EXAMPLES // batch:,} steps."
            )
        diverged = records.diverged_steps(group).get(self._member, stop + 1)
        if diverged <= stop:
            raise InputError(f"Member {self._member} diverged at step {diverged}. Stop before it.")

    def _try(self, start: int, stop: int) -> Trial:
        self._reporter.say(f"Differentiating back from step {stop:,} to step {start:,}.")
        window = self.window(start, stop)
        in_parallel(lambda program, _: program.executable(self._device), window.programs)
        by_example, value, last = window.influence(self.target)

        steps = range(start + 1, stop + 1)
        drawn = rows_trained_on(self._history, self._member, steps, self._device)
        rows, row_of = np.unique(drawn, return_inverse=True)
        row_of = row_of.reshape(drawn.shape)
        random = np.random.RandomState(0)
        count = max(1, round(DROPPED_SHARE * len(rows)))
        dropped = np.array([random.permutation(len(rows))[:count] for _ in range(RETRAININGS)])

        def retrain(left_out: np.ndarray, _: Any) -> float:
            params = window.retrain(np.where(np.isin(row_of, left_out), 0.0, 1.0))
            advance(1)
            return float(self.target(params, stop)[0]) - value

        same_device = [one for one in worker_devices() if one == self._device]
        with self._reporter.bar("Retraining", RETRAININGS) as advance:
            retrained = np.array(in_parallel(retrain, list(dropped), same_device))
        return Trial(
            window=window,
            value=value,
            rows=rows,
            row_of=row_of,
            by_example=by_example.astype(float),
            dropped=dropped,
            retrained=retrained,
            distance=self._distance(last, stop),
        )

    def _distance(self, params: Arrays, step: int) -> float:
        (stored,) = self._history.weights({self._member: [step]}, self._device)
        missed = sum(np.sum((params[name] - rows[0]) ** 2) for name, rows in stored.params.items())
        return float(np.sqrt(missed / sum(np.sum(rows**2) for rows in stored.params.values())))

    def _withheld(self, failed: Trial) -> dict[str, Any]:
        """Halve the window, toward its end, until the check holds."""
        start = failed.window.start
        stop = failed.window.stop
        reason = f"No ranking is given for steps {start:,} to {stop:,}: {failed.fault}."
        while stop - start > 1:
            start = stop - (stop - start) // 2
            if not self._try(start, stop).fault:
                hint = f"It holds from step {start:,} to {stop:,}."
                return {"withheld": f"{reason} {hint}", "shorter_window": [start, stop]}
        return {"withheld": f"{reason} No shorter window that ends there holds either."}
