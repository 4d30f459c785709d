"""When a member's steering, penalties and stages act, read from its stored settings."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.alias_generators import to_snake

from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Intervention

_MOST_HEADS = 3


def interventions_of(settings: Mapping[str, Any], first_step: int) -> list[Intervention]:
    """Those that act on some update from `first_step` on."""
    train = settings["train"]
    found = []
    for kind, name, start, own in _scheduled(settings):
        start = max(start, first_step)
        end = min(own["stop"] or train["steps"], train["steps"])
        strength = own["weight" if kind == "penalty" else "strength"]
        if strength and start < end:
            found.append(
                Intervention(kind=kind, name=name, start=start, end=end, strength=strength)
            )
    return found


def _scheduled(settings: Mapping[str, Any]) -> Iterator[tuple[Any, str, int, Mapping[str, Any]]]:
    train = settings["train"]
    for key, name in (("ablated_heads", "ablate"), ("frozen_heads", "freeze")):
        heads = settings["model"].get(key)
        if heads and settings["model"]["name"] == "transformer":
            yield "steering", f"{name} {_heads(heads)}", 0, {"stop": None, "strength": 1.0}
    for one in train.get("steering", ()):
        offset = None if one.get("offset") is None else f"offset {one['offset']}"
        aim = one.get("role") or offset
        aim = f" to {aim}" if aim else ""
        yield "steering", f"{_name(one)} {_heads(one['heads'])}{aim}", one["start"], one
    for one in train.get("penalties", ()):
        yield "penalty", f"{one['label'] or _name(one)} penalty", one["start"], one
    end = 0
    for one in train.get("curriculum", ()):
        start = end if one["start"] is None else one["start"]
        end = one["stop"]
        yield "stage", f"stage: {describe_settings(one['task'])}", start, one


def _name(component: Mapping[str, Any]) -> str:
    return to_snake(component["name"].rpartition(":")[2])


def _heads(heads: list[list[int]]) -> str:
    named = ", ".join(f"L{layer}H{head}" for layer, head in heads)
    return named if len(heads) <= _MOST_HEADS else f"{len(heads)} heads"
