"""Statistics across seeds, in which members that never make the transition still count."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from jaxattn.analysis.datasets import setting_coordinates
from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError

SEED_KEYS = re.compile(r"(parent\.)*(seed|data_seed|parent|repeat)")


def by_condition(timelines: Sequence[Timeline]) -> list[tuple[dict[str, Any], list[Timeline]]]:
    """Members that differ only in their seeds, with the settings that they share."""
    conditions = defaultdict(list)
    for timeline in timelines:
        shared = {k: v for k, v in timeline.settings.items() if not SEED_KEYS.fullmatch(k)}
        conditions[json.dumps(shared)].append(timeline)
    return [(json.loads(key), members) for key, members in conditions.items()]


def final_by_condition(
    accuracy: xr.DataArray, timelines: Sequence[Timeline]
) -> dict[str, xr.DataArray]:
    """Each condition's members at their last steps. One that diverged gets nothing right."""

    def final(timeline: Timeline) -> xr.DataArray:
        own = accuracy.sel(member=timeline.member, step=timeline.last_step, drop=True)
        return own.fillna(0) if timeline.outcome == "diverged" else own

    begun = [timeline for timeline in timelines if timeline.last_step is not None]
    return {
        describe_settings(settings): xr.concat(list(map(final, members)), "member")
        for settings, members in by_condition(begun)
    }


def median_transitions(timelines: Sequence[Timeline], confidence: float = 0.95) -> xr.Dataset:
    """The median transition step of each condition, with a distribution-free interval.

    A censored member ranks after every member that made the transition, so `median` and `high` are
    infinite where they lie beyond the end of training. The interval runs between two order
    statistics; `coverage` is its true level, which is under 0.95 with fewer than six seeds.
    """
    require_confidence(confidence)
    conditions = by_condition(timelines)
    rows = [summarise(members, confidence) for _, members in conditions]
    variables = {name: ("condition", [row[name] for row in rows]) for name in rows[0]}
    coords = setting_coordinates("condition", [settings for settings, _ in conditions])
    return xr.Dataset(variables, coords | {"condition": range(len(rows))})


def require_confidence(confidence: Any) -> None:
    if not isinstance(confidence, Real) or not 0 < float(confidence) < 1:
        raise InputError(f"confidence must be between 0 and 1, not {confidence}.")


def summarise(members: Sequence[Timeline], confidence: float = 0.95) -> dict[str, float]:
    """The repeats of one of several parents are not independent, so they count as their median."""
    by_parent = defaultdict(list)
    for member in members:
        by_parent[member.settings.get("parent")].append(member)
    draws = list(by_parent.values()) if len(by_parent) > 1 else [[member] for member in members]
    count = len(draws)
    late = np.sort([np.median(list(map(latest_transition, draw))) for draw in draws])
    early = np.sort([np.median(list(map(_earliest_transition, draw))) for draw in draws])
    ways = accumulate(math.comb(count, below) for below in range((count + 1) // 2))
    coverages = np.array([1 - 2 * one / 2**count for one in ways])
    rank = max(0, int(np.sum(coverages >= confidence)) - 1)
    median = np.median(late)
    # A member that is still training may yet move the median.
    is_settled = median == np.median(early)
    return {
        "median": float(median) if is_settled else np.nan,
        "low": float(early[rank]),
        "high": float(late[count - 1 - rank]),
        "coverage": float(coverages[rank]),
        "members": count,
        "censored": int(np.isinf(early).sum()),
        "unfinished": int(np.sum(np.isinf(late)) - np.sum(np.isinf(early))),
        "diverged": sum(member.outcome == "diverged" for member in members),
    }


def latest_transition(member: Timeline) -> float:
    return np.inf if member.transition_step is None else member.transition_step


def _earliest_transition(member: Timeline) -> float:
    if member.began_systematic:
        return 0
    if member.transition_step is not None:
        return member.transition_step
    return (
        np.inf if member.finished or member.outcome == "diverged" else (member.last_step or 0) + 1
    )


def align(results: xr.Dataset, origins: Sequence[int | None], offsets: Sequence[int]) -> xr.Dataset:
    """Each member's curves against `offset`, the steps since its origin.

    Values between a member's steps are interpolated linearly. A member without an origin stays in
    the result as NaN, with `censored` true.
    """
    offsets = list(offsets) if isinstance(offsets, Iterable) else []
    if not offsets or not all(isinstance(offset, Real) for offset in offsets):
        raise InputError("offsets needs one number of steps or more, as in range(-500, 501, 10).")
    curves = results[[name for name, array in results.items() if "step" in array.dims]]
    parts = []
    for member, origin in zip(results.member.values, origins, strict=True):
        own = curves.sel(member=[member]).dropna("step", how="all").astype(float)
        if origin is None or own.sizes["step"] < 2:
            part = own.reindex(step=offsets) * np.nan
        else:
            part = own.assign_coords(step=own.step - origin).interp(step=offsets)
        parts.append(part.rename(step="offset"))
    censored = [origin is None for origin in origins]
    joined = xr.concat(parts, "member", coords="minimal", join="outer")
    return joined.assign_coords(censored=("member", censored))


def timeline_dataset(timelines: Sequence[Timeline]) -> xr.Dataset:
    """Each member's outcome and key steps. A step that never came is NaN."""
    names = ("transition_step", "heuristic_end", "diverged_step", "last_step")
    columns = {name: np.array([getattr(t, name) for t in timelines], float) for name in names}
    columns["outcome"] = np.array([timeline.outcome for timeline in timelines])
    coords = setting_coordinates("member", [timeline.settings for timeline in timelines])
    coords["member"] = [timeline.member for timeline in timelines]
    return xr.Dataset({name: ("member", column) for name, column in columns.items()}, coords)
