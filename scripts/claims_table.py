"""The tables of docs/claims.md, from what `jaxattn reproduce` left in a folder.

python scripts/claims_table.py [OUT]
"""

import json
import sys
from pathlib import Path

from jaxattn.studies import STUDIES


def shown(figure: float | dict | None) -> str:
    if isinstance(figure, dict):
        return "; ".join(f"{name}: {shown(value)}" for name, value in figure.items())
    return "not finite" if figure is None else f"{figure:.{4 if abs(figure) >= 1000 else 3}g}"


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


out = Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints")
for study in STUDIES:
    paths = {seed: out / f"{study}-{seed}" / "claims.json" for seed in (0, 1)}
    seeds = {f"Seed {n}": json.loads(path.read_text()) for n, path in paths.items() if path.exists()}
    if not seeds:
        continue
    print(f"\n## {study}\n", row("Claim", "Threshold", *seeds), sep="\n")
    print("|---" * (2 + len(seeds)) + "|")
    for claims in zip(*seeds.values(), strict=True):
        first = claims[0]
        if first["holds"] is None:  # These are long, so only the first seed's are given.
            print(row(first["claim"], "", shown(first["measured"]), *[""] * (len(seeds) - 1)))
        else:
            cells = (shown(one["measured"]) + ("" if one["holds"] else " **fails**") for one in claims)
            print(row(first["claim"], f"{first['comparison']} {first['threshold']:g}", *cells))
