"""Transition step against the swept setting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.compare import by_condition, summarise
from jaxattn.analysis.timeline import Timeline, describe_settings, describe_value, short_key
from jaxattn.report.checks import require_choice, timeline_list
from jaxattn.report.colours import CONTROL_COLOUR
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
    """Plot the transition step against the strength of an intervention, beside its placebos.

    Each combination of the other swept settings, such as the offset at which a bias aims, has a
    line through the medians of its seeds. Bars are the intervals of `run.transitions`, and faint
    dots are single seeds. A triangle marks what lies beyond the last step. The grey line is the
    control, at a dose of 0.

    Args:
        timelines: The members' timelines, from `run.phases()`.
        dose: The swept number to put on the x axis, such as `train.steering.0.strength`.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    conditions = by_condition(timeline_list(timelines))
    require_choice(dose, _swept_numbers([settings for settings, _ in conditions]), "swept number")
    ax = prepare_axes(ax)
    conditions.sort(key=lambda condition: condition[0][dose])
    doses = sorted({settings[dose] for settings, _ in conditions})
    arms: dict[str, dict[float, list[Timeline]]] = {}
    for settings, members in conditions:
        other_settings = {key: value for key, value in settings.items() if key != dose}
        arm = arms.setdefault(describe_settings(other_settings), {})
        arm[settings[dose]] = members

    for index, (label, arm) in enumerate(arms.items()):
        shift = 0.08 * (index - (len(arms) - 1) / 2)
        places = []
        medians = []
        for strength, members in arm.items():
            x = doses.index(strength) + shift
            places.append(x)
            medians.append(summarise(members)["median"])
            _draw_seeds(ax, x, members, colour(index), is_control=strength == 0)
        ax.plot(places, medians, "o-", color=colour(index), label=escape_math(label))
    ax.set_xticks(range(len(doses)), [describe_value(strength) for strength in doses])
    ax.set(xlabel=escape_math(short_key(dose)), ylabel="transition step", ylim=(0, None))
    legend(ax)
    return figure_of(ax)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # Not a bool.


def _swept_numbers(conditions: Sequence[dict[str, Any]]) -> set[str]:
    """Return the keys of the settings that are a number in every condition."""
    keys = {key for settings in conditions for key in settings}
    return {key for key in keys if all(_is_number(settings.get(key)) for settings in conditions)}


def _draw_seeds(
    ax: Axes, x: float, members: Sequence[Timeline], shade: str, is_control: bool
) -> None:
    """Draw one condition's transition steps, and the interval of their median."""
    summary = summarise(members)
    last = max(member.last_step or 0 for member in members)
    steps = [
        np.inf if member.transition_step is None else member.transition_step for member in members
    ]
    ax.plot([x] * len(steps), steps, ".", color=shade, alpha=0.4)
    ax.vlines(x, min(summary["low"], last), min(summary["high"], last), color=shade, lw=1)
    if not np.isfinite(steps).all():
        fill = shade if np.isinf(summary["median"]) else "white"
        ax.plot(x, last, "^", color=shade, mfc=fill, clip_on=False)
    if is_control:
        ax.axhline(min(summary["median"], last), color=CONTROL_COLOUR, ls="--", lw=0.8)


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
