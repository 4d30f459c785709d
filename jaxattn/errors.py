"""The errors that jaxattn raises on purpose. Each message names the cause and how to fix it."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class JaxattnError(Exception):
    """The base class of `InputError`, `StorageError` and `MismatchError`, to catch all three."""


class InputError(JaxattnError, ValueError):
    """A setting, file or argument cannot be used.

    It is also a `ValueError`. The command line prints its message and exits with status 2.
    """


class ChangedCodeError(InputError):
    """The user's own code no longer does what it did when a run was stored."""


class StorageError(JaxattnError):
    """A run's folder is damaged, its disk is full, or another process is writing to it."""


class DiskFullError(StorageError):
    """A file could not be written for lack of space."""


class MismatchError(JaxattnError):
    """A step that had to be recomputed is further from the one in training than is allowed."""


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved its progress.

    Repeat the same call to resume. It is a `KeyboardInterrupt` and no `JaxattnError`, so
    `except Exception` does not catch it.
    """


def suggest(given: str, valid: Iterable[str]) -> str:
    """Return a sentence that offers the nearest valid name, or lists them all if none is near."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(given.lower(), names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    if not names:
        return "There are none to choose from."
    return f"Choose from: {', '.join(names)}."


def extra(name: str, group: str = "pretrained") -> ModuleType:
    """Import a module of an optional `group` of dependencies, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"This needs {name}, from the `{group}` extra. In a clone of jaxattn, run: "
            f"pip install '.[{group}]'"
        ) from None
