"""The commands that keep, delete and export a run's weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working
from jaxattn.errors import InputError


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
        run = arg.open_run(path, trust_code)
        pruned = run.prune(every, dry_run=dry_run)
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
