"""RoPE planes: their scores through training, and the queries and keys that lie in them."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxattn.errors import InputError
from jaxattn.report import checks
from jaxattn.report.style import as_words, colour, figure_of, legend, prepare_axes


def plot_plane_scores(scores: xr.DataArray, ax: Axes | None = None) -> Figure:
    """Plot one head's score in each RoPE plane through training, as a map over plane and step.

    For a single model, use `plot_frequencies`.

    Args:
        scores: One variable of a replay of `plane_scores`, such as `plane_symbolic`, with one
            member, layer and head selected.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    checks.require_steps(scores)
    scores = checks.array_of_numbers(scores, "scores")
    scores = checks.only_axes(scores, "plane", "step").dropna("step", how="all")
    checks.require_values(scores)
    ax = prepare_axes(ax)
    # A plane that was selected out stays blank, or its neighbours would spread over its row.
    every_plane = range(int(scores.plane.min()), int(scores.plane.max()) + 1)
    scores = scores.reindex(plane=every_plane)
    least = -1 if (scores < 0).any() else 0
    mesh = ax.pcolormesh(scores.step, scores.plane, scores, vmin=least, vmax=1, shading="nearest")
    figure_of(ax).colorbar(mesh, ax=ax, label=as_words(scores.name))
    ax.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    ax.set(xlabel="step", ylabel="plane", xlim=(scores.step[0], scores.step[-1]))
    return figure_of(ax)


def plot_queries_and_keys(
    vectors: xr.Dataset | checks.ProbeResults, answer_key: int | None = None, ax: Axes | None = None
) -> Figure:
    """Plot one example's rotated query and keys in one RoPE plane of one head.

    The keys before the query are dots, coloured by position, and the query is a direction. The key
    that lies furthest along that direction gets the top logit from this plane.

    Args:
        vectors: Results of the `QueriesAndKeys` probe, called directly or replayed. If they hold
            several members, steps, examples, layers, heads or planes, select one of each first.
        answer_key: The position of a key to ring, such as the one that holds the answer.
        ax: The axes to draw in. By default a new figure is made.

    Returns:
        The figure.
    """
    vectors = checks.select_variables(vectors, ["rotated_query", "rotated_key"], "queries_and_keys")
    vectors = checks.only_axes(vectors, "key", "axis")
    if vectors.sizes["key"] < 2 or vectors.sizes["axis"] != 2:
        raise InputError("This figure needs both axes of two keys or more. Leave those unselected.")
    # A member whose inputs are shorter than another's is padded with NaN.
    vectors = vectors.dropna("key", subset=["rotated_key"])
    checks.require_values(vectors.rotated_key[:-1])
    if answer_key is not None:
        checks.require_label(vectors, "key", answer_key)
    ax = prepare_axes(ax, (4.2, 3.4))
    keys = vectors.rotated_key.values
    query = vectors.rotated_query.values
    radius = 1.15 * np.linalg.norm(keys[:-1], axis=1).max()
    dots = ax.scatter(keys[:-1, 0], keys[:-1, 1], c=vectors.key[:-1], s=22, label="keys")
    figure_of(ax).colorbar(dots, ax=ax, label="key position")
    if answer_key is not None:
        x, y = vectors.rotated_key.sel(key=answer_key).values
        ax.plot(x, y, "o", mfc="none", mec=colour(1), ms=11, label="the answer's key")
    tip = query * radius / (np.linalg.norm(query) or 1)
    ax.plot([0, tip[0]], [0, tip[1]], color="black", label="query")
    ax.set(xlim=(-radius, radius), ylim=(-radius, radius), aspect="equal")
    legend(ax, loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, columnspacing=0.8)
    return figure_of(ax)
