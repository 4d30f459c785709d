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
        if scratch.is_dir():
            for written in scratch.rglob("*"):
                flush(written)
        flush(scratch)
        scratch.replace(target)
        flush(target.parent)  # Or a power cut could undo the rename and keep a later one.
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError) as error:  # TensorStore raises ValueError.
        raise _write_error(target, error) from error
    finally:
        remove(scratch)
        remove(scratch.with_name(f"{scratch.name}.orbax-checkpoint-tmp"))


def _write_error(target: Path, error: Exception) -> StorageError:
    retry = "and run the same command again. What was saved before is intact."
    text = str(error).lower()
    if "no space left" in text or "quota" in text:
        return DiskFullError(f"Cannot write {target}: the disk is full. Free some space {retry}")
    return StorageError(f"Cannot write {target}: {_brief(error)}. Mend that {retry}")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network disks cannot flush a folder.
            raise
    finally:
        os.close(descriptor)


def _brief(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return getattr(error, "strerror", None) or first_line[:160] or repr(error)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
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
    """Write an .npz file of plain arrays, with JSON that describes them under `index`."""
    index_bytes = np.frombuffer(json.dumps(index).encode(), np.uint8)
    entries = {"index": index_bytes, **arrays}
    compression = ZIP_DEFLATED if compress else ZIP_STORED
    # NumPy's own level of compression takes four times as long, for 6% less.
    with ZipFile(path, "w", compression=compression, compresslevel=4) as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array, allow_pickle=False)


@contextmanager
def open_arrays(path: Path) -> Iterator[tuple[Any, Mapping[str, np.ndarray]]]:
    """Open a file from `write_arrays`, and yield its index and its arrays."""
    with _PARSING, path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
        yield json.loads(arrays["index"].tobytes()), arrays
