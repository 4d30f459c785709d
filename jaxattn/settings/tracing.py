"""Numbers are traced, shapes are static: members that differ in numbers share a compilation."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np

from jaxattn.settings.base import Settings, SettingsT

_TRACED = "jaxattn.traced"
_T = TypeVar("_T")

Traced = Annotated[_T, _TRACED]
"""Marks a numeric setting, as in `base: Traced[float]`, that compiled code sees as a JAX scalar
or array. Use it in arithmetic only, never in a Python `if` or a shape."""


def traced_numbers(settings: Settings) -> dict[str, np.ndarray]:
    """The traced settings that have a value, by dotted key, as 32-bit arrays."""
    arrays = {key: np.asarray(value) for key, value in _traced(settings, "")}
    return {
        key: array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        for key, array in arrays.items()
    }


def _traced(settings: Settings, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if isinstance(value, Settings):
            yield from _traced(value, f"{prefix}{name}.")
        elif _TRACED in field.metadata and value is not None:
            yield prefix + name, value


def with_numbers(settings: SettingsT, numbers: Mapping[str, Any]) -> SettingsT:
    """A copy that holds `numbers`, which may be tracers, at their dotted keys."""
    changes = {key: value for key, value in numbers.items() if "." not in key}
    for section in {key.partition(".")[0] for key in numbers if "." in key}:
        inner = {
            key.partition(".")[2]: value
            for key, value in numbers.items()
            if key.startswith(section + ".")
        }
        changes[section] = with_numbers(getattr(settings, section), inner)
    return settings.model_copy(update=changes)
