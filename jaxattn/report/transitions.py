"""Transition step against the swept setting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.timeline import Timeline, describe_settings, describe_value, short_key
from jaxattn.report.checks import timeline_list
from jaxattn.report.style import colour, escape_math, figure_of, legend, prepare_axes


def plot_transitions(timelines: Sequence[Timeline], ax: Axes | None = None) -> Figure:
    """Plot the step at which each member of a sweep learns the task, against the swept settings.

    A dot marks where a member turns systematic, and a square where its heuristic phase ends. A
    member that never turns is a triangle at its last step, and one that diverges is a cross.
    Settings with several seeds have a bar at their median. Those with one have a line for the
    interval that comes from resampling the evaluation examples.

    Args:
        timelines: The members' timelines, from `run.phases()`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    ax, conditions = prepare_axes(ax), by_condition(timeline_list(timelines))
    places = _place_conditions(ax, [settings for settings, _ in conditions])
    labels_in_legend: set[str] = set()

    def mark(x: float, y: float | None, label: str, marker: str, **style: Any) -> None:
        if y is not None:
            legend_label = None if label in labels_in_legend else label
            ax.plot(x, y, marker, label=legend_label, clip_on=False, **style)
            labels_in_legend.add(label)

    for x, (_, members) in zip(places, conditions, strict=True):
        is_one_seed = len(members) == 1
        faint = {"alpha": 1 if is_one_seed else 0.5}
        for member in members:
            mark(x, member.heuristic_end, "heuristic phase ends", "s", color=colour(1), **faint)
            mark(x, member.transition_step, "turns systematic", "o", color=colour(0), **faint)
            if member.outcome == "diverged":
                mark(x, member.diverged_step, "diverged", "x", color="black")
            elif member.transition_step is None:
                mark(x, member.last_step, "not by then", "^", color=colour(0), mfc="white", ms=8)
            elif is_one_seed and (interval := member.phases[-1].start_interval):
                ax.vlines(x, *interval, color=colour(0))
        if not is_one_seed and np.isfinite(median := summarise(members)["median"]):
            mark(x, median, "median of seeds", "_", color="black", ms=16, mew=2)
    ax.set(ylim=(0, None), ylabel="step")
    legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure_of(ax)


def _place_conditions(ax: Axes, conditions: Sequence[dict[str, Any]]) -> Sequence[float]:
    """Return each condition's x: its value if one number is swept, and its index otherwise."""
    keys = list(dict.fromkeys(key for settings in conditions for key in settings))
    values = [settings.get(keys[0]) for settings in conditions] if len(keys) == 1 else []
    places: Any = range(len(conditions))
    if values and all(type(value) in (int, float) for value in values):
        places = values
        if min(places) > 0 and max(places) / min(places) >= 50:
            ax.set_xscale("log")
            ax.minorticks_off()
    else:
        ax.set_xlim(-0.5, len(conditions) - 0.5)
    labels = list(map(describe_value, values)) or list(map(describe_settings, conditions))
    crowded = sum(map(len, labels)) > 70
    slant: Any = {"rotation": 40, "ha": "right"} if crowded else {}
    ax.set_xticks(places, list(map(escape_math, labels)), **slant)
    ax.set_xlabel(escape_math(short_key(keys[0])) if values else "")
    return places
