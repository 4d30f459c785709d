"""Rewrite the tables of docs/reference/settings.md from the settings' own descriptions.

Run it after changing a setting: python scripts/tables/settings.py
"""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import jaxattn
from jaxattn.settings import Component, Settings, Traced, is_users
from jaxattn.training.curriculum import Stage

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "settings.md"
TABLES = re.compile(r"(<!-- keys of (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
CONTRACTS = {
    "task": jaxattn.Task,
    "model": jaxattn.Architecture,
    "model.attention": jaxattn.AttentionFunction,
    "model.position": jaxattn.Encoding,
    "train.optimizer": jaxattn.Optimizer,
    "train.penalties": jaxattn.Penalty,
    "train.steering": jaxattn.Steering,
    "evaluate.probes": jaxattn.Probe,
}
SECTIONS = {name: field.annotation for name, field in jaxattn.Config.model_fields.items()}
SECTIONS |= {"config": jaxattn.Config, "train.curriculum": Stage}


def built_in(contract: type[Component]) -> list[type[Component]]:
    found = [kind for child in contract.__subclasses__() for kind in (child, *built_in(child))]
    return [kind for kind in dict.fromkeys(found) if kind.name and not is_users(kind)]


def shown(default: Any) -> str:
    if isinstance(default, Settings):
        return f"`{default.name}`" if isinstance(default, Component) else ""
    if isinstance(default, tuple):
        return f"[{', '.join(map(shown, default))}]"
    if isinstance(default, float):
        return f"{default:g}"
    return f"`{default}`" if isinstance(default, str) else json.dumps(default)


def table(kind: type[Settings]) -> str:
    rows = []
    for name, field in kind.model_fields.items():
        if not field.description:
            raise ValueError(f"{kind.__name__}.{name} needs an entry under Attributes:.")
        is_traced = Traced.__metadata__[0] in field.metadata
        default = "required" if field.is_required() else shown(field.default)
        meaning = f"{field.description} Traced." if is_traced else field.description
        rows.append(f"| `{name}` | {default} | {meaning} |\n")
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""


def tables(key: str) -> str:
    """A section's table, or for a contract, a table for each set of its classes that share keys."""
    if key not in CONTRACTS:
        return table(SECTIONS[key])
    alike = defaultdict(list)
    kinds = built_in(CONTRACTS[key])
    for kind in sorted(kinds, key=lambda kind: (kind.name != kind.default_name, kind.name)):
        summary = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
        alike[table(kind)].append(f"**`{kind.name}`**: {summary}")
    parts = (("\\\n".join(names) + "\n\n" + keys).strip() for keys, names in alike.items())
    return "\n\n".join(parts) + "\n"


def rewritten(page: str) -> str:
    return TABLES.sub(lambda match: f"{match[1]}\n{tables(match[2])}\n{match[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
