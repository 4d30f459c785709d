"""The scoreboard, the README's counts and the side on which each check is expected.

All come from docs/studies/claims.json, the record of the studies' full runs.

python scripts/tables/claims.py [OUT]    # With OUT, first record the runs that are there.
python scripts/tables/claims.py --check  # Change nothing, and fail if anything is out of date.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import get_args

import yaml

from jaxattn.studies import LONG_STUDIES, STUDIES
from jaxattn.studies.claims import EXPECTED, Claim, Verdict, by_finding, judge, title
from jaxattn.studies.findings import Finding

ROOT = Path(__file__).parents[2]
PAPERS = "Scores", "Multi-hop", "Binding", "Lengths", "Pairs"  # The README counts their findings.
RECORD = ROOT / "docs" / "studies" / "claims.json"
ROWS = yaml.safe_load(Path(__file__).with_name("scoreboard.yaml").read_text(encoding="utf-8"))
ORDER = (*STUDIES, *LONG_STUDIES)

Runs = dict[tuple[str, int], list[dict]]  # The claims of each study and seed.


def recorded() -> Runs:
    runs = defaultdict(list)
    for row in json.loads(RECORD.read_text(encoding="utf-8")):
        runs[row["study"], row["seed"]].append(row)
    return runs


def record(out: Path) -> None:
    """A study and seed that is not under `out` keeps its recorded claims."""
    runs = recorded()
    for path in out.glob("*/claims.json"):
        study, _, seed = path.parent.name.rpartition("-")
        rows = json.loads(path.read_text(encoding="utf-8"))
        for row in rows:
            del row["expected"]  # That came from the earlier record.
        runs[study, int(seed)] = [{"seed": int(seed)} | row for row in rows]
    in_order = sorted(runs, key=lambda run: (ORDER.index(run[0]), run[1]))
    lines = [json.dumps(row) for run in in_order for row in runs[run]]
    RECORD.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")


def sides(runs: Runs) -> dict[str, dict[str, bool | None]]:
    """Whether each check held at every seed, or failed at every seed. Otherwise it is None."""
    found: dict[str, dict[str, bool | None]] = {}
    for (study, seed), rows in runs.items():
        held = {row["claim"]: row["holds"] for row in rows if row["holds"] is not None}
        before = found.get(study, held)
        if before.keys() != held.keys():
            sys.exit(f"Seed {seed} of {study} has other checks than its first. Run both again.")
        found[study] = {
            claim: holds if holds == before[claim] else None for claim, holds in held.items()
        }
    return found


def claims_by_seed(runs: Runs, finding: Finding) -> list[list[Claim]]:
    """The claims on a finding at each seed of the study that settles it."""
    claims = {run: [Claim.model_construct(**row) for row in rows] for run, rows in runs.items()}
    first_seeds = [claim for (_, seed), own in claims.items() if seed == 0 for claim in own]
    settling = by_finding(first_seeds)[finding.text][0].study
    return [by_finding(own)[finding.text] for run, own in claims.items() if run[0] == settling]


def verdict_of(seeds: list[list[Claim]]) -> str:
    verdicts = {judge(claims).verdict for claims in seeds}
    return verdicts.pop() if len(verdicts) == 1 else "unsettled"


def number(value: float | None) -> str:
    if value is None:
        return "not finite"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.005:
        return f"{value:.0e}"
    is_just_past_one = 1 < value < 1.01
    return f"{value:.3f}" if is_just_past_one else f"{value:.2f}"


def row_of(finding: Finding, runs: Runs) -> list[str]:
    seeds = claims_by_seed(runs, finding)
    row = ROWS[finding.name]
    shown = [[claim for claim in claims if title(claim) == row["check"]] for claims in seeds]
    if not all(shown):
        sys.exit(f"scoreboard.yaml names a check that {finding.name} lacks: {row['check']}")
    first = shown[0][0]
    controls = [f"{name}: {number(value)}" for name, value in (first.control or {}).items()]

    known = sides(runs)[first.study]
    checks = Counter(known[claim.claim] for claim in seeds[0] if claim.role == "evidence")
    tally = f"{checks[True]} of {checks.total()}"
    if checks[None]:
        tally += f", {checks[None]} unsettled"
    held = [claim for claim in seeds[0] if claim.role == "evidence" and claim.holds]
    if any(claim.control_holds for claim in held):
        tally += ", but a control too"
    if any(claim.condition for claim in held):
        tally += ", some on easier terms"
    return [
        f"[{finding.paper}]({row.get('page', first.study.partition('-')[0])}.md): {finding.text}",
        f"**{verdict_of(seeds)}** ({tally})",
        row["figure"],
        str(row.get("paper", "")),
        "; ".join(number(claims[0].measured) for claims in shown),
        "; ".join(controls),
    ]


def scoreboard(runs: Runs) -> str:
    heading = ["Finding", "Verdict", "One figure", "Paper", "Ours", "Control"]
    lines = [heading, ["---"] * len(heading), *(row_of(finding, runs) for finding in Finding)]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def counts(runs: Runs) -> str:
    findings = [finding for finding in Finding if finding.paper in PAPERS]
    verdicts = Counter(verdict_of(claims_by_seed(runs, finding)) for finding in findings)
    names = [name for name in (*get_args(Verdict), "unsettled") if verdicts[name]]
    return ", ".join(f"{verdicts[name]} {name}" for name in names)


def main(argument: str | None = None) -> None:
    if argument not in (None, "--check"):
        record(Path(argument))
    runs = recorded()
    parts = {"counts": counts(runs), "scoreboard": f"\n{scoreboard(runs)}\n"}
    marked = re.compile(r"(<!-- (counts|scoreboard) -->).*?(<!-- end -->)", re.S)
    texts = {EXPECTED: json.dumps(sides(runs), indent=1) + "\n"}
    for path in (ROOT / "README.md", RECORD.with_suffix(".md")):
        old = path.read_text(encoding="utf-8")
        texts[path] = marked.sub(lambda found: found[1] + parts[found[2]] + found[3], old)
    for path, text in texts.items():
        if argument != "--check":
            path.write_text(text, encoding="utf-8")
        elif text != path.read_text(encoding="utf-8"):
            sys.exit(f"{path} is out of date. Run scripts/tables/claims.py.")


if __name__ == "__main__":
    main(*sys.argv[1:])
