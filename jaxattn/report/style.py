"""What the figures have in common."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.errors import InputError
from jaxattn.report.checks import require
from jaxattn.report.colours import COLOURS
from jaxattn.runtime.files import atomically
from jaxattn.runtime.paths import local_path

_FORMATS = (".png", ".svg", ".pdf")


class NotebookFigure(Figure):
    """A figure that shows itself in a notebook without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def escape_math(text: Any) -> str:
    """Escape dollar signs, between which Matplotlib would read text as mathematics."""
    return str(text).replace("$", r"\$")


def as_words(name: Any) -> str:
    """Turn a name such as `answer_position` into the text of a label."""
    return escape_math(name).replace("_", " ")


def prepare_axes(ax: Axes | None, size: tuple[float, float] = (4.5, 3.2)) -> Axes:
    """Style the given axes, or new ones of this size in a figure that pyplot does not manage."""
    if ax is None:
        ax = NotebookFigure(figsize=size, layout="constrained").add_subplot()
    require(ax, Axes, "ax")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def legend(ax: Axes, **placement: Any) -> None:
    """Add a legend, unless nothing in the axes has a label."""
    handles, _ = ax.get_legend_handles_labels()
    if handles:
        ax.legend(frameon=False, fontsize="small", **placement)


def remove_legend(ax: Axes) -> None:
    existing = ax.get_legend()
    if existing:
        existing.remove()


def step_axis(ax: Axes, first: int, last: int) -> None:
    """Label the x axis as steps. It is logarithmic for a long run, whose early phases are short."""
    if first == 0 and last > 100:
        ax.set_xscale("symlog", linthresh=10, linscale=0.3)
        ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.set(xlim=(first, max(last, first + 1)), xlabel="step")


def panels(rows: int, columns: int) -> tuple[Figure, Any]:
    """Make a figure with a grid of axes, to draw several plots side by side.

    The figure is not managed by pyplot, so it does not need to be closed.

    Args:
        rows: The number of rows of axes.
        columns: The number of columns of axes.

    Returns:
        The figure and its axes. As from `Figure.subplots`, those are one `Axes` for a single panel,
        a vector for one row or column, and a matrix otherwise.
    """
    if not all(isinstance(count, int | np.integer) and count > 0 for count in (rows, columns)):
        raise InputError(f"panels needs 1 or more rows and columns, not {rows!r} and {columns!r}.")
    figure = NotebookFigure(figsize=(4.2 * columns, 3.3 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns)


def save_figure(figure: Figure, path: str | os.PathLike) -> list[Path]:
    """Write a figure to a file, or to one in each of three formats.

    Args:
        figure: A Matplotlib figure, such as any `plot_` function returns.
        path: Where to write it. If its suffix names a format that Matplotlib knows, only that file
            is written. Otherwise `.png`, `.svg` and `.pdf` are each added to it.

    Returns:
        The paths of the files that were written.
    """
    path = local_path(path)
    if not isinstance(figure, Figure) or not path.name:
        raise InputError("save_figure needs a Matplotlib figure, and then the name of a file.")
    if path.suffix[1:].lower() in figure.canvas.get_supported_filetypes():
        paths = [path]
    else:
        paths = [path.with_name(path.name + suffix) for suffix in _FORMATS]
    engine = figure.get_layout_engine()
    try:
        if engine:  # Once for all formats. `savefig` would also draw the figure twice.
            engine.execute(figure)
            figure.set_layout_engine(None)
        for target in paths:
            with atomically(target) as scratch:
                figure.savefig(scratch, dpi=150)
    finally:
        figure.set_layout_engine(engine)
    return paths


def grid(axes: Any, rows: int, columns: int, more: int = 0) -> tuple[np.ndarray, list[Axes]]:
    """Arrange the user's axes in a grid of this shape, and return it and the `more` after it."""
    if not isinstance(axes, Sequence | np.ndarray | np.flatiter):
        raise InputError(f"axes must be several, as from panels, not one {type(axes).__name__}.")
    cells = np.array(axes, object).ravel()
    count = rows * columns
    for cell in cells:
        require(cell, Axes, "Each of axes", "an Axes, as after `figure, axes = panels(2, 3)`")
    if len(cells) != count + more:
        needs = f"{rows} rows of {columns} axes"
        if more:
            needs += f" and {more} more"
        raise InputError(f"This figure needs {needs}, not {len(cells)}.")
    return cells[:count].reshape(rows, columns), list(cells[count:])


def score_limits(ax: Axes) -> tuple[float, float]:
    """Scores run from 0 to 1, and from -1 where attention weights can be negative."""
    is_signed = min(ax.dataLim.x0, ax.dataLim.y0) < -0.03
    return (-1.04 if is_signed else -0.03), 1.04
