"""The `reproduce` command. It prints the verdict on each finding, and then the claims."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import jaxattn
from jaxattn.cli import arguments as arg
from jaxattn.cli.working import working

if TYPE_CHECKING:
    from jaxattn.studies.claims import Claim


def reproduce(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY]")] = None,
    seed: Annotated[int, typer.Option(help="Chooses another set of seeds.")] = 0,
    out: Annotated[Path, typer.Option(help="For runs and figures.")] = Path("checkpoints"),
    as_json: arg.Json = False,
) -> None:
    """Train a study, or all of them, and judge each finding. Exits with 1 on a surprise."""
    with working():
        claims = jaxattn.reproduce(study, seed=seed, out=out)
    if as_json:
        print(json.dumps([claim.to_json() for claim in claims]))
    else:
        print_claims(claims)
    if any(claim.is_surprise for claim in claims):
        raise typer.Exit(1)


def print_claims(claims: Sequence["Claim"]) -> None:
    from jaxattn.cli.printing import print_table
    from jaxattn.studies.claims import by_finding, judge

    judged = {finding: judge(own) for finding, own in by_finding(claims).items()}
    numbers = {finding: f"F{number}" for number, finding in enumerate(judged, 1)}
    rows = [[numbers[f], f, verdict, "\n".join(why)] for f, (verdict, why) in judged.items()]
    print_table(["", "finding", "verdict", "because"], rows, lines=True)
    rows = [
        [
            f"{claim.study}\n{numbers.get(claim.finding or '', '')} {claim.role}",
            claim.claim,
            _figures(claim.measured),
            _figures(claim.control or {}),
            "" if claim.threshold is None else f"{claim.comparison} {claim.threshold:g}",
            _result(claim),
        ]
        for claim in claims
    ]
    print_table(["study", "claim", "measured", "control", "threshold", ""], rows, lines=True)


def _result(claim: "Claim") -> str:
    if claim.holds is None:
        return "reported"
    if claim.is_surprise:
        return "HOLDS, though known to fail" if claim.holds else "FAILS"
    return "holds" if claim.holds else "fails, as known"


def _figures(figures: float | dict[str, float]) -> str:
    if isinstance(figures, dict):
        return "\n".join(f"{name}: {value:.4g}" for name, value in figures.items())
    return f"{figures:.4g}"
