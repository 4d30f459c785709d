"""The commands that ask what caused a change."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working
from jaxattn.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

FigurePath = Annotated[
    Path | None, typer.Option("--figure", help="Draw it to a .png, .svg or .pdf file.")
]


def compare(
    path: arg.RunPath,
    assignments: arg.Assignments = None,
    result: Annotated[
        str | None, typer.Option(help="A recorded result. By default the transition step.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(help="The result's step. By default the last.")
    ] = None,
    control: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM|KEY=VALUE", help="Another arm, or a sweep's control."),
    ] = None,
    members: arg.Members = None,
    out: arg.Results = None,
    figure: FigurePath = None,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Compare each arm with its own parent's control. KEY=VALUE changes a rule of the phases."""
    from jaxattn.cli.experiment_tables import print_comparison

    with working():
        comparison = arg.open_run(path, trust_code).compare(
            result,
            step=step,
            control=_read_control(control or ["control"]),
            members=arg.read_members(members),
            **arg.phase_rules(assignments),
        )
    if figure:
        jaxattn.report.save_figure(jaxattn.report.plot_experiment(comparison), figure)
    _deliver(comparison, out, as_json, print_comparison)


def _read_control(words: list[str]) -> str | dict[str, Any]:
    if len(words) == 1 and "=" not in words[0]:
        return words[0]
    return arg.read_settings(words)


def attribute(
    path: arg.RunPath,
    start: Annotated[int, typer.Option(help="The window has the updates after this step.")],
    stop: Annotated[int, typer.Option(help="The step at which the target is measured.")],
    member: Annotated[int | None, typer.Option(help="Needed if there are several.")] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="loss|hard_loss|error", help="By default hard_loss, or a table's error."
        ),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="STRATUM=LEVEL", help="Measure the target on this level alone."),
    ] = None,
    out: arg.Results = None,
    figure: FigurePath = None,
    inexact: arg.Inexact = False,
    trust_code: arg.TrustCode = False,
    as_json: arg.Json = False,
) -> None:
    """Say which training examples moved a loss over a window of steps, and check it."""
    from jaxattn.analysis.datasets import check_output_path
    from jaxattn.cli.experiment_tables import print_influence

    if out:
        check_output_path(out)
    levels = [word.partition("=") for word in where or []]
    if not all(level for _, _, level in levels):
        raise InputError("--where needs STRATUM=LEVEL, as in depth=3.")
    with working():
        results = arg.open_run(path, trust_code).attribute(
            start,
            stop,
            member,
            target=target,
            where={stratum: level for stratum, _, level in levels},
            exact=arg.exactness(inexact),
            progress=True,
        )
    if figure:
        jaxattn.report.save_figure(jaxattn.report.plot_influence(results), figure)
    _deliver(results, out, as_json, print_influence)


def _deliver(
    results: "xr.Dataset", out: Path | None, as_json: bool, print_tables: Callable[..., None]
) -> None:
    if out:
        jaxattn.save(results, out)
    if as_json:
        print(json.dumps(as_plain(results)))
    else:
        print_tables(results)


def as_plain(results: "xr.Dataset") -> dict[str, Any]:
    """Each variable and coordinate as nested lists, with null for what JSON has no number for."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    arrays = {str(name): plain(array.values.tolist()) for name, array in results.variables.items()}
    axes = {str(name): list(array.dims) for name, array in results.items()}
    return arrays | {str(name): value for name, value in results.attrs.items()} | {"axes": axes}
