"""The commands that look into a run."""

import json
from collections.abc import Sequence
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

    from jaxattn.analysis.timeline import Shortcut
    from jaxattn.runs.run import Run

_DEPENDENCE_STEPS = 7


def phases(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    locate: Annotated[bool, typer.Option(help="Run the model to locate new boundaries.")] = True,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Print each member's phases. KEY=VALUE changes a rule, as in systematic=0.95 or by=depth."""
    from jaxattn.cli import run_tables

    with working():
        run = arg.open_run(path, trust_code)
        timelines = run.phases(locate=locate, **arg.phase_rules(assignments))
    if out:
        from jaxattn.analysis.seeds import timeline_dataset

        jaxattn.save(timeline_dataset(timelines), out)
    if as_json:
        print(json.dumps([timeline.model_dump(mode="json") for timeline in timelines]))
    else:
        run_tables.print_timelines(timelines)
        if any("scale" in timeline.learnt for timeline in timelines):
            run_tables.print_scales(run.metrics.accuracy_by_scale, timelines)


def shortcuts(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    members: arg.Members = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Say which simple rules each member follows, and which positions it reads, by step."""
    from jaxattn.cli import run_tables

    with working():
        run = arg.open_run(path, trust_code)
        chosen = arg.read_members(members)
        found = run.shortcuts(chosen, exact=arg.exactness(inexact), **arg.phase_rules(assignments))
    if as_json:
        print(json.dumps([shortcut.model_dump() for shortcut in found]))
        return
    swept = {member: run.members[member] for member in chosen or range(len(run.members))}
    run_tables.print_shortcuts(found, swept)
    with working():
        steps = _telling_steps(run, found, list(swept))
        dependence = run.replay("dependence", steps, chosen, exact=arg.exactness(inexact))
    run_tables.print_dependence(dependence)


def _telling_steps(run: "Run", found: Sequence["Shortcut"], members: list[int]) -> list[int]:
    """A few evaluations, spread as they are, with one early in the first shortcut's span."""
    import numpy as np

    evaluated = run.metrics.loss.sel(member=members).dropna("step", how="all").step.values
    places = np.unique(np.geomspace(1, len(evaluated), _DEPENDENCE_STEPS).round().astype(int) - 1)
    within = [np.searchsorted(evaluated, shortcut.start) + 1 for shortcut in found[:1]]
    return np.unique(evaluated.take([*places, *within], mode="clip")).tolist()


def transitions(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    out: arg.Results = None,
    trust_code: arg.TrustCode = False,
) -> None:
    """Across seeds, the median transition step of each condition, with its interval."""
    from jaxattn.cli import run_tables

    with working():
        run = arg.open_run(path, trust_code)
        table = run.transitions(**arg.phase_rules(assignments))
    if out:
        jaxattn.save(table, out)
    run_tables.print_transitions(table)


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
        span = arg.steps_in(series, steps)
        chosen = None if span is None else [step for step in series.steps if step in span]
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
    overrides = {key: value for key, value in written.items() if "." in key}
    probe_settings = {key: value for key, value in written.items() if "." not in key}
    with working():
        results = run.replay(
            probe_settings | {"name": probe},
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
    """Print each checkpoint's whole answer to an input that you type."""
    from jaxattn.cli import run_tables
    from jaxattn.runs.answers import right_answer, typed_answers

    run = arg.open_run(path, trust_code)
    with working():
        chosen = arg.read_members(members)
        answers = typed_answers(run, text, arg.steps_in(run, steps), chosen, arg.exactness(inexact))
        right = {right_answer(run, text, member) for member in answers.member.unique().tolist()}
    run_tables.print_answers(answers, run.members, sorted(filter(None, right)))


def _deliver(results: "xr.Dataset", out: Path | None) -> None:
    if out:
        jaxattn.save(results, out)
        print(f"Wrote {out}.")
    else:
        print(results)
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
