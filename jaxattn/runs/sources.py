"""Where settings come from: a preset, a file of settings or of data, a dict or a `Config`."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, suggest
from jaxattn.runtime.paths import local_path
from jaxattn.settings import Settings
from jaxattn.settings.files import read_file

_PRESETS = Path(__file__).parent.parent / "presets"
_FOR_FILES = _PRESETS / "for_files"  # Recipes for a file of data, which are no presets.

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


def read_source(source: SettingsSource | Source) -> Source:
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
    task = _task_for(path)
    if task:
        recipe = read_file(_FOR_FILES / f"{task}.yaml")
        return Source(recipe | {"task": {"name": task, "path": str(path)}}, path.stem)
    return Source(read_file(path), path.stem, path.resolve().parent)


def _task_for(path: Path) -> str | None:
    """The task that reads a file of data. Settings may be kept in a .txt file too."""
    from jaxattn.tasks.data.tables import SUFFIXES  # It loads JAX, which listing presets does not.

    if path.suffix.lower() != ".txt":
        return "dataset" if path.suffix.lower() in SUFFIXES else None
    with suppress(InputError):
        if {key.partition(".")[0] for key in read_file(path)} & {"task", "model", "train", "sweep"}:
            return None
    return "text"
