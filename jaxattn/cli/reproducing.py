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
    """Print a table of the findings with their verdicts, and one of the claims behind them."""
    from jaxattn.cli.tables import print_table
    from jaxattn.studies.claims import by_finding, judge

    labels: dict[str | None, str] = {}
    rows = []
    for number, (finding, its_claims) in enumerate(by_finding(claims).items(), start=1):
        labels[finding] = f"F{number}"
        verdict, reasons = judge(its_claims)
        rows.append([labels[finding], finding, verdict, "\n".join(reasons)])
    print_table(["", "finding", "verdict", "because"], rows, lines=True)

    rows = [_claim_row(claim, labels.get(claim.finding, "")) for claim in claims]
    print_table(["study", "claim", "measured", "control", "threshold", ""], rows, lines=True)


def _claim_row(claim: "Claim", finding_label: str) -> list[str]:
    threshold = "" if claim.threshold is None else f"{claim.comparison} {claim.threshold:g}"
    return [
        f"{claim.study}\n{finding_label} {claim.role}",
        claim.claim,
        _figures(claim.measured),
        _figures(claim.control or {}),
        threshold,
        _result(claim),
    ]


def _result(claim: "Claim") -> str:
    if claim.holds is None:
        return "reported"
    if claim.is_surprise:
        return "HOLDS, though known to fail" if claim.holds else "FAILS"
    if claim.expected is None:
        return "holds, unsettled" if claim.holds else "fails, unsettled"
    return "holds" if claim.holds else "fails, as known"


def _figures(figures: float | dict[str, float]) -> str:
    if isinstance(figures, dict):
        return "\n".join(f"{name}: {value:.4g}" for name, value in figures.items())
    return f"{figures:.4g}"
