"""The command that writes a report, once or for as long as training goes on."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.startup import leave_room_for_training
from jaxattn.cli.working import working
from jaxattn.errors import InputError
from jaxattn.runtime.display import printable
from jaxattn.runtime.paths import local_path

if TYPE_CHECKING:
    from jaxattn.runs.run import Run

POLL_SECONDS = 2
_RELOAD_SECONDS = 15


def report(
    path: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A run, or a folder from `score` or `checkpoints`."),
    ],
    others: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RUN]...", help="Further runs to compare it with."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="By default RUN/report.html, or for several, RUN/comparison.html."),
    ] = None,
    members: arg.Members = None,
    circuits: Annotated[
        bool, typer.Option("--circuits", help="Add circuits through training.")
    ] = False,
    shortcuts: Annotated[
        bool, typer.Option("--shortcuts", help="Look for simple rules too.")
    ] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep it current until training ends.")
    ] = False,
    trust_code: arg.TrustCode = False,
) -> None:
    """Write one HTML file that scrubs through training, and works offline."""
    paths = [local_path(given) for given in (path, *(others or ()))]
    chosen = arg.read_members(members)
    if watch:
        leave_room_for_training(paths[0], always=True)
        _wait_for(paths)
    opened = [_open(source, trust_code) for source in paths]
    if out is None:
        folder = paths[0] if paths[0].is_dir() else paths[0].parent
        out = folder / ("comparison.html" if others else "report.html")
    write = partial(
        jaxattn.report.write_report,
        opened if others else opened[0],
        out,
        members=chosen,
        circuits=circuits,
        shortcuts=shortcuts,
    )
    with working():
        if watch:
            _follow(opened, write)
        page = write(progress=True)
    print(f"Report: {page.resolve()}")


def _open(path: Path, trust_code: bool) -> Any:
    if arg.is_series(path):
        return jaxattn.open_checkpoints(path)
    is_scores_file = path.suffix == ".nc" and not path.is_dir()
    scores = path if is_scores_file else path / "scores.nc"
    if scores.is_file() and not (path / "run.json").exists():
        from jaxattn.analysis.datasets import load

        return load(scores, "Run `jaxattn score` again.")
    return arg.open_run(path, trust_code)


def _wait_for(paths: list[Path]) -> None:
    """A run has no folder until it has compiled, or has left the queue."""
    for path in paths:
        if not path.exists():
            print(printable(f"Waiting for {path} to appear. Ctrl-C stops."), file=sys.stderr)
        while not path.exists() or _is_being_created(path):
            time.sleep(POLL_SECONDS)


def _is_being_created(run: Path) -> bool:
    return (run / ".locks").is_dir() and not (run / "run.json").exists()


def _follow(runs: list["Run"], write: Callable[..., Path]) -> None:
    """Write the page whenever more is saved, until each run has finished or has stopped."""
    from jaxattn.runs.status import is_being_written, status_of

    if not all(isinstance(run, jaxattn.Run) for run in runs):
        raise InputError("--watch follows a run as it trains. Drop it for scores and checkpoints.")
    shown = None
    while True:
        began = time.monotonic()
        have_writers = [is_being_written(run._records) for run in runs]
        saved = {block for run in runs for block in run.path.glob("groups/*/[0-9]*")}
        if (saved, have_writers) != shown:
            if not any(have_writers):
                statuses = [
                    status_of(run._records, run.phases(locate=False), False) for run in runs
                ]
                for status in statuses:
                    print(status.describe())
                if not any(status.state == "waiting" for status in statuses):
                    return
            page = write(refresh=_RELOAD_SECONDS)
            if shown is None:
                print(f"Keeping {page.resolve()} current until training ends. Ctrl-C stops.")
            shown = (saved, have_writers)
        spent = time.monotonic() - began
        time.sleep(POLL_SECONDS + 2 * spent)  # Leave most of the time to training.
