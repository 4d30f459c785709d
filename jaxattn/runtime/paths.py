"""The one check of every path that a user gives."""

import errno
import json
import os
import re
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError

# `Path` turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def local_path(given: Any) -> Path:
    """Return the path with `~` expanded. It need not exist, but must be possible on a disk."""
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"Give a path as text or as a Path, not {given!r:.80}.")
    text = os.fsdecode(given)
    if _URL.match(text):
        raise InputError(f"{text} is a URL. Use a path on a local or mounted disk.")
    try:
        text.encode()  # TensorStore and HDF5 take UTF-8 only.
        path = Path(text).expanduser()
        path.stat()
    except RuntimeError:
        user = Path(text).parts[0]
        raise InputError(f"{user} is no user's home folder. Write ~/... or ./{text}.") from None
    except ValueError:
        raise InputError(f"The path {text!r} holds a character that is not text.") from None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise InputError(f"Cannot use {text}: {error.strerror}. Choose another path.") from None
    return path


def read_bytes(path: Path, most_bytes: int) -> bytes:
    """Read a file, unless it has over `most_bytes`."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size  # It is 0 for a pipe.
            content = b"" if size > most_bytes else file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if max(size, len(content)) > most_bytes:
        raise InputError(f"{path} is over {most_bytes:,} bytes. Is it the right file?")
    return content


def read_text(path: Path, most_bytes: int) -> str:
    """Read a file of at most `most_bytes` in UTF-8 or UTF-16, with or without a BOM."""
    content = read_bytes(path, most_bytes)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8.") from None
