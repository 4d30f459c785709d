"""Reading a fork's arms from a YAML or JSON file."""

import re
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.settings.files import read_file

_KEYS = ("step", "repeats", "arms")


def read_arms(path: Path) -> dict[str, Any]:
    """The arguments of `Run.fork` that a file gives. Without the key `arms`, it is all arms."""
    written = read_file(path)
    if not written.keys() & set(_KEYS):
        return {"arms": written}
    for key in written:
        if key not in _KEYS:
            raise InputError(
                f"{path} has the unknown key '{key}'. {suggest(key, _KEYS)} Beside step or "
                "repeats, each arm goes under arms."
            )
    if re.fullmatch(r"\d{1,9}", str(written.get("repeats"))):
        written["repeats"] = int(written["repeats"])
    return written
