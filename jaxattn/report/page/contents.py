"""What a page holds, as plain data, and the limits that keep it small."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xarray as xr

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


class Link(NamedTuple):
    """Words that lead to a view of the page, such as `{"member": 2, "step": 900}`."""

    text: str
    view: dict[str, Any]


@dataclass
class Page:
    """The scripts read what `drawn` gives, and name each of its keys where they draw it.

    Attributes:
        summary: The answer, in words and links.
        about: Paragraphs on the task. Backticks mark code, as in `hints`, which end the page.
        phases: What each phase that occurs means.
        settings: Those of each run, as text by dotted key. A member lists those that it `changed`.
        opening: The member that is shown first, and any that stands beside it.
    """

    title: str
    summary: list[str | Link]
    members: list[dict[str, Any]]
    settings: list[dict[str, str]]
    versions: list[dict[str, str]]
    about: list[str] = field(default_factory=list)
    phases: dict[str, str] = field(default_factory=dict)
    has_shortcuts: bool = False
    conditions: dict[str, Any] | None = None
    opening: tuple[int, int | None] = (0, None)
    notes: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)

    def drawn(self) -> dict[str, Any]:
        names = "members", "conditions", "settings", "opening"
        return {name: getattr(self, name) for name in names} | {"clear": CLEARANCE}


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly chosen. The last is always among them, and so is the first if there are two."""
    places = np.linspace(len(items) - 1, 0, max(0, min(most, len(items)))).round().astype(int)
    return [items[place] for place in places[::-1]]


def thinned(steps: Sequence[int], most: int, favoured: Sequence[int]) -> list[int]:
    """Evenly chosen steps. Up to half of them go to the favoured ones, which are boundaries."""
    first = spread(sorted(set(favoured) & set(steps[1:-1])), most // 2 - 1)
    return sorted({*first, *spread([s for s in steps if s not in first], most - len(first))})


def shortened(text: Any, most: int = 160) -> str:
    text = str(text)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def numbers(array: Any) -> Any:
    """Nested lists, to three decimals. What is not finite is None."""
    values = np.asarray(array, float)
    rounded = values.clip(-999, 999).round(3).astype(object)
    rounded[~np.isfinite(values)] = None
    return rounded.tolist()


def _significant(line: xr.DataArray) -> list[float | None]:
    return [float(f"{value:.4g}") if np.isfinite(value) else None for value in line.values]


def by_head(array: xr.DataArray) -> Any:
    """Over step, then every head of every layer, then any other axes."""
    values = array.transpose("step", "layer", "head", ...).values
    return numbers(values.reshape(len(values), -1, *values.shape[3:]))


def head_axes(results: xr.Dataset) -> list[list[int]]:
    """The layers and the heads that `by_head` runs over, which may be a selection."""
    return [results[dim].values.tolist() for dim in ("layer", "head")]


def course(
    curves: Lines,
    own: xr.Dataset,
    budget: int,
    results: Mapping[str, Lines] | None = None,
    favoured: Sequence[int] = (),
) -> dict[str, Any]:
    """One member's curves, other results and head scores, at as many steps as the budget allows."""
    results = results or {}
    lines = 1 + len(curves) + 2 * sum(map(len, results.values()))  # Those have more digits.
    scores = [name for name in _SCORES if name in own]
    is_by_head = scores[:2] == list(_SCORES[:2]) and {"layer", "head"} <= set(own.positional.dims)
    heads = own[scores].dropna("layer", how="all").dropna("head", how="all") if is_by_head else None
    count = heads.sizes["layer"] * heads.sizes["head"] if heads is not None else 0
    if 2 * (len(scores) * count + lines) > budget:
        count = 0
    most = min(_MOST_STEPS, budget // (len(scores) * count + lines))
    steps = thinned(own.step.values.tolist(), most, favoured)

    def drawn(named: Lines, rounded: Callable[[Any], Any]) -> list:
        return [[shortened(name), rounded(line.sel(step=steps))] for name, line in named.items()]

    found = {
        "steps": steps,
        "curves": drawn(curves, numbers),
        "results": [[shortened(name), drawn(one, _significant)] for name, one in results.items()],
    }
    if heads is not None and count:
        found["headAxes"] = head_axes(heads)
        found |= {name: by_head(heads[name].sel(step=steps)) for name in scores}
    return found


def head_maps(named: Lines, steps: Sequence[int], budget: int) -> list:
    """Those of the results that are by layer and head, for as long as the budget lasts."""
    maps = []
    for title, values in named.items():
        if set(values.dims) == {"step", "layer", "head"}:
            shown = values.sel(step=steps)
            budget = budget - shown.size
            if budget >= 0:
                maps.append(
                    [shortened(title), head_axes(shown.to_dataset(name="map")), by_head(shown)]
                )
    return maps


def planes(results: xr.Dataset) -> dict[str, Any]:
    """Each head's scores by frequency, from the probe `plane_scores`. Unrotated is angle 0."""
    rotated = "plane_angle" in results and bool(results.plane_angle.notnull().any())
    unrotated = "unrotated_share" in results and bool(results.unrotated_share.notnull().any())
    angles = []
    parts = []
    if rotated:
        first = results.plane_angle.isel(step=0, missing_dims="ignore").values
        angles = [f"{angle:.2g}" for angle in first]
        parts = ["plane"]
    if unrotated:
        angles = [*angles, "none"]
        parts = [*parts, "unrotated"]

    def joined(score: str) -> Any:
        each = (results[f"{part}_{score}"].drop_vars("plane", errors="ignore") for part in parts)
        return by_head(xr.concat(each, "plane", coords="minimal", compat="override"))

    scores = ("positional", "symbolic", "share")
    return {"angles": angles} | {score: joined(score) for score in scores} if parts else {}
