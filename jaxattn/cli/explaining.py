"""The `explain` command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working
from jaxattn.errors import InputError
from jaxattn.runtime.display import printable
from jaxattn.runtime.paths import local_path


def explain(
    path: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run, or a folder from `checkpoints`.")
    ],
    members: arg.Members = None,
    out: Annotated[
        Path | None, typer.Option(help="For its forks and report. By default, in the run's folder.")
    ] = None,
    report: Annotated[bool, typer.Option(help="Write the report, with this at its top.")] = True,
    trust_code: arg.TrustCode = False,
    allow_pickle: arg.AllowPickle = False,
    as_json: arg.Json = False,
) -> None:
    """Say which shortcut each model took, when it learnt the rule, and what caused that."""
    chosen = arg.read_members(members)
    source: Any
    with working():
        if arg.is_series(local_path(path)):
            if out or chosen not in (None, [0]):
                raise InputError("A series has one member and no forks. Drop --members and --out.")
            source = jaxattn.open_checkpoints(path, allow_pickle=allow_pickle)
            explanation = source.explain()
        else:
            source = jaxattn.open_run(path, trust_code=trust_code)
            explanation = source.explain(chosen, out=out)
        page = local_path(out or path) / "report.html"
        if report:
            # Without `out`, the page also has what was explained earlier.
            shown = explanation if out else None
            jaxattn.report.write_report(source, page, explanation=shown, progress=True)
    if as_json:
        print(json.dumps([account.to_json() for account in explanation]))
        return
    print(printable(str(explanation)))
    if report:
        print(f"\nEach sentence links to its figure in {page.resolve()}")
