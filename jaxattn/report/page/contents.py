"""What a page holds, as plain data, and the limits that keep it small."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from jaxattn.analysis.accounts.explanation import Section
from jaxattn.analysis.accounts.headline import Words
from jaxattn.settings.phases import CLEARANCE

# At up to seven bytes for a number, and with plotly's 5 MB, a page stays below 15 MB.
CURVE_VALUES = 380_000
MAP_VALUES = 100_000
DETAIL_VALUES = 800_000
MOST_KEYS = 128
_MOST_STEPS = 400
_SCORES = ("positional", "symbolic", "positional_shuffled", "symbolic_shuffled", "clearance")

Item = TypeVar("Item")
Lines = Mapping[str, xr.DataArray]


@dataclass
class Page:
    """All that a report shows.

    The scripts read what `drawn` gives, and name each of its keys where they draw it.

    Attributes:
        summary: The answer, in words and links.
        explanation: What `explain` found.
        statuses: For each run, how far its training is.
        arms: The figure of each fork's arms, by the run's place.
        about: Paragraphs on the task. Backticks mark code, as in `hints`, which end the page.
        phases: What each phase that occurs means.
        settings: Those of each run, as text by dotted key. A member lists those that it `changed`.
        opening: The member that is shown first, and any that stands beside it.
    """

    title: str
    summary: Words
    members: list[dict[str, Any]]
    settings: list[dict[str, str]]
    versions: list[dict[str, str]]
    explanation: list[Section] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    arms: dict[int, dict[str, Any]] = field(default_factory=dict)
    about: list[str] = field(default_factory=list)
    phases: dict[str, str] = field(default_factory=dict)
    has_shortcuts: bool = False
    conditions: dict[str, Any] | None = None
    opening: tuple[int, int | None] = (0, None)
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    def drawn(self) -> dict[str, Any]:
        """Return the part of the page that its scripts draw."""
        return {
            "members": self.members,
            "conditions": self.conditions,
            "settings": self.settings,
            "opening": self.opening,
            "arms": self.arms,
            "clear": CLEARANCE,
        }


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Choose items evenly. The last is always among them, and so is the first if there are two."""
    count = max(0, min(most, len(items)))
    places = np.linspace(len(items) - 1, 0, count).round().astype(int)
    return [items[place] for place in places[::-1]]


def thinned(steps: Sequence[int], most: int, favoured: Sequence[int]) -> list[int]:
    """Choose steps evenly. Up to half of them go to the favoured ones, which are boundaries."""
    inner_favoured = sorted(set(favoured) & set(steps[1:-1]))
    chosen = spread(inner_favoured, most // 2 - 1)
    others = [step for step in steps if step not in chosen]
    chosen += spread(others, most - len(chosen))
    return sorted(set(chosen))


def shortened(text: Any, most: int = 160) -> str:
    """Cut out the middle of a text that has over `most` characters."""
    text = str(text)
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} … {text[-most // 2 :]}"


def numbers(array: Any) -> Any:
    """Return nested lists, to three decimals. What is not finite is None."""
    values = np.asarray(array, float)
    rounded = values.clip(-999, 999).round(3).astype(object)
    rounded[~np.isfinite(values)] = None
    return rounded.tolist()


def _significant(line: xr.DataArray) -> list[float | None]:
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in line.values]


def by_head(array: xr.DataArray) -> Any:
    """Return nested lists over step, then every head of every layer, then any other axes."""
    values = array.transpose("step", "layer", "head", ...).values
    return numbers(values.reshape(len(values), -1, *values.shape[3:]))


def head_axes(results: xr.Dataset) -> list[list[int]]:
    """Return the layers and the heads that `by_head` runs over, which may be a selection."""
    return [results[dim].values.tolist() for dim in ("layer", "head")]


def course(
    curves: Lines,
    metrics: xr.Dataset,
    budget: int,
    results: Mapping[str, Lines] | None = None,
    favoured: Sequence[int] = (),
) -> dict[str, Any]:
    """Return one member's curves, other results and head scores, at as many steps as fit.

    Args:
        curves: The lines of its behaviour, which lie between 0 and 1.
        metrics: Its results through training, from which the steps and the scores are taken.
        budget: How many numbers it may take up.
        results: The lines of each further panel, by its title.
        favoured: Steps to keep before others.
    """
    results = results or {}
    result_lines = sum(len(lines) for lines in results.values())
    per_step = 1 + len(curves) + 2 * result_lines  # A result has twice the digits of a curve.
    scores = _head_scores(metrics)
    scores_per_step = len(scores) * scores.sizes.get("layer", 0) * scores.sizes.get("head", 0)
    if 2 * (per_step + scores_per_step) > budget:
        scores_per_step = 0
    most = min(_MOST_STEPS, budget // (per_step + scores_per_step))
    steps = thinned(metrics.step.values.tolist(), most, favoured)

    entry: dict[str, Any] = {"steps": steps, "curves": [], "results": []}
    for name, line in curves.items():
        entry["curves"].append([shortened(name), numbers(line.sel(step=steps))])
    for title, lines in results.items():
        panel = [
            [shortened(name), _significant(line.sel(step=steps))] for name, line in lines.items()
        ]
        entry["results"].append([shortened(title), panel])
    if scores_per_step:
        entry["headAxes"] = head_axes(scores)
        for score, values in scores.items():
            entry[str(score)] = by_head(values.sel(step=steps))
    return entry


def _head_scores(metrics: xr.Dataset) -> xr.Dataset:
    """Select the scores of the heads that a member has. It is empty if none were recorded."""
    has_scores = "positional" in metrics and "symbolic" in metrics
    if not has_scores or not {"layer", "head"} <= set(metrics.positional.dims):
        return xr.Dataset()
    scores = metrics[[name for name in _SCORES if name in metrics]]
    return scores.dropna("layer", how="all").dropna("head", how="all")


def head_maps(results: Lines, steps: Sequence[int], budget: int) -> list:
    """Return the results that are by layer and head, for as long as the budget lasts."""
    maps = []
    for title, values in results.items():
        if set(values.dims) != {"step", "layer", "head"}:
            continue
        shown = values.sel(step=steps)
        budget -= shown.size
        if budget >= 0:
            axes = head_axes(shown.to_dataset(name="map"))
            maps.append([shortened(title), axes, by_head(shown)])
    return maps


def planes(results: xr.Dataset) -> dict[str, Any]:
    """Return each head's scores by RoPE plane. Features that do not rotate count as one more."""
    angles = []
    parts = []
    if "plane_angle" in results and results.plane_angle.notnull().any():
        first = results.plane_angle.isel(step=0, missing_dims="ignore")
        angles += [f"{angle:.2g}" for angle in first.values]
        parts.append("plane")
    if "unrotated_share" in results and results.unrotated_share.notnull().any():
        angles.append("none")
        parts.append("unrotated")
    if not parts:
        return {}
    entry = {"angles": angles}
    for score in ("positional", "symbolic", "share"):
        arrays = [results[f"{part}_{score}"].drop_vars("plane", errors="ignore") for part in parts]
        joined = xr.concat(arrays, "plane", coords="minimal", compat="override")
        entry[score] = by_head(joined)
    return entry
