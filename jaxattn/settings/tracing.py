"""Numbers are traced, shapes are static: members that differ in numbers share a compilation."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings, SettingsT, sections, subsections, validate
from jaxattn.settings.keys import nest

_TRACED = "jaxattn.traced"
_HOST_ONLY = "jaxattn.host_only"
_STATIC = "jaxattn.static"
_T = TypeVar("_T")

Traced = Annotated[_T, _TRACED]
"""Marks a numeric setting, as in `base: Traced[float]`, that compiled code sees as a JAX scalar
or array. Use it in arithmetic only, never in a Python `if` or a shape."""

HostOnly = Annotated[_T, _HOST_ONLY]
"""Marks a setting or section that compiled code never reads, such as the length of a run."""

Static = Annotated[_T, _STATIC]
"""Marks a section that is compiled in as it stands, whatever marks its own settings have."""


def traced_numbers(settings: Settings) -> dict[str, np.ndarray]:
    """Return the traced settings that have a value, by dotted key, as 32-bit arrays."""
    numbers = {}
    for key, value in _marked(settings, _TRACED):
        array = np.asarray(value)
        dtype = np.float32 if array.dtype.kind == "f" else np.int32
        numbers[key] = array.astype(dtype)
    return numbers


def host_only_keys(settings: Settings) -> list[str]:
    """Return the dotted keys of the settings and sections that are marked `HostOnly`."""
    return [key for key, _ in _marked(settings, _HOST_ONLY)]


def _marked(settings: Settings, mark: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in type(settings).model_fields.items():
        value = getattr(settings, name)
        if mark in field.metadata and value is not None:
            yield prefix + name, value
        elif _STATIC not in field.metadata:
            for key, section in subsections(name, value):
                yield from _marked(section, mark, f"{prefix}{key}.")


def check_rounding(members: Sequence[Settings]) -> None:
    """Refuse a number that is out of its range as a float32, and warn of two that become one."""
    seen: dict[tuple[str, bytes], Any] = {}
    for member in members:
        by_prefix = dict(sections(member))
        for key, rounded in traced_numbers(member).items():
            name = key.rpartition(".")[2]
            section = by_prefix[key.removesuffix(name)]
            value = getattr(section, name)
            bits = rounded.tobytes()
            if (key, bits) not in seen:
                _require_valid(section, key, value, rounded)
                seen[key, bits] = value
            first = seen[key, bits]
            if first != value and np.shape(first) == rounded.shape:
                warnings.warn(
                    f"{key}: {first} and {value} are the same number in float32, in which members "
                    "train. Sweep values that differ within their first 7 digits.",
                    stacklevel=2,
                )


def _require_valid(section: Settings, key: str, value: Any, traced: np.ndarray) -> None:
    if not isinstance(value, float):
        return
    # In its shortest digits, so that 0.1 stays within a range that ends at 0.1.
    rounded = float(str(traced))
    if rounded == value:
        return
    name = key.rpartition(".")[2]
    try:
        validate(type(section), dict(section) | {name: rounded})
    except InputError:
        raise InputError(
            f"{key}: {value} is {rounded} in float32, in which members train, and that is out "
            "of its range. Use at most 7 digits."
        ) from None


def with_numbers(settings: SettingsT, numbers: Mapping[str, Any]) -> SettingsT:
    """Return a copy that holds `numbers`, which may be tracers, at their dotted keys."""
    return _replaced(settings, nest(dict(numbers)))


def _replaced(value: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    if isinstance(value, tuple):
        items = []
        for index, item in enumerate(value):
            items.append(_replaced(item, changes.get(str(index), {})))
        return tuple(items)
    update = {name: _replaced(getattr(value, name), inner) for name, inner in changes.items()}
    return value.model_copy(update=update)
