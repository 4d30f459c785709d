"""The commands that look into a run."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working
from jaxattn.errors import InputError
from jaxattn.runtime.paths import local_path

if TYPE_CHECKING:
    import xarray as xr


def phases(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    locate: Annotated[bool, typer.Option(help="Run the model to locate new boundaries.")] = True,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Print each member's phases. KEY=VALUE changes a rule, as in systematic=0.95 or by=depth."""
    from jaxattn.cli import printing

    with working():
        run = arg.open_run(path, trust_code)
        timelines = run.phases(locate=locate, **_thresholds(assignments))
    if out:
        from jaxattn.analysis.seeds import timeline_dataset

        jaxattn.save(timeline_dataset(timelines), out)
    if as_json:
        print(json.dumps([timeline.model_dump(mode="json") for timeline in timelines]))
    else:
        printing.print_timelines(timelines)


def shortcuts(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    members: arg.Members = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Say which simple rule each member follows, and over which steps."""
    from jaxattn.cli import printing

    with working():
        run = arg.open_run(path, trust_code)
        chosen = arg.read_members(members)
        found = run.shortcuts(chosen, exact=arg.exactness(inexact), **_thresholds(assignments))
    if as_json:
        print(json.dumps([shortcut.model_dump() for shortcut in found]))
    else:
        printing.print_shortcuts(
            found, {m: run.members[m] for m in chosen or range(len(run.members))}
        )


def transitions(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    trust_code: arg.TrustCode = False,
) -> None:
    """Across seeds, the median transition step of each condition, with its interval."""
    from jaxattn.cli import printing

    with working():
        table = arg.open_run(path, trust_code).transitions(**_thresholds(assignments))
    if out:
        jaxattn.save(table, out)
    printing.print_transitions(table)


def metrics(path: arg.RunPath, out: arg.Results = None) -> None:
    """Show or export what was recorded in training."""
    _deliver(jaxattn.open_run(path).metrics, out)


def replay(
    path: arg.RunPath,
    probe: Annotated[str, typer.Option(metavar="NAME", help="Such as scores, or my_file:MyProbe.")],
    assignments: arg.Assignments = None,
    steps: arg.Steps = None,
    members: arg.Members = None,
    out: arg.Results = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    on: Annotated[
        str | None, typer.Option(metavar="prompts|repeats", help="For checkpoints.")
    ] = None,
    allow_pickle: arg.AllowPickle = False,
) -> None:
    """Apply a probe to the steps of a run, or of a folder from `checkpoints`.

    KEY=VALUE sets the probe's settings. A dotted key, such as task.extra_tokens=100, changes what
    the weights are run under.
    """
    from jaxattn.analysis.datasets import check_output_path

    if out:
        check_output_path(out)
    written = arg.read_settings(assignments)
    if arg.is_series(local_path(path)):
        series = jaxattn.open_checkpoints(path, allow_pickle=allow_pickle)
        among = arg.steps_in(series, steps)
        chosen = None if among is None else [step for step in series.steps if step in among]
        with working():
            results = series.replay(
                written | {"name": probe},
                chosen,
                arg.read_members(members),
                on=cast(Any, on),
                progress=True,
            )
        _deliver(results, out)
        return
    if on or allow_pickle:
        raise InputError("--on and --allow-pickle are for a folder from `jaxattn checkpoints`.")
    run = arg.open_run(path, trust_code)
    overrides = {key: written.pop(key) for key in list(written) if "." in key}
    with working():
        results = run.replay(
            written | {"name": probe},
            arg.steps_in(run, steps),
            arg.read_members(members),
            overrides=overrides,
            exact=arg.exactness(inexact),
            progress=True,
        )
    _deliver(results, out)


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

    run = arg.open_run(path, trust_code)
    chosen = arg.steps_in(run, steps), arg.read_members(members)
    with working():
        answers = run.replay(
            {"name": "answer", "text": text}, *chosen, exact=arg.exactness(inexact)
        )
    printing.print_answers(answers, run.members)


def store(
    path: arg.RunPath,
    steps: arg.Steps = None,
    members: arg.Members = None,
    trust_code: arg.TrustCode = False,
) -> None:
    """Keep steps for good, so that prune leaves them. Missing ones are recomputed."""
    run = jaxattn.open_run(path, trust_code=trust_code)
    chosen = arg.steps_in(run, steps)
    if chosen is None:
        raise InputError("Say which steps to store, as in --steps 100:300.")
    with working():
        run.store(chosen, arg.read_members(members))
    print(f"{len(chosen)} steps are stored in {run.path}.")


def prune(
    path: arg.RunPath,
    every: Annotated[int, typer.Option(metavar="K", help="Keep every K-th step.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Delete most stored steps to free disk, once they are shown to come back bit for bit."""
    with working():
        pruned = arg.open_run(path, trust_code).prune(every, dry_run=dry_run)
    if as_json:
        print(json.dumps(asdict(pruned)))
        return
    if dry_run:
        print("Nothing was deleted. Without --dry-run, if every step comes back:")
    print(pruned.describe())


def export(
    path: arg.RunPath,
    step: Annotated[int, typer.Option(help="The step whose weights to write.")],
    out: Annotated[Path, typer.Option(help="A new file or folder.")],
    member: Annotated[int | None, typer.Option(help="If the run has several.")] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="orbax|safetensors|transformers", help="By default, as OUT's name says."
        ),
    ] = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
) -> None:
    """Write one member's weights at one step, for other tools to load."""
    with working():
        run = arg.open_run(path, trust_code)
        written = run.export(
            step, member, path=out, exact=arg.exactness(inexact), format=cast(Any, format)
        )
    print(f"Wrote {written}.")


def _thresholds(assignments: list[str] | None) -> dict[str, Any]:
    from jaxattn.settings.base import validate
    from jaxattn.settings.phases import PhaseRules

    written = {
        key.removeprefix("phases."): value for key, value in arg.read_settings(assignments).items()
    }
    return validate(PhaseRules, written).model_dump(exclude_unset=True)


def _deliver(results: "xr.Dataset", out: Path | None) -> None:
    if out:
        jaxattn.save(results, out)
    print(f"Wrote {out}." if out else results)
    if "copy_distance" in results.coords:
        print(
            "Some steps are copies. The furthest is off by "
            f"{results.copy_distance.max().item():.2g} of the weights' norm."
        )
    if "origin_distance" in results.attrs:
        print(
            "This fork began from a copy of its parent's state, which was off by "
            f"{results.attrs['origin_distance']:.2g} of the weights' norm."
        )
