"""The errors that jaxattn raises on purpose. Each message names the cause and the mend."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class JaxattnError(Exception):
    """Base of the errors below."""


class InputError(JaxattnError, ValueError):
    """A setting, file or argument cannot be used. The command line exits with status 2."""


class ChangedCodeError(InputError):
    """The user's own code no longer does what it did when a run was stored."""


class StorageError(JaxattnError):
    """A run folder is damaged, full, or held by another writer."""


class MismatchError(JaxattnError):
    """A recomputed step differs from the one that training saw."""


class Interrupted(KeyboardInterrupt):
    """Training was told to stop, and has saved its progress."""


def suggest(given: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them if none is near."""
    names = sorted(valid)
    if nearest := difflib.get_close_matches(given.lower(), names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


def extra(name: str) -> ModuleType:
    """Import a module of the `pretrained` extra, or say how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(
            f"This needs {name}, from the `pretrained` extra. In a clone of jaxattn, run: "
            "pip install '.[pretrained]'"
        ) from None
