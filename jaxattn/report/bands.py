"""What lies behind a member's curves: its phases, and when its training is changed."""

from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from jaxattn.analysis.timeline import Timeline
from jaxattn.report.colours import PHASE_COLOURS
from jaxattn.report.style import colour, escape_math, figure_of, step_axis

_BAR_POINTS = 3.5


def draw_phases(ax: Axes, timeline: Timeline, in_legend: bool = True) -> None:
    """Shade a member's phases, and mark its divergence and its interventions."""
    names = set()
    for phase in timeline.phases:
        label = phase.name if in_legend and phase.name not in names else None
        ax.axvspan(phase.start, phase.end, color=PHASE_COLOURS[phase.name], lw=0, label=label)
        names.add(phase.name)
    for before, after in pairwise(timeline.phases):
        if before.name == after.name:  # One shortcut gives way to another.
            ax.axvline(after.start, color="white", lw=1.5)
    if timeline.diverged_step is not None:
        ax.axvline(timeline.diverged_step, color=colour(1), linestyle=":", label="diverged")
    draw_interventions(ax, timeline, in_legend)
    if timeline.phases:
        step_axis(ax, timeline.first_step, timeline.last_step or 0)


def draw_interventions(ax: Axes, timeline: Timeline, in_legend: bool = True) -> None:
    """Draw a bar above the axes for each intervention. Those that do not overlap share a row."""
    row_ends: list[int] = []
    for index, intervention in enumerate(timeline.interventions):
        free_rows = [row for row, end in enumerate(row_ends) if end <= intervention.start]
        if free_rows:
            row = free_rows[0]
            row_ends[row] = intervention.end
        else:
            row = len(row_ends)
            row_ends.append(intervention.end)
        height = _BAR_POINTS * (row + 0.7)
        above_axes = offset_copy(ax.get_xaxis_transform(), figure_of(ax), y=height, units="points")
        ax.plot(
            [intervention.start, intervention.end],
            [1, 1],
            transform=above_axes,
            color=colour(index + 3),
            linewidth=_BAR_POINTS - 0.5,
            solid_capstyle="butt",
            clip_on=False,
            scaley=False,
            label=escape_math(intervention.name) if in_legend else None,
        )
    if row_ends and ax.get_title():
        pad = 6 + _BAR_POINTS * len(row_ends)
        ax.set_title(ax.get_title(), size=ax.title.get_fontsize(), pad=pad)
