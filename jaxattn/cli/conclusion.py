"""What a command draws, writes and prints once it has trained."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxattn.cli.working import working
from jaxattn.runtime.helper_process import Helper
from jaxattn.store.manifest import ARM

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.analysis.timeline import Timeline
    from jaxattn.runs.records import Records
    from jaxattn.runs.run import Run

_FOR_DRAWING = __name__, "jaxattn.runs.records", "jaxattn.report.overview"
_BACKEND = "matplotlib.backends.backend_agg"


class Conclusion:
    """Make one before training. Matplotlib takes seconds to load and to draw, so a helper does."""

    def __init__(self) -> None:
        is_loaded = "matplotlib" in sys.modules
        self._helper = None if is_loaded else Helper(*_FOR_DRAWING, _BACKEND)

    def show(self, run: "Run", summary: dict[str, Any], report: bool, as_json: bool) -> None:
        from jaxattn.runtime.workers import in_parallel

        timelines = run.phases()
        comparison = run.compare() if ARM in run.members[0] else None

        def draw() -> list[Path]:
            arguments = run._records, list(timelines), comparison
            return self._helper.call(_draw, *arguments) if self._helper else _draw(*arguments)

        def write() -> str | None:
            from jaxattn.report import write_report

            path = run.path / "report.html"
            return str(write_report(run, path, progress=True)) if report else None

        with working():
            jobs: list[Any] = [draw, write]
            paths, page = in_parallel(lambda job, _: job(), jobs)
        if as_json:
            print(json.dumps(summary | {"figures": list(map(str, paths)), "report": page}))
            return
        from jaxattn.cli.ending import next_command, print_finding
        from jaxattn.cli.experiment_tables import print_comparison

        if comparison is None:
            print_finding(run, timelines)
        else:
            print_comparison(comparison)
        for path in paths:
            print(f"Figure: {path}")
        if page:
            print(f"Report: {page}")
        if comparison is None:
            print(f"Next: {next_command(run, timelines)}")


def _draw(
    records: "Records", timelines: list["Timeline"], comparison: "xr.Dataset | None"
) -> list[Path]:
    """It reads the metrics itself, so that it need not wait for the command to import xarray."""
    from jaxattn.report import plot_experiment, plot_overview, plot_scales, save_figure

    metrics = records.dataset(records.metrics)
    folder = records.folder.path
    figures = {"overview": plot_overview(metrics, timelines)}
    if "accuracy_by_scale" in metrics:
        figures["scales"] = plot_scales(metrics, timelines)
    if comparison is not None:
        figures["comparison"] = plot_experiment(comparison)
    return [path for name in figures for path in save_figure(figures[name], folder / f"{name}.png")]
