"""The HTML report of a run, and Matplotlib figures of results.

Each `plot_` function returns a figure, and can draw into axes that you give it. Results may be
xarray objects, such as `run.metrics` or what `run.replay` returns. A figure that shows one model
also takes what a probe returns when it is called directly, as `probe(model, task, examples)`.
"""

import importlib
from typing import TYPE_CHECKING, Any

# The page needs no Matplotlib, and the figures no JAX, so each name loads on first use.
_EXPORTS = {
    "arms": ["plot_comparison", "plot_decided", "plot_experiment"],
    "circuits": ["plot_circuit", "plot_edges"],
    "curves": ["plot_curves", "plot_scales", "plot_strata"],
    "dynamics": [
        "plot_behaviour",
        "plot_head_paths",
        "plot_head_scores",
        "plot_result",
        "plot_strategies",
    ],
    "heads": ["plot_frequencies", "plot_head_plane", "plot_scores"],
    "influence": ["plot_influence"],
    "maps": ["plot_map", "plot_subspace"],
    "overview": ["plot_overview"],
    "page": ["write_report"],
    "planes": ["plot_plane_scores", "plot_queries_and_keys"],
    "style": ["panels", "save_figure"],
    "transitions": ["plot_doses", "plot_transitions"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from jaxattn.report.arms import plot_comparison as plot_comparison
    from jaxattn.report.arms import plot_decided as plot_decided
    from jaxattn.report.arms import plot_experiment as plot_experiment
    from jaxattn.report.circuits import plot_circuit as plot_circuit
    from jaxattn.report.circuits import plot_edges as plot_edges
    from jaxattn.report.curves import plot_curves as plot_curves
    from jaxattn.report.curves import plot_scales as plot_scales
    from jaxattn.report.curves import plot_strata as plot_strata
    from jaxattn.report.dynamics import plot_behaviour as plot_behaviour
    from jaxattn.report.dynamics import plot_head_paths as plot_head_paths
    from jaxattn.report.dynamics import plot_head_scores as plot_head_scores
    from jaxattn.report.dynamics import plot_result as plot_result
    from jaxattn.report.dynamics import plot_strategies as plot_strategies
    from jaxattn.report.heads import plot_frequencies as plot_frequencies
    from jaxattn.report.heads import plot_head_plane as plot_head_plane
    from jaxattn.report.heads import plot_scores as plot_scores
    from jaxattn.report.influence import plot_influence as plot_influence
    from jaxattn.report.maps import plot_map as plot_map
    from jaxattn.report.maps import plot_subspace as plot_subspace
    from jaxattn.report.overview import plot_overview as plot_overview
    from jaxattn.report.page import write_report as write_report
    from jaxattn.report.planes import plot_plane_scores as plot_plane_scores
    from jaxattn.report.planes import plot_queries_and_keys as plot_queries_and_keys
    from jaxattn.report.style import panels as panels
    from jaxattn.report.style import save_figure as save_figure
    from jaxattn.report.transitions import plot_doses as plot_doses
    from jaxattn.report.transitions import plot_transitions as plot_transitions


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    module = importlib.import_module(f"{__name__}.{_HOMES[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
