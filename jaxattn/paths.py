"""The one check of every path that a user gives."""

import errno
import os
import re
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError

# `Path` turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def local_path(given: Any) -> Path:
    """The path with `~` expanded. It need not exist, but it must be possible on a local disk."""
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
