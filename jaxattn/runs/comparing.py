"""Gathering what `Run.compare` compares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import xarray as xr

from jaxattn.analysis.arms.differences import compare_results, compare_transitions
from jaxattn.analysis.arms.pairs import Control
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError, suggest

if TYPE_CHECKING:
    from jaxattn.runs.run import Run


def compare_run(
    run: "Run",
    timelines: Sequence[Timeline],
    result: str | xr.DataArray | None,
    step: int | None,
    control: Control,
    confidence: float,
) -> xr.Dataset:
    checksums = run._records.last_checksums()
    if result is None:
        if step is not None:
            raise InputError("A step is for comparing a result, such as loss. Name one.")
        return compare_transitions(timelines, control, confidence, checksums)

    values = _recorded(run, result) if isinstance(result, str) else result
    members = [timeline.member for timeline in timelines]
    is_by_member = isinstance(values, xr.DataArray) and "member" in values.indexes
    if not is_by_member or not set(members) <= set(values.member.values):
        raise InputError(
            "result must be a recorded result's name, or an array with a value for each member, "
            "such as run.replay('accuracy').loss."
        )
    values = values.sel(member=members)
    if "step" not in values.dims:
        return compare_results(values, timelines, control, confidence, checksums)
    step = _shared_step(values, timelines, step)
    table = compare_results(values.sel(step=step), timelines, control, confidence, checksums)
    return table.assign_attrs(result=f"{table.result} at step {step:,}")


def _recorded(run: "Run", name: str) -> xr.DataArray:
    metrics = run.metrics
    if name in metrics.data_vars:
        return metrics[name]
    log = run.training_log
    if name in log.data_vars:
        return log[name]
    raise InputError(f"The run has no result '{name}'. {suggest(name, map(str, [*metrics, *log]))}")


def _shared_step(values: xr.DataArray, timelines: Sequence[Timeline], step: int | None) -> int:
    """A step at which all members were measured, or would have been had they not diverged."""
    first = max(timeline.first_step for timeline in timelines)
    last = min(timeline.last_step or 0 for timeline in timelines)
    is_measured = values.notnull().any(
        [dim for dim in values.dims if dim not in ("member", "step")]
    )
    has_diverged = xr.DataArray([one.diverged_step is not None for one in timelines], dims="member")
    is_shared = (is_measured | has_diverged).all("member")
    shared = [int(one) for one in values.step[is_shared] if first <= one <= last]
    if not shared:
        raise InputError(f"At no step do all these members have a {values.name}. Choose members.")
    if step is None:
        return shared[-1]
    if step not in shared:
        nearest = min(shared, key=lambda one: abs(one - step))
        raise InputError(
            f"Not all members have a {values.name} at step {step}. The nearest step at which they "
            f"do is {nearest}. For any other, compare what `replay` gives."
        )
    return step
