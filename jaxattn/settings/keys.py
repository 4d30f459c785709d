"""Nested settings as one flat mapping from dotted keys, and back."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings

Flat = dict[str, Any]


def flatten(nested: Mapping[str, Any]) -> Flat:
    """Spell each key out, so that `{"a": {"b": 1}}` and `{"A.b": 1}` both become `{"a.b": 1}`."""
    if not isinstance(nested, Mapping):
        raise InputError(
            f"Overrides must be a dict, as in {{'train.steps': 200}}, not {nested!r:.80}. "
            "A folder is given as out=."
        )
    flat: Flat = {}
    for key, value in _leaves(nested, ""):
        if key in flat:
            raise InputError(f"{key} is given twice. Keep one.")
        flat[key] = value
    return flat


def _leaves(nested: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        key = prefix + str(name).strip().lower()
        if isinstance(value, Settings):
            value = value.written()
        if isinstance(value, Mapping) and value:
            yield from _leaves(value, key + ".")
        else:
            yield key, value


def nest(flat: Flat) -> dict[str, Any]:
    """Turn dotted keys back into nested sections. This is the inverse of `flatten`."""
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        level = nested
        for section in sections:
            level = level.setdefault(section, {})
            if not isinstance(level, dict):
                raise InputError(f"'{section}' is given a value, so {key} cannot be. Keep one.")
        if name in level:
            raise InputError(
                f"{key} is a section, so set the keys inside it in place of {value!r}."
            )
        level[name] = value
    return nested


def look_up(nested: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """Return the value or section at a dotted key, in which a number picks an item of a list."""
    found: Any = nested
    for name in key.split("."):
        if isinstance(found, list):
            found = dict(enumerate(found))
        elif isinstance(found, str):  # `schedule: cosine` is short for `schedule: {name: cosine}`.
            found = {"name": found}
        if not isinstance(found, Mapping):
            return default
        if name not in found:
            found = {str(spelling).lower(): value for spelling, value in found.items()}
        found = found.get(name, default)
    return found


def into_lists(flat: Flat) -> Flat:
    """Move each value with a key like `train.penalties.0.weight` into the list that it indexes."""
    result = {}
    indexed = []
    for key, value in flat.items():
        match = re.fullmatch(r"(?P<list>.+?)\.(?P<index>\d+)\.(?P<inner>.+)", key)
        if match:
            indexed.append(match)
        else:
            result[key] = value

    for match in indexed:
        key = match.string
        name = match["list"]
        index = int(match["index"])
        items = result.get(name)
        if not isinstance(items, list | tuple) or index >= len(items):
            raise InputError(f"{key}: {name} lists no item {index}. List it; items count from 0.")
        item = _flatten_item(items[index])
        item[match["inner"]] = flat[key]
        result[name] = list(items)
        result[name][index] = nest(item)
    return result


def _flatten_item(item: Any) -> Flat:
    if isinstance(item, Settings):
        return flatten(item.written())
    if isinstance(item, Mapping):
        return flatten(item)
    return flatten({"name": item})


def agree(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    """Return whether all that was `stored` still holds. A later release may have added settings."""
    now = flatten(current)
    for key, value in flatten(stored).items():
        if key not in now or not _agrees(value, now[key]):
            return False
    return True


def _agrees(stored: Any, current: Any) -> bool:
    """A list may hold sections, such as probes, which may have gained settings too."""
    if isinstance(stored, list) and isinstance(current, list):
        return len(stored) == len(current) and all(map(_agrees, stored, current))
    if isinstance(stored, Mapping) and isinstance(current, Mapping):
        return agree(stored, current)
    return stored == current


def differences(old: Flat, new: Flat) -> dict[str, tuple[Any, Any]]:
    """Return each key whose value differs, with its old and its new value."""
    changed = {}
    for key in old | new:
        if old.get(key) != new.get(key):
            changed[key] = (old.get(key), new.get(key))
    return changed


def as_pairs(written: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Nested settings as sorted pairs of a dotted key and its value, which can be hashed."""
    return tuple(sorted((key, _frozen(value)) for key, value in flatten(written).items()))


def _frozen(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value
