"""Where settings come from: a preset, a file of settings or of data, a dict or a `Config`."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.runtime.paths import local_path, read_text
from jaxattn.settings import Settings, flatten
from jaxattn.settings.files import MAX_FILE_BYTES, read_file

_PRESETS = Path(__file__).parent.parent / "presets"
_FOR_FILES = _PRESETS / "for_files"  # Recipes for a file of data, which are no presets.
_SECTIONS = ("task", "model", "train", "evaluate", "checkpoint", "phases", "sweep", "seed")
_TABLE_KEYS = {
    f"task.{key}" for key in ("line", "columns", "answer_path", "input_column", "answer_column")
}

SettingsSource = str | os.PathLike | Mapping[str, Any] | Settings


def presets() -> dict[str, str]:
    """Each preset's name and its YAML, whose first line says what it is."""
    return {name: path.read_text(encoding="utf-8") for name, path in _preset_paths().items()}


def _preset_paths() -> dict[str, Path]:
    paths = [path for path in _PRESETS.glob("*/*.yaml") if path.parent != _FOR_FILES]
    return dict(sorted((path.stem, path) for path in paths))


def preset_path(name: str) -> Path:
    if name.lower() not in presets():
        raise InputError(f"Unknown preset '{name}'. {suggest(name, presets())}")
    return _preset_paths()[name.lower()]


@dataclass(frozen=True)
class Source:
    written: Mapping[str, Any]
    name: str = "run"  # Of the default run folder.
    folder: Path | None = None  # Where the user's own code is looked for first.


def read_source(
    source: SettingsSource | Source, overrides: Mapping[str, Any] | None = None
) -> Source:
    """The `overrides` may say how a file of data is to be read."""
    if isinstance(source, Source):
        return source
    if isinstance(source, Settings):
        return Source(source.written())
    if isinstance(source, Mapping):
        return Source(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Settings must be a preset's name, a file or a Config, not {source!r}.")
    path = local_path(source)
    is_name = isinstance(source, str) and path.name == source and not path.suffix
    if is_name and (path.name.lower() in presets() or not path.is_file()):
        path = preset_path(path.name)
    elif not path.exists():
        nearby = [str(other) for other in path.parent.glob(f"*{path.suffix}") if other.is_file()]
        raise InputError(
            f"There is no file {path}. {suggest(str(path), [*nearby[:20], *presets()])}"
        )
    task = _task_for(path, flatten(overrides or {}))
    if task:
        recipe = read_file(_FOR_FILES / f"{task}.yaml")
        return Source(recipe | {"task": {"name": task, "path": str(path)}}, path.stem)
    return Source(read_file(path), path.stem, path.resolve().parent)


def _task_for(path: Path, overrides: Mapping[str, Any]) -> str | None:
    """The task that reads a file of data, or None for a file of settings."""
    if path.is_dir() or _holds_settings(path):
        return None
    named = str(overrides.get("task.name", "")).lower()
    if named in ("text", "dataset"):
        return named
    if path.suffix.lower() != ".txt" or overrides.keys() & _TABLE_KEYS:
        return "dataset"
    from jaxattn.tasks.data.table_files import is_running_text  # It loads JAX.

    return "text" if is_running_text(path) else "dataset"


def _holds_settings(path: Path) -> bool:
    """Settings may be kept under any ending, and are then known by their sections."""
    if path.suffix.lower() in (".yaml", ".yml") or not path.is_file():
        return True
    try:
        written = read_file(path)
    except InputError:
        return path.suffix.lower() == ".json" and _is_broken_object(path)
    has_section = any(key.partition(".")[0] in _SECTIONS for key in written)
    rows = [key for key in written if isinstance(written[key], list) and "." not in key]
    return not written or (has_section and set(rows) <= {"sweep", "seed"})


def _is_broken_object(path: Path) -> bool:
    """Whether a JSON file begins as settings do, so that its error should speak of those."""
    with suppress(InputError):
        opening = rf'\s*\{{\s*"({"|".join(_SECTIONS)})(\.[\w.]+"|"\s*:\s*\{{)'
        return bool(re.match(opening, read_text(path, MAX_FILE_BYTES)))
    return False
