"""The scoreboard of docs/studies/claims.md and the README's counts, from claims.json beside it.

python scripts/tables/claims.py [OUT]    # With OUT, first take the claims of seed 0 from there.
python scripts/tables/claims.py --check  # Change nothing, and fail if the docs are out of date.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import get_args

from jaxattn.studies import LONG_STUDIES, STUDIES
from jaxattn.studies.claims import Claim, Verdict, by_finding, judge, title
from jaxattn.studies.findings import Finding

ROOT = Path(__file__).parents[2]
PAPERS = "Scores", "Multi-hop", "Binding", "Lengths", "Pairs"  # The README counts their findings.
RECORD = ROOT / "docs" / "studies" / "claims.json"


def record(out: Path) -> None:
    """A study that is not under `out` keeps its recorded claims."""
    rows = []
    for study in (*STUDIES, *LONG_STUDIES):
        path = out / f"{study}-0" / "claims.json"
        found = json.loads((path if path.exists() else RECORD).read_text())
        rows += [json.dumps(row) for row in found if row["study"] == study]
    RECORD.write_text("[\n" + ",\n".join(rows) + "\n]\n")


def number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def table(*rows: list[str]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def scoreboard(groups: dict[str, list[Claim]]) -> str:
    rows = []
    for finding in Finding:
        claims = groups[finding.text]
        verdict, reasons = judge(claims)
        held = [claim.holds for claim in claims if claim.role == "evidence"]
        page = f"[{finding.paper}]({claims[0].study.partition('-')[0]}.md)"
        kinds = Counter(reason.partition(": ")[0] for reason in reasons)
        why = "; ".join(
            f"the control passes too in {count}" if kind.startswith("its control") else kind
            for kind, count in kinds.items()
            if kind != "fails"
        )
        rows.append([page, finding.text, f"**{verdict}**", f"{sum(held)} of {len(held)}", why])
    return table(["Paper", "Finding", "Verdict", "Checks that hold", "Conditions"], *rows)


def checks(claims: list[Claim]) -> str:
    def row(claim: Claim) -> list[str]:
        controls = (f"{name}: {number(value)}" for name, value in (claim.control or {}).items())
        name = title(claim)
        if claim.role != "evidence":
            name += f" ({claim.role})"
        measured = number(claim.measured)
        if not claim.holds:
            measured += " **fails**"
        control = "; ".join(controls)
        if claim.control_holds:
            control += " **passes too**"
        return [name, measured, f"{claim.comparison} {claim.threshold:g}", control]

    parts = []
    for finding in Finding:
        own = [one for one in claims if one.finding == finding.text and one.holds is not None]
        heading = ["Check", "Measured", "Threshold", "Control"]
        parts.append(f"### {finding.text}\n\n{table(heading, *map(row, own))}")
    return "\n\n".join(parts)


def main(argument: str | None = None) -> None:
    if argument not in (None, "--check"):
        record(Path(argument))
    claims = [Claim.model_construct(**row) for row in json.loads(RECORD.read_text())]
    groups = by_finding(claims)
    verdicts = Counter(judge(groups[one.text]).verdict for one in Finding if one.paper in PAPERS)
    counts = ", ".join(f"{verdicts[verdict]} {verdict}" for verdict in get_args(Verdict))
    parts = {"counts": counts, "scoreboard": f"\n{scoreboard(groups)}\n"}
    parts["checks"] = f"\n{checks(claims)}\n"
    for path in (ROOT / "README.md", RECORD.with_suffix(".md")):
        old = path.read_text(encoding="utf-8")
        marked = r"(<!-- (\w+) -->).*?(<!-- end -->)"
        new = re.sub(marked, lambda found: found[1] + parts[found[2]] + found[3], old, flags=re.S)
        if new != old and argument == "--check":
            sys.exit(f"{path} is out of date. Run scripts/tables/claims.py.")
        elif new != old:
            path.write_text(new, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
