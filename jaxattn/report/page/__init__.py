"""The report: one HTML file, which works offline and scrubs through training."""

import os
import warnings
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import xarray as xr
from plotly.offline import get_plotlyjs

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.errors import InputError
from jaxattn.report.colours import COLOURS, PHASE_COLOURS
from jaxattn.report.page.contents import Page
from jaxattn.report.page.of_scores import page_of_scores
from jaxattn.runs.run import Run
from jaxattn.runtime.files import atomically
from jaxattn.runtime.paths import local_path

if TYPE_CHECKING:
    from jaxattn.runs.checkpoints.series import Checkpoints

# In the order in which they run.
_SCRIPTS = (
    "view",
    "figure",
    "steps",
    "sweep",
    "curves",
    "heads",
    "plane",
    "example",
    "circuit",
    "evidence",
    "controls",
)


def write_report(
    results: "Run | Sequence[Run] | Checkpoints | xr.Dataset",
    path: str | os.PathLike,
    *,
    members: Iterable[int] | None = None,
    circuits: bool = False,
    shortcuts: bool = False,
    explanation: Explanation | None = None,
    refresh: int | None = None,
    progress: bool = False,
) -> Path:
    """Write an interactive report as one HTML file, which needs no network or server.

    Args:
        results: A `Run`, finished or not, or a list of runs to compare, such as a fork and its
            parent. Or the dataset that `jaxattn.score` returns, or the `Checkpoints` from
            `open_checkpoints`, whose page shows each probe's latest replay.
        path: The file to write, whose name must end in `.html`.
        members: The members of each run whose curves and heads are shown, with their forks and
            parents. By default, up to 256 spread evenly over the sweep. The phases of every member
            are shown in any case.
        circuits: Whether to find the circuits of up to 16 members through training. It takes a
            compilation, and then about 5 s for each member of the demo's size.
        shortcuts: Whether to look for the simple rules that those members follow, likewise.
        explanation: What `explain` gave for the first run, to open the page with. By default it is
            what each run's folder holds.
        refresh: Make the page reload itself every so many seconds, for a file that is rewritten.
        progress: Whether to show progress while a run's steps are replayed for the page.

    Returns:
        The path of the file.

    Example:
        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> changes = {"train.steps": 5, "evaluate.examples": 64, "evaluate.probes": []}
        >>> run = jaxattn.train(settings, changes, "checkpoints/brief", progress=False)
        >>> page = jaxattn.report.write_report(run, "brief.html")
        >>> "had not learnt the rule by step 5" in page.read_text(encoding="utf-8")
        True
    """
    path = local_path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Cannot write the report to {path}. Name a file that ends in .html.")
    if isinstance(results, Run | list | tuple):
        from jaxattn.report.page.of_run import page_of_runs  # Only this needs JAX.

        runs = [results] if isinstance(results, Run) else list(results)
        if not runs or not all(isinstance(run, Run) for run in runs):
            raise InputError("Only runs can share a report. Give each other result its own.")
        page = page_of_runs(
            runs, members, explanation, circuits=circuits, shortcuts=shortcuts, progress=progress
        )
    else:
        options = {"members": members is not None, "circuits": circuits, "shortcuts": shortcuts}
        for name, is_given in options.items():
            if is_given:
                warnings.warn(f"{name} has no effect on the report of scores.", stacklevel=2)
        page = _page_of_pretrained(results, explanation, progress)

    text = _as_html(page, refresh)
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")
    return path


def _page_of_pretrained(results: Any, explanation: Explanation | None, progress: bool) -> Page:
    if not hasattr(results, "replay"):
        return page_of_scores(results)
    from jaxattn.report.page.of_checkpoints import page_of_checkpoints

    return page_of_checkpoints(results, explanation, progress)


def _as_html(page: Page, refresh: int | None) -> str:
    files = resources.files(__name__)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    template = environment.from_string((files / "page.html").read_text("utf-8"))
    scripts = [(files / "script" / f"{name}.js").read_text("utf-8") for name in _SCRIPTS]
    return template.render(
        page=page,
        data=page.drawn() | {"lines": COLOURS, "phases": PHASE_COLOURS, "refresh": refresh},
        style=(files / "page.css").read_text("utf-8"),
        script="\n".join(scripts),
        plotly=get_plotlyjs(),
    )
