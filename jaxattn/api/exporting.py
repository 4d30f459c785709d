"""One member's parameters as a file or folder, in the format that its name says."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.errors import InputError, extra
from jaxattn.paths import local_path
from jaxattn.settings.keys import nest
from jaxattn.store.checkpoints import write_checkpoint
from jaxattn.store.files import atomically

_OTHER_FORMATS = (
    *(".pt", ".pth", ".bin", ".pkl", ".pickle", ".msgpack", ".flax", ".eqx", ".npy", ".h5"),
    *(".hdf5", ".keras", ".onnx", ".gguf", ".nc", ".csv", ".json", ".zip", ".tar", ".gz"),
)


def export_path(path: Any) -> Path:
    target = local_path(path).resolve()
    if target.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"jaxattn does not write {target.suffix} weights. Name a .safetensors or .npz file, or "
            "a folder for an Orbax checkpoint."
        )
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} exists. Export to a new path.")
    return target


def write_params(target: Path, params: dict[str, Any]) -> None:
    """A file holds the arrays by their dotted names, and an Orbax folder holds them nested."""
    with atomically(target) as scratch:
        match target.suffix.lower():
            case ".safetensors":
                scratch.write_bytes(extra("safetensors.numpy").save(params))
            case ".npz":
                with scratch.open("wb") as file:
                    np.savez(file, allow_pickle=False, **params)
            case _:
                write_checkpoint(scratch, nest(params))
