"""The commands. Each imports what it needs, so that the quick ones never load JAX."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.errors import InputError, Interrupted

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.api.run import Run

app = typer.Typer(
    help="Train a sweep of small transformers, keep every step, and replay it.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def run(
    settings: Annotated[str, typer.Argument(metavar="PRESET|FILE")],
    assignments: arg.Assignments = None,
    out: Annotated[Path | None, typer.Option(help="By default, checkpoints/NAME.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it needs.")] = False,
    tensorboard: arg.TensorBoard = False,
    as_json: arg.Json = False,
) -> None:
    """Train a sweep. On the same folder again, resume or extend it."""
    from jaxattn.api.sources import read_source
    from jaxattn.cli import printing

    overrides = _read(assignments)
    read_source(settings)  # A mistyped name is refused before JAX loads.
    from jaxattn.api.run import trained_by
    from jaxattn.api.training import plan

    with _working():
        launch = plan(settings, overrides, out, progress=True)
        estimate = launch.prepare() if dry_run else launch.run(tensorboard)
    summary = asdict(estimate) | {"out": str(launch.folder.path)}
    if not dry_run:
        _conclude(trained_by(launch), summary, as_json)
    elif as_json:
        print(json.dumps(summary))
    else:
        printing.print_estimate(estimate)


@app.command()
def presets(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the presets, or print one as editable YAML."""
    from jaxattn.api import sources

    if name:
        print(sources.preset_path(name).read_text(encoding="utf-8"), end="")
        return
    for preset, text in sources.presets().items():
        print(f"{preset:<20}{text.splitlines()[0].lstrip('# ')}")


@app.command()
def phases(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    locate: Annotated[bool, typer.Option(help="Run the model to locate new boundaries.")] = True,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Print each member's phases. KEY=VALUE changes a threshold, as in systematic=0.95."""
    from jaxattn.cli import printing

    with _working():
        run = jaxattn.open_run(path, trust_code=trust_code)
        timelines = run.phases(locate=locate, **_thresholds(assignments))
    if out:
        from jaxattn.analysis.seeds import timeline_dataset

        jaxattn.save(timeline_dataset(timelines), out)
    if as_json:
        print(json.dumps([timeline.model_dump(mode="json") for timeline in timelines]))
    else:
        printing.print_timelines(timelines)


@app.command()
def transitions(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    trust_code: arg.TrustCode = False,
) -> None:
    """Across seeds, the median transition step of each condition, with its interval."""
    from jaxattn.cli import printing

    with _working():
        table = jaxattn.open_run(path, trust_code=trust_code).transitions(
            **_thresholds(assignments)
        )
    if out:
        jaxattn.save(table, out)
    printing.print_transitions(table)


@app.command()
def metrics(path: arg.RunPath, out: arg.Results = None) -> None:
    """Show or export what was recorded in training."""
    _deliver(jaxattn.open_run(path).metrics, out)


@app.command()
def replay(
    path: arg.RunPath,
    probe: Annotated[str, typer.Option(metavar="NAME", help="Such as scores, or my_file:MyProbe.")],
    assignments: arg.Assignments = None,
    steps: arg.Steps = None,
    members: arg.Members = None,
    out: arg.Results = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
) -> None:
    """Apply a probe to a run's steps.

    KEY=VALUE sets the probe's settings. A dotted key, such as task.extra_tokens=100, changes what
    the weights are run under.
    """
    from jaxattn.analysis.datasets import check_output_path

    if out:
        check_output_path(out)
    run = jaxattn.open_run(path, trust_code=trust_code)
    written = _read(assignments)
    overrides = {key: written.pop(key) for key in list(written) if "." in key}
    with _working():
        results = run.replay(
            written | {"name": probe},
            _steps(run, steps),
            arg.read_members(members),
            overrides=overrides,
            exact=not inexact,
            progress=True,
        )
    _deliver(results, out)


@app.command()
def ask(
    path: arg.RunPath,
    text: Annotated[str, typer.Argument(help="An input, such as 'a=3 b=a #b:'.")],
    steps: arg.Steps = None,
    members: arg.Members = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
) -> None:
    """Print each checkpoint's answer to an input that you type."""
    from jaxattn.cli import printing

    run = jaxattn.open_run(path, trust_code=trust_code)
    chosen = _steps(run, steps), arg.read_members(members)
    with _working():
        answers = run.replay({"name": "answer", "text": text}, *chosen, exact=not inexact)
    printing.print_answers(answers, run.members)


@app.command()
def fork(
    path: arg.RunPath,
    step: Annotated[int, typer.Option(help="The step to restart from.")],
    out: Annotated[Path, typer.Option(help="The new run's folder.")],
    assignments: arg.Assignments = None,
    members: arg.Members = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    tensorboard: arg.TensorBoard = False,
    as_json: arg.Json = False,
) -> None:
    """Restart from any step, with the optimiser state, under changed settings."""
    with _working():
        child = jaxattn.open_run(path, trust_code=trust_code).fork(
            step,
            _read(assignments),
            out=out,
            members=arg.read_members(members),
            exact=not inexact,
            tensorboard=tensorboard,
        )
    summary = {"settings": child.settings, "members": len(child.members), "out": str(child.path)}
    _conclude(child, summary, as_json)


@app.command()
def store(
    path: arg.RunPath,
    steps: arg.Steps = None,
    members: arg.Members = None,
    trust_code: arg.TrustCode = False,
) -> None:
    """Recompute steps that checkpoint.every left out, and store them for good."""
    run = jaxattn.open_run(path, trust_code=trust_code)
    if (chosen := _steps(run, steps)) is None:
        raise InputError("Say which steps to store, as in --steps 100:300.")
    with _working():
        run.store(chosen, arg.read_members(members))
    print(f"{len(chosen)} steps are stored in {run.path}.")


@app.command()
def reproduce(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]")] = None,
    seed: Annotated[int, typer.Option(help="Chooses another set of seeds.")] = 0,
    out: Annotated[Path, typer.Option(help="For runs and figures.")] = Path("checkpoints"),
    as_json: arg.Json = False,
) -> None:
    """Train a study, or all of them, and measure each claim. Exits with 1 if one fails."""
    from jaxattn.cli import printing

    with _working():
        claims = jaxattn.reproduce(study, seed=seed, out=out)
    if as_json:
        print(json.dumps([claim.to_json() for claim in claims]))
    else:
        printing.print_claims(claims)
    if any(claim.holds is False for claim in claims):
        raise typer.Exit(1)


