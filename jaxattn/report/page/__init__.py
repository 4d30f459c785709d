"""The report: one HTML file, which works offline and scrubs through training."""

import os
import warnings
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import xarray as xr
from plotly.offline import get_plotlyjs

from jaxattn.api.run import Run
from jaxattn.errors import InputError
from jaxattn.paths import local_path
from jaxattn.report.colours import COLOURS, PHASE_COLOURS
from jaxattn.report.page.contents import Page
from jaxattn.report.page.of_scores import page_of_scores
from jaxattn.store.files import atomically

if TYPE_CHECKING:
    from jaxattn.api.checkpoints import Checkpoints


def write_report(
    results: "Run | Checkpoints | xr.Dataset",
    path: str | os.PathLike,
    *,
    members: Iterable[int] | None = None,
    progress: bool = False,
) -> Path:
    """Write an interactive report as one HTML file, which needs no network or server.

    Args:
        results: A `Run`, finished or not, the dataset that `jaxattn.score` returns, or the
            `Checkpoints` from `open_checkpoints`, whose page shows each probe's latest replay.
        path: The file to write, whose name must end in `.html`.
        members: The members of a run whose curves and heads are shown. By default, up to 256 that
            are spread evenly over the sweep. The phases of every member are shown in any case.
        progress: Whether to show progress while a run's steps are replayed for the page.

    Returns:
        The path of the file.
    """
    path = local_path(path)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"Cannot write the report to {path}. Name a file that ends in .html.")
    if isinstance(results, Run):
        from jaxattn.report.page.of_run import page_of_run  # Only this needs JAX.

        page = page_of_run(results, members, progress)
    else:
        if members is not None:
            warnings.warn("members has no effect on the report of scores.", stacklevel=2)
        page = _page_of_pretrained(results, progress)

    files = resources.files(__name__)
    template, style, script = (
        files.joinpath(f"page.{suffix}").read_text("utf-8") for suffix in ("html", "css", "js")
    )
    palette = {"lines": COLOURS, "phases": PHASE_COLOURS}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    text = environment.from_string(template).render(
        page=page, data=page.drawn() | palette, style=style, script=script, plotly=get_plotlyjs()
    )
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")
    return path


def _page_of_pretrained(results: Any, progress: bool) -> Page:
    if not hasattr(results, "replay"):
        return page_of_scores(results)
    from jaxattn.report.page.of_checkpoints import page_of_checkpoints

    return page_of_checkpoints(results, progress)
