"""The HTML report of a run, and Matplotlib figures of results.

Each `plot_` function returns a figure, and can draw into axes that you give it. Results may be
xarray objects, such as `run.metrics` or what `run.replay` returns. A figure that shows one model
also takes what a probe returns when it is called directly, as `probe(model, task, examples)`.
"""

from jaxattn.report.circuits import plot_circuit, plot_edges
from jaxattn.report.curves import plot_curves, plot_scales, plot_strata
from jaxattn.report.dynamics import plot_behaviour, plot_head_paths, plot_head_scores, plot_result
from jaxattn.report.heads import plot_frequencies, plot_head_plane, plot_scores
from jaxattn.report.maps import plot_map, plot_subspace
from jaxattn.report.overview import plot_overview
from jaxattn.report.page import write_report
from jaxattn.report.planes import plot_plane_scores, plot_queries_and_keys
from jaxattn.report.style import panels, save_figure
from jaxattn.report.transitions import plot_doses, plot_transitions

__all__ = [
    "panels",
    "plot_behaviour",
    "plot_circuit",
    "plot_curves",
    "plot_doses",
    "plot_edges",
    "plot_frequencies",
    "plot_head_paths",
    "plot_head_plane",
    "plot_head_scores",
    "plot_map",
    "plot_overview",
    "plot_plane_scores",
    "plot_queries_and_keys",
    "plot_result",
    "plot_scales",
    "plot_scores",
    "plot_strata",
    "plot_subspace",
    "plot_transitions",
    "save_figure",
    "write_report",
]
