"""Numbers are traced, shapes are static: members that differ in numbers share a compilation."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, TypeVar

import numpy as np

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings, SettingsT, validate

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


def check_rounding(members: Sequence[Settings]) -> None:
    """Refuse a number that is out of its range as a float32, and warn of two that become one."""
    seen: dict[tuple[str, bytes], Any] = {}
    for member in members:
        for key, rounded in traced_numbers(member).items():
            *path, name = key.split(".")
            section = reduce(getattr, path, member)
            value = getattr(section, name)
            if (key, rounded.tobytes()) not in seen:
                _require_valid(section, key, value, rounded)
            first = seen.setdefault((key, rounded.tobytes()), value)
            if first != value and np.shape(first) == rounded.shape:
                warnings.warn(
                    f"{key}: {first} and {value} are the same number in float32, in which members "
                    "train. Sweep values that differ within their first 7 digits.",
                    stacklevel=2,
                )


def _require_valid(section: Settings, key: str, value: Any, traced: np.ndarray) -> None:
    # In its shortest digits, so that 0.1 stays within a range that ends at 0.1.
    if isinstance(value, float) and (rounded := float(str(traced))) != value:
        try:
            validate(type(section), dict(section) | {key.rpartition(".")[2]: rounded})
        except InputError:
            raise InputError(
                f"{key}: {value} is {rounded} in float32, in which members train, and that is out "
                "of its range. Use at most 7 digits."
            ) from None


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
