"""Figures. Each takes labelled results and optional axes, and returns the Matplotlib figure."""

from jaxattn.report.dynamics import plot_behaviour, plot_head_paths, plot_head_scores
from jaxattn.report.overview import plot_overview
from jaxattn.report.transitions import plot_transitions

__all__ = [
    "plot_behaviour",
    "plot_head_paths",
    "plot_head_scores",
    "plot_overview",
    "plot_transitions",
]
