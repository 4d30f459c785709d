"""Transition step against the swept setting."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.analysis.seeds import by_condition, summarise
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
        faint = {"alpha": 1 if is_one_seed else 0.5}
        for member in members:
            mark(x, member.heuristic_end, "heuristic phase ends", "s", color=colour(1), **faint)
            mark(x, member.transition_step, "turns systematic", "o", color=colour(0), **faint)
            if member.outcome == "diverged":
                mark(x, member.diverged_step, "diverged", "x", color="black")
            elif member.transition_step is None:
                mark(x, member.last_step, "not by then", "^", color=colour(0), mfc="white", ms=8)
            elif is_one_seed:
                interval = member.phases[-1].start_interval
                if interval:
                    ax.vlines(x, *interval, color=colour(0))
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
    numbers = [{k for k, v in one.items() if type(v) in (int, float)} for one, _ in conditions]
    require_choice(dose, set.intersection(*numbers) if numbers else (), "swept number")
    ax = prepare_axes(ax)
    doses = sorted({settings[dose] for settings, _ in conditions})
    arms: dict[str, dict[int, list[Timeline]]] = {}
    for settings, members in sorted(conditions, key=lambda condition: condition[0][dose]):
        rest = describe_settings({key: settings[key] for key in settings if key != dose})
        arms.setdefault(rest, {})[doses.index(settings[dose])] = members
    for index, (label, arm) in enumerate(arms.items()):
        shift = 0.08 * (index - (len(arms) - 1) / 2)
        shade = colour(index)
        medians = []
        for place, members in arm.items():
            x = place + shift
            found = summarise(members)
            last = max(member.last_step or 0 for member in members)
            steps = [np.inf if m.transition_step is None else m.transition_step for m in members]
            ax.plot([x] * len(steps), steps, ".", color=shade, alpha=0.4)
            ax.vlines(x, min(found["low"], last), min(found["high"], last), color=shade, lw=1)
            if not np.isfinite(steps).all():
                fill = shade if np.isinf(found["median"]) else "white"
                ax.plot(x, last, "^", color=shade, mfc=fill, clip_on=False)
            if doses[place] == 0:
                ax.axhline(min(found["median"], last), color=CONTROL_COLOUR, ls="--", lw=0.8)
            medians.append(found["median"])
        ax.plot(np.add(list(arm), shift), medians, "o-", color=shade, label=escape_math(label))
    ax.set_xticks(range(len(doses)), list(map(describe_value, doses)))
    ax.set(xlabel=escape_math(short_key(dose)), ylabel="transition step", ylim=(0, None))
    legend(ax)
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
