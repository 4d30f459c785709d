"""The tables of docs/claims.md, from what `jaxattn reproduce` left in a folder.

python scripts/claims_table.py [OUT]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from jaxattn.studies import STUDIES


def shown(figure: float | dict | None) -> str:
    if isinstance(figure, dict):
        return "; ".join(f"{name}: {shown(value)}" for name, value in figure.items())
    return "inf or none" if figure is None else f"{figure:.{4 if abs(figure) >= 1000 else 3}g}"


def cell(claim: dict | None) -> str:
    failed = " **fails**" if claim and claim["holds"] is False else ""
    return shown(claim["measured"]) + failed if claim else ""


out = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints")
by_seed: dict[tuple[str, str], dict[int, dict]] = defaultdict(dict)
for study in STUDIES:
    for seed in (0, 1):
        if (path := out / f"{study}-{seed}" / "claims.json").exists():
            for claim in json.loads(path.read_text()):
                by_seed[study, claim["claim"].replace("|", r"\|")][seed] = claim

checked, reported = [], []
for (study, name), claims in by_seed.items():
    first, start = claims[min(claims)], f"| [{study}]({study}.md) | {name} |"
    if first["holds"] is None:
        reported.append(f"{start} {cell(claims.get(0))} |")
    else:
        threshold = f"{first['comparison']} {first['threshold']:g}"
        checked.append(f"{start} {threshold} | {cell(claims.get(0))} | {cell(claims.get(1))} |")

print("## Checked\n\n| Study | Claim | Threshold | Seed 0 | Seed 1 |\n|---|---|---|---|---|")
print(*checked, sep="\n")
print("\n## Reported only\n\n| Study | Figure | Seed 0 |\n|---|---|---|")
print(*reported, sep="\n")
