"""Transition step against the swept setting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.arms.differences import compare_transitions
from jaxattn.analysis.arms.pairs import match_up
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.setting_names import describe_settings, describe_value, short_key
from jaxattn.analysis.timeline import Timeline
from jaxattn.report.arms import draw_intervals, draw_pairs
from jaxattn.report.checks import only_axes, require_choice, timeline_list
from jaxattn.report.colours import CONTROL_COLOUR
from jaxattn.report.style import colour, escape_math, figure_of, legend, prepare_axes

_DRAWN = ["delay", "low", "high", "delay_by_pair", "censored_by_pair"]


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
    ax = prepare_axes(ax)
    conditions = by_condition(timeline_list(timelines))
    places = _place_conditions(ax, [settings for settings, _ in conditions])
    labels_in_legend: set[str] = set()

    def mark(x: float, y: float | None, label: str, marker: str, **style: Any) -> None:
        if y is not None:
            legend_label = None if label in labels_in_legend else label
            ax.plot(x, y, marker, label=legend_label, clip_on=False, **style)
            labels_in_legend.add(label)

    for x, (_, members) in zip(places, conditions, strict=True):
        is_one_seed = len(members) == 1
        alpha = 1 if is_one_seed else 0.5
        for member in members:
            mark(x, member.heuristic_end, "heuristic phase ends", "s", color=colour(1), alpha=alpha)
            mark(x, member.transition_step, "turns systematic", "o", color=colour(0), alpha=alpha)
            if member.outcome == "diverged":
                mark(x, member.diverged_step, "diverged", "x", color="black")
            elif member.transition_step is None:
                mark(x, member.last_step, "not by then", "^", color=colour(0), mfc="white", ms=8)
            elif is_one_seed and member.phases[-1].start_interval:
                low, high = member.phases[-1].start_interval
                ax.vlines(x, low, high, color=colour(0))
        if is_one_seed:
            continue
        median = summarise(members)["median"]
        if np.isfinite(median):
            mark(x, median, "median of seeds", "_", color="black", ms=16, mew=2)
    ax.set(ylim=(0, None), ylabel="step")
    legend(ax, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure_of(ax)


def plot_doses(timelines: Sequence[Timeline], dose: str, ax: Axes | None = None) -> Figure:
    """Plot the delay of the transition against the strength of an intervention.

    Each combination of the other swept settings, such as the offset at which a bias aims, has a
    line. Squares and bars are the means and intervals of `run.compare`, and dots are single seeds,
    each against its own control: the dose nearest to 0. A triangle marks one that never turns.

    Args:
        timelines: The members' timelines, from `run.phases()`.
        dose: The swept number to put on the x axis, such as `train.steering.0.strength`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    timelines = timeline_list(timelines)
    require_choice(dose, _swept_numbers([one.settings for one in timelines]), "swept number")
    doses = sorted({timeline.settings[dose] for timeline in timelines})
    control = {dose: min(doses, key=abs)}
    table = only_axes(compare_transitions(timelines, control)[_DRAWN], "arm", "pair")
    lines: dict[str, dict[int, str]] = {}  # The arm at each place, by the other settings.
    for match in match_up(timelines, control)[0]:
        settings = {key: value for key, value in match.varied.items() if key != dose}
        place = doses.index(match.member.settings[dose])
        lines.setdefault(describe_settings(settings), {})[place] = match.arm

    ax = prepare_axes(ax)
    ax.axhline(0, color=CONTROL_COLOUR, ls="--", lw=0.8)
    drawn = []
    for index, (label, arms) in enumerate(lines.items()):
        own = table.sel(arm=[arms[place] for place in sorted(arms)])
        places = np.array(sorted(arms)) + 0.16 * (index - (len(lines) - 1) / 2)
        ax.plot(places, own.delay, color=colour(index), label=escape_math(label))
        beside = np.broadcast_to(places[:, None] - 0.06, own.delay_by_pair.shape)
        draw_pairs(ax, beside, own.delay_by_pair, own.censored_by_pair, colour(index))
        drawn.append((places, own))
    for index, (places, own) in enumerate(drawn):
        draw_intervals(ax, places, own.delay, own, colour(index))
    ax.set_xticks(range(len(doses)), [describe_value(strength) for strength in doses])
    ax.set(xlabel=escape_math(short_key(dose)), ylabel="delay of the transition, in steps")
    legend(ax)
    return figure_of(ax)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # Not a bool.


def _swept_numbers(conditions: Sequence[dict[str, Any]]) -> set[str]:
    """Return the keys of the settings that are a number in every condition."""
    keys = {key for settings in conditions for key in settings}
    return {key for key in keys if all(_is_number(settings.get(key)) for settings in conditions)}


def _place_conditions(ax: Axes, conditions: Sequence[dict[str, Any]]) -> Sequence[float]:
    """Return each condition's x: its value if one number is swept, and its index otherwise."""
    keys = list(dict.fromkeys(key for settings in conditions for key in settings))
    values: list[Any] = []
    if len(keys) == 1:
        values = [settings.get(keys[0]) for settings in conditions]
        labels = [describe_value(value) for value in values]
        ax.set_xlabel(escape_math(short_key(keys[0])))
    else:
        labels = [describe_settings(settings) for settings in conditions]
        ax.set_xlabel("")

    places: Sequence[float]
    if values and all(_is_number(value) for value in values):
        places = values
        if min(places) > 0 and max(places) / min(places) >= 50:
            ax.set_xscale("log")
            ax.minorticks_off()
    else:
        places = range(len(conditions))
        ax.set_xlim(-0.5, len(conditions) - 0.5)
    is_crowded = sum(len(label) for label in labels) > 70
    slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if is_crowded else {}
    ax.set_xticks(places, [escape_math(label) for label in labels], **slant)
    return places
