"""Settings and their values in few words, for labels and sentences."""

from collections.abc import Collection, Mapping
from typing import Any


def short_key(key: str) -> str:
    """`model.position.base` is `base`, and `model.position.name` is `position`."""
    prefix = "parent " if key.startswith("parent.") else ""
    return prefix + key.removesuffix(".name").rpartition(".")[2]


def describe_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"({describe_settings(value)})"
    if isinstance(value, list):
        return f"[{', '.join(map(describe_value, value))}]"
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def short_keys(keys: Collection[str]) -> list[str]:
    """Keys that would be confused when shortened stay whole."""
    short = ["fork of member" if key == "parent" else short_key(key) for key in keys]
    return [name if short.count(name) == 1 else key for name, key in zip(short, keys, strict=True)]


def describe_settings(settings: Mapping[str, Any], separator: str = ", ") -> str:
    """Swept settings in few words, as in `base 100, seed 2`."""
    named = zip(short_keys(settings), settings.values(), strict=True)
    return separator.join(f"{name} {describe_value(value)}" for name, value in named)