def _read(assignments: list[str] | None) -> dict[str, Any]:
    from jaxattn.settings.files import read_assignments

    return read_assignments(assignments or [])


def _thresholds(assignments: list[str] | None) -> dict[str, Any]:
    from jaxattn.settings.base import validate
    from jaxattn.settings.phases import PhaseRules

    written = {key.removeprefix("phases."): value for key, value in _read(assignments).items()}
    return validate(PhaseRules, written).model_dump(exclude_unset=True)


def _steps(run: "Run", text: str | None) -> range | None:
    return None if text is None else arg.read_steps(text, run.steps.start, run.steps.stop - 1)


@contextmanager
def _working() -> Iterator[None]:
    """Keep the user's own prints out of standard output, and end an interrupted run calmly."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        raise typer.Exit(1) from None


def _conclude(run: "Run", summary: dict[str, Any], as_json: bool) -> None:
    from jaxattn.cli import printing
    from jaxattn.report import plot_overview, plot_scales, save_figure

    metrics, timelines = run.metrics, run.phases()
    figures = {"overview": plot_overview(metrics, timelines)}
    if "accuracy_by_scale" in metrics:
        figures["scales"] = plot_scales(metrics, timelines)
    paths = [path for name in figures for path in save_figure(figures[name], run.path / name)]
    if as_json:
        print(json.dumps(summary | {"figures": list(map(str, paths))}))
    else:
        printing.print_timelines(timelines)
        if (table := run.transitions()).members.max() > 1:
            printing.print_transitions(table)
        if "scales" in figures:
            printing.print_scales(metrics.accuracy_by_scale, timelines)
        for path in paths[::2]:
            print(f"Figure: {path} (and .pdf)")


def _deliver(results: "xr.Dataset", out: Path | None) -> None:
    if out:
        jaxattn.save(results, out)
    print(f"Wrote {out}." if out else results)
