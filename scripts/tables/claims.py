"""The table of docs/claims.md, from what `jaxattn reproduce` left in a folder at seeds 0 and 1.

python scripts/tables/claims.py [OUT]
"""

import json
import sys
from pathlib import Path

from jaxattn.studies import STUDIES


def checked_claims(folder: Path) -> dict[str, dict]:
    path = folder / "claims.json"
    claims = json.loads(path.read_text()) if path.exists() else []
    return {claim["claim"]: claim for claim in claims if claim["holds"] is not None}


def cell(claim: dict | None) -> str:
    if claim is None:
        return ""
    if claim["measured"] is None:  # JSON has neither infinity nor NaN, and NaN never holds.
        return "inf" if claim["holds"] else "**fails**"
    return f"{claim['measured']:.3g}" + ("" if claim["holds"] else " **fails**")


out = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints")
print("| Study | Claim | Threshold | Seed 0 | Seed 1 |\n|---|---|---|---|---|")
for study in STUDIES:
    first, second = (checked_claims(out / f"{study}-{seed}") for seed in (0, 1))
    for name, claim in (first | second).items():
        threshold = f"{claim['comparison']} {claim['threshold']:g}"
        figures = cell(first.get(name)), cell(second.get(name))
        cells = f"[{study}]({study}.md)", name.replace("|", r"\|"), threshold, *figures
        print("|", " | ".join(cells), "|")
