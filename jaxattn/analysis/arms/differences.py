"""Each arm's mean difference from its control, with Student's interval over the pairs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import special  # `scipy.stats` takes a second to import.

from jaxattn.analysis.arms.decided import decided
from jaxattn.analysis.arms.pairs import Control, Match, match_up
from jaxattn.analysis.seeds import latest_transition, require_confidence
from jaxattn.analysis.timeline import Timeline
from jaxattn.store.manifest import ARM, FORK_STEP, REPEAT

_CELLS = (ARM, FORK_STEP, "pair")


def compare_transitions(
    timelines: Sequence[Timeline],
    control: Control,
    confidence: float = 0.95,
    checksums: Mapping[int, int] | None = None,
) -> xr.Dataset:
    """How much later than its control each arm turns systematic.

    A member that never turns counts as turning at the end. That shrinks the delay, so the interval
    is then left open on the side to which the true delay could lie.

    `checksums` are those of the members' last weights. Equal ones prove that an arm is its control.
    """
    require_confidence(confidence)
    matches, about = match_up(timelines, control)
    starts = np.array([match.member.first_step for match in matches])
    ends = np.array([min(m.member.last_step or 0, m.control.last_step or 0) for m in matches])
    own = np.array([latest_transition(match.member) for match in matches])
    controls = np.array([latest_transition(match.control) for match in matches])
    is_twin = np.array([_are_twins(match, checksums or {}) for match in matches])
    steps = np.clip(own, starts, ends)
    delays = steps - np.clip(controls, starts, ends)
    is_twin &= delays == 0
    by_pair = _by_pair(
        matches,
        value=steps,
        difference=delays,
        is_censored=(own > ends) | (controls > ends),
        never_turns=own > ends,
        may_be_later=(own > ends) & ~is_twin,
        may_be_sooner=(controls > ends) & ~is_twin,
        differs=~is_twin,
        resolution=[max(m.member.resolution, m.control.resolution) for m in matches],
    )

    # Steps that are rounded to evaluations may all agree by chance. This is that rounding's spread.
    table = _summary(by_pair, confidence, least_spread=by_pair.resolution.mean("pair") / 6**0.5)
    may_be_later = by_pair.may_be_later.sum("pair") > 0
    may_be_sooner = by_pair.may_be_sooner.sum("pair") > 0
    is_open_above = may_be_later & ~(may_be_sooner & (table.high < 0))
    is_open_below = may_be_sooner & ~(may_be_later & (table.low > 0))
    table["high"] = table.high.where(~is_open_above, np.inf)
    table["low"] = table.low.where(~is_open_below, -np.inf)
    is_unseen = np.fmin(by_pair.may_be_later, by_pair.may_be_sooner).min("pair") == 1
    table["difference"] = table.difference.where(~is_unseen)
    table["verdict"] = _verdict(table, by_pair, "later", "sooner")
    table["censored_by_pair"] = by_pair.never_turns > 0
    table = table.rename(difference="delay", difference_by_pair="delay_by_pair")

    if len({timeline.settings.get(REPEAT) for timeline in timelines}) > 1:
        table = table.merge(decided(matches, confidence), join="left")
    if np.any((controls <= starts) & (starts > 0)):
        about += " Some controls had turned before the fork, and count as turning at it."
    return _finished(table, "transition step", about, confidence)


def compare_results(
    values: xr.DataArray,
    timelines: Sequence[Timeline],
    control: Control,
    confidence: float = 0.95,
    checksums: Mapping[int, int] | None = None,
) -> xr.Dataset:
    """How far above its control each arm's `values` lie. They have the axis `member`.

    If a member has no value, as after it diverges, its arm has no difference.
    """
    require_confidence(confidence)
    matches, about = match_up(timelines, control)
    values = values.reset_coords(drop=True).transpose("member", ...).astype(float)
    own = values.sel(member=[match.member.member for match in matches]).drop_vars("member")
    controls = values.sel(member=[match.control.member for match in matches]).drop_vars("member")
    is_twin = np.array([_are_twins(match, checksums or {}) for match in matches])
    difference = own - controls
    by_pair = _by_pair(
        matches,
        value=own,
        difference=difference,
        is_censored=difference.isnull(),
        differs=(difference != 0) | xr.DataArray(~is_twin, dims="member"),
    )
    table = _summary(by_pair, confidence)
    table["verdict"] = _verdict(table, by_pair, "higher", "lower")
    table["censored_by_pair"] = by_pair.is_censored > 0
    return _finished(table, str(values.name or "result"), about, confidence)


def _are_twins(match: Match, checksums: Mapping[int, int]) -> bool:
    if match.member is match.control:
        return True
    own = checksums.get(match.member.member)
    is_sound = own is not None and match.member.diverged_step is None
    return is_sound and own == checksums.get(match.control.member)


def _by_pair(matches: Sequence[Match], **columns: Any) -> xr.Dataset:
    """The mean of each column over the `matches` of a pair, which is NaN where there are none."""
    labels = {}
    places = []
    for dim in _CELLS:
        cells = [getattr(match, dim) for match in matches]
        numbers = {cell: number for number, cell in enumerate(dict.fromkeys(cells))}
        labels[dim] = list(numbers)
        places.append([numbers[cell] for cell in cells])
    shape = tuple(len(labels[dim]) for dim in _CELLS)

    def total(column: Any) -> xr.DataArray:
        if not isinstance(column, xr.DataArray):
            column = xr.DataArray(np.asarray(column), dims="member")
        sums = np.zeros(shape + column.shape[1:])
        np.add.at(sums, tuple(places), column.values)
        return xr.DataArray(sums, column.coords, (*_CELLS, *column.dims[1:]))

    counts = total(np.ones(len(matches)))
    means = {name: total(column) / counts.where(counts > 0) for name, column in columns.items()}
    return xr.Dataset(means | {"is_present": counts > 0}, labels)


def _summary(by_pair: xr.Dataset, confidence: float, least_spread: Any = 0.0) -> xr.Dataset:
    def total(values: xr.DataArray) -> xr.DataArray:
        return values.where(by_pair.is_present, 0).sum("pair", skipna=False)

    pairs = by_pair.is_present.sum("pair")
    mean = total(by_pair.difference) / pairs.where(pairs > 0)
    freedom = (pairs - 1).where(pairs > 1)
    spread = np.maximum((total((by_pair.difference - mean) ** 2) / freedom) ** 0.5, least_spread)
    quantile = freedom.copy(data=special.stdtrit(freedom.values, (1 + confidence) / 2))
    reach = (quantile * spread / pairs**0.5).where(pairs > 1, np.inf)
    reach = reach.where(total(by_pair.differs) > 0, 0)
    return xr.Dataset(
        {
            "difference": mean,
            "low": mean - reach,
            "high": mean + reach,
            "pairs": pairs,
            "censored": (by_pair.is_censored > 0).sum("pair"),
            "value_by_pair": by_pair.value,
            "difference_by_pair": by_pair.difference,
        }
    )


def _verdict(table: xr.Dataset, by_pair: xr.Dataset, above: str, below: str) -> xr.DataArray:
    verdict = xr.where(table.low > 0, above, xr.where(table.high < 0, below, "undecided"))
    is_same = (by_pair.differs.sum("pair") == 0) & (table.pairs > 0)
    return xr.where(is_same, "same", verdict)


def _finished(table: xr.Dataset, result: str, about: str, confidence: float) -> xr.Dataset:
    if table.sizes[FORK_STEP] == 1:
        table = table.isel({FORK_STEP: 0}, drop=True)
    return table.assign_attrs(result=result, about=about, confidence=confidence)
