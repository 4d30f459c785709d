"""Writes that either happen whole or leave nothing, and reads that say what is damaged."""

import errno
import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from jaxattn.errors import DiskFullError, InputError, StorageError

PARTIAL = ".partial-"
# NumPy reads headers with `ast`, which before Python 3.11.8 fails if two threads are in it.
_PARSING = threading.RLock()


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `target` if the body succeeds."""
    suffix = target.suffix if target.suffix[1:].isalnum() else ""  # Writers choose formats by it.
    scratch = target.with_name(f"{PARTIAL}{uuid.uuid4().hex[:12]}{suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        for written in [*scratch.rglob("*"), scratch] if scratch.is_dir() else [scratch]:
            flush(written)
        scratch.replace(target)
        flush(target.parent)  # Or a power cut could undo the rename and keep a later one.
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises ValueError.
        text = str(error).lower()
        full = "no space left" in text or "quota" in text
        reason = "the disk is full. Free some space" if full else f"{_brief(error)}. Mend that"
        kind = DiskFullError if full else StorageError
        raise kind(
            f"Cannot write {target}: {reason} and run the same command again. "
            "What was saved before is intact."
        ) from error
    finally:
        remove(scratch)
        remove(scratch.with_name(f"{scratch.name}.orbax-checkpoint-tmp"))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network disks cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def _brief(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0][:160] or repr(error)


def remove(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises if the parent is unreadable)
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


@contextmanager
def reading(path: Path, hint: str) -> Iterator[None]:
    """Report any failure to read `path` as damage. Parsers raise too many kinds to list."""
    try:
        yield
    except (StorageError, InputError, MemoryError):
        raise
    except Exception as error:
        raise StorageError(f"{path} is damaged ({_brief(error)}). {hint}") from error


def write_arrays(path: Path, index: Any, arrays: Mapping[str, Any], compress: bool = True) -> None:
    """An .npz file of plain arrays, with JSON that describes them under `index`."""
    described = np.frombuffer(json.dumps(index).encode(), np.uint8)
    # NumPy's own level of compression takes four times as long, for 6% less.
    with ZipFile(path, "w", ZIP_DEFLATED if compress else ZIP_STORED, compresslevel=4) as archive:
        for name, array in {"index": described, **arrays}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


@contextmanager
def open_arrays(path: Path) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    with _PARSING, path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        yield json.loads(arrays["index"].tobytes()), arrays
