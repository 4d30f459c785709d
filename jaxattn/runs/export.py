"""One member's parameters as a file or folder, in the format that is asked for or named."""

from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from jaxattn.errors import InputError, extra, suggest
from jaxattn.runtime.files import atomically
from jaxattn.runtime.paths import local_path
from jaxattn.settings.keys import nest
from jaxattn.store.checkpoints import write_checkpoint

Format = Literal["orbax", "safetensors", "npz", "transformers"]
_FILES = {".safetensors": "safetensors", ".npz": "npz"}
_OTHER_FORMATS = [
    ".pt",
    ".pth",
    ".bin",
    ".pkl",
    ".pickle",
    ".msgpack",
    ".flax",
    ".eqx",
    ".npy",
    ".h5",
    ".hdf5",
    ".keras",
    ".onnx",
    ".gguf",
    ".nc",
    ".csv",
    ".json",
    ".zip",
    ".tar",
    ".gz",
]


def export_target(path: Any, format: str | None) -> tuple[Path, str]:
    target = local_path(path).resolve()
    named = _FILES.get(target.suffix.lower())
    format = str(format or named or "orbax").lower()
    if format not in get_args(Format):
        raise InputError(f"Unknown format '{format}'. {suggest(format, get_args(Format))}")
    if named not in (None, format):
        raise InputError(f"{target.name} is no name for the format {format}. Change its ending.")
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"jaxattn does not write {target.suffix} weights. Name a .safetensors or .npz file, or "
            "a folder for an Orbax checkpoint."
        )
    may_be_folder = format not in _FILES.values()
    if target.exists() and not (may_be_folder and target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} exists. Export to a new path.")
    return target, format


def write_params(target: Path, format: str, params: dict[str, Any]) -> None:
    """A file holds the arrays by their dotted names, and an Orbax folder holds them nested."""
    with atomically(target) as scratch:
        match format:
            case "safetensors":
                scratch.write_bytes(extra("safetensors.numpy").save(params))
            case "npz":
                with scratch.open("wb") as file:
                    np.savez(file, allow_pickle=False, **params)
            case _:
                write_checkpoint(scratch, nest(params))


def write_for_transformers(target: Path, model: Any, task: Any, step: int | None = None) -> None:
    from jaxattn.pretrained.export.files import transformers_files  # Only this format needs JAX.

    files = transformers_files(model, task, step)
    with atomically(target) as scratch:
        scratch.mkdir()
        for name, content in files.items():
            (scratch / name).write_bytes(content)
