"""What `reproduce` prints: the verdict on each finding, and then the claims behind it."""

from collections.abc import Sequence

from jaxattn.cli.printing import print_table
from jaxattn.studies.claims import Claim, by_finding, judge


def print_claims(claims: Sequence[Claim]) -> None:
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


def _result(claim: Claim) -> str:
    if claim.holds is None:
        return "reported"
    if claim.is_surprise:
        return "HOLDS, though known to fail" if claim.holds else "FAILS"
    return "holds" if claim.holds else "fails, as known"


def _figures(figures: float | dict[str, float]) -> str:
    if isinstance(figures, dict):
        return "\n".join(f"{name}: {value:.4g}" for name, value in figures.items())
    return f"{figures:.4g}"
