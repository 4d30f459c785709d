"""Giving a parent's arms one compiled step.

Each arm gets the steering and penalties of all the others, switched off. Arms then train side by
side, and differ from their control by what they change alone, and not also by rounding.
"""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from jaxattn.settings import Settings
from jaxattn.settings.tracing import traced_numbers, with_numbers
from jaxattn.training.config import Config


def sharing_a_step(configs: Sequence[Config]) -> list[Config]:
    steering = _padded([one.train.steering for one in configs], _compiled_form, "strength")
    penalties = _padded([one.train.penalties for one in configs], _log_name, "weight")
    shared = []
    for config, own_steering, own_penalties in zip(configs, steering, penalties, strict=True):
        lists = {"steering": own_steering, "penalties": own_penalties}
        longer = {key: items for key, items in lists.items() if items}
        shared.append(config.model_copy(update={"train": config.train.model_copy(update=longer)}))
    return shared


def _padded(
    lists: Sequence[Sequence[Any]], kind_of: Callable[[Any], str], dose: str
) -> list[tuple[Any, ...]]:
    """Make the lists alike. What one lacks is another's item, with a `dose` of 0."""
    by_slot = [_by_slot(items, kind_of) for items in lists]
    switched_off: dict[tuple[str, int], Any] = {}
    for items in by_slot:
        for slot, item in items.items():
            switched_off.setdefault(slot, item.model_copy(update={dose: 0.0}))
    return [tuple((switched_off | items).values()) for items in by_slot]


def _by_slot(items: Sequence[Any], kind_of: Callable[[Any], str]) -> dict[tuple[str, int], Any]:
    seen: Counter[str] = Counter()
    slots = {}
    for item in items:
        kind = kind_of(item)
        slots[kind, seen[kind]] = item
        seen[kind] += 1
    return slots


def _compiled_form(item: Settings) -> str:
    shapes = {key: number.shape for key, number in traced_numbers(item).items()}
    return json.dumps(with_numbers(item, shapes).to_dict())


def _log_name(penalty: Any) -> str:
    return penalty.log_name
