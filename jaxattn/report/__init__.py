"""Figures. Each takes labelled results and optional axes, and returns the Matplotlib figure."""

from jaxattn.report.curves import plot_curves, plot_strata
from jaxattn.report.dynamics import plot_behaviour, plot_head_paths, plot_head_scores
from jaxattn.report.overview import plot_overview
from jaxattn.report.planes import plot_plane_scores, plot_queries_and_keys
from jaxattn.report.style import panels, save_figure
from jaxattn.report.transitions import plot_transitions

__all__ = [
    "panels",
    "plot_behaviour",
    "plot_curves",
    "plot_head_paths",
    "plot_head_scores",
    "plot_overview",
    "plot_plane_scores",
    "plot_queries_and_keys",
    "plot_strata",
    "plot_transitions",
    "save_figure",
]
