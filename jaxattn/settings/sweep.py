"""From written settings, overrides and a `sweep:` block to the settings of each member."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

import pydantic

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings, SettingsT, as_input_errors, unknown_keys
from jaxattn.settings.components import CodePolicy, Component
from jaxattn.settings.keys import Flat, flatten, into_lists, look_up, nest
from jaxattn.settings.overlays import Choice, Overlay, Product, section_type, spell_out


@dataclass(frozen=True)
class Sweep(Generic[SettingsT]):
    """The members of a sweep, and `settings`, which resolves to the same members again."""

    members: list[SettingsT]
    swept_keys: list[str]
    settings: dict[str, Any]
    unused: dict[str, str]  # The error for each key that no member takes.


def expand(
    kind: type[SettingsT],
    written: Mapping[str, Any],
    overrides: Mapping[str, Any],
    policy: CodePolicy,
    strict: bool = True,
) -> Sweep[SettingsT]:
    """Validate every member. A key is dropped where it belongs to another member's component.

    Args:
        kind: The class of a member's settings.
        written: The settings of a file or a preset, with any `sweep` block.
        overrides: Further settings, which take precedence.
        policy: How to find the classes and the data that the settings name.
        strict: Whether a key that no member takes is an error, or is only listed as `unused`.

    Returns:
        The distinct members, and what was swept.
    """
    source = Overlay.read(kind, written)
    changes = Overlay.read(kind, overrides)
    overlay = source.overridden_by(changes)
    member_policy = replace(policy, overridden=changes.keys, namesakes={})

    distinct = {}
    resolved = []
    applied: set[str] = set()
    dropped: dict[str, str] = {}
    for choice in overlay.choices():
        values = _member_values(kind, overlay, choice)
        member, unknown = _validate_member(kind, values, member_policy)
        applied |= values.keys() - unknown.keys()
        dropped |= unknown
        plain = member.to_dict()
        distinct[json.dumps(plain)] = member
        resolved.append((choice, plain))

    unused = dropped.keys() - applied
    mistakes = {}
    if unused:
        # A preset's RoPE base is no typo just because an override chose another encoding.
        excused = _applied_keys(kind, source, policy) - {*changes.values, *changes.swept_keys}
        mistakes = {key: dropped[key] for key in sorted(unused - excused)}
    if strict and mistakes:
        raise InputError(mistakes[min(mistakes)])

    swept_keys = [key for key in overlay.swept_keys if key not in unused]
    settings = nest(_stated_values(overlay, swept_keys, resolved))
    products = _converted_products(overlay, swept_keys, resolved)
    settings["sweep"] = products[0] if len(products) == 1 else products
    return Sweep(
        members=list(distinct.values()), swept_keys=swept_keys, settings=settings, unused=mistakes
    )


def _member_values(kind: type[Settings], overlay: Overlay, choice: Choice) -> Flat:
    return overlay.values | spell_out(kind, flatten(choice))


def _validate_member(
    kind: type[SettingsT], values: Flat, policy: CodePolicy
) -> tuple[SettingsT, dict[str, str]]:
    """Return a member, and the error for each key that was dropped since its component lacks it."""
    dropped: dict[str, str] = {}
    with as_input_errors():
        while True:
            kept = {key: value for key, value in values.items() if key not in dropped}
            try:
                member = kind.model_validate(nest(into_lists(kept)), context=policy)
                return member, dropped
            except pydantic.ValidationError as failure:
                unknown = _errors_by_key(kept, failure)
                if not unknown or not all(_is_inside_component(kind, key) for key in unknown):
                    raise
                dropped |= unknown


def _errors_by_key(values: Flat, failure: pydantic.ValidationError) -> dict[str, str]:
    """Return the error for each of the keys that is unknown, or lies in an unknown section."""
    errors = {}
    for unknown, message in unknown_keys(failure).items():
        for key in values:
            if _is_within(key, unknown):
                errors[key] = message
    return errors


def _is_within(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")


def _is_inside_component(kind: type[Settings], key: str) -> bool:
    names = key.split(".")
    for depth in range(1, len(names)):
        section = section_type(kind, ".".join(names[:depth]))
        if section and issubclass(section, Component):
            return True
    return False


def _applied_keys(kind: type[Settings], overlay: Overlay, policy: CodePolicy) -> set[str]:
    """Return the keys that some valid member takes, with or without the overlay's sweep."""
    policy = replace(policy, namesakes={})
    applied: set[str] = set()
    for choice in [{}, *overlay.choices()]:
        with contextlib.suppress(InputError):
            values = _member_values(kind, overlay, choice)
            _, dropped = _validate_member(kind, values, policy)
            applied |= values.keys() - dropped.keys()
    return applied


def _stated_values(
    overlay: Overlay, swept_keys: list[str], resolved: list[tuple[Choice, dict[str, Any]]]
) -> Flat:
    """Return the sweep's settings outside its `sweep` block, converted and with their defaults."""
    unswept: Flat = {}
    for choice, member in resolved:
        chosen = flatten(choice)
        for key, value in flatten(member).items():
            if key not in chosen and key.removesuffix(".name") not in chosen:
                unswept.setdefault(key, value)

    # Members whose components differ may differ in a default, which must then stay unstated.
    def is_shared(key: str, value: Any) -> bool:
        for choice, member in resolved:
            if key not in choice and look_up(member, key, default=value) != value:
                return False
        return True

    stated = {}
    for key, value in unswept.items():
        if key in overlay.values or is_shared(key, value):
            stated[key] = value

    _, first_member = resolved[0]
    first_values = flatten(first_member)
    for key in swept_keys:
        is_stated = any(_is_within(other, key) for other in stated)
        if key in first_values and not is_stated:
            stated[key] = first_values[key]
    return stated


def _converted_products(
    overlay: Overlay, swept_keys: list[str], resolved: list[tuple[Choice, dict[str, Any]]]
) -> list[Product]:
    """Return the sweep's products, with each value in the form that its members hold."""
    absent = object()
    converted: dict[tuple[str, int], Any] = {}  # By `id`, since a written value may be a dict.
    for choice, member in resolved:
        for key, written in choice.items():
            value = look_up(member, key, default=absent)
            if value is not absent:
                converted.setdefault((key, id(written)), value)

    products = []
    for written_product in overlay.products:
        product: Product = {}
        for key, written_values in written_product.items():
            values = [converted.get((key, id(written)), absent) for written in written_values]
            if key in swept_keys and all(value is not absent for value in values):
                product[key] = values
        products.append(product)
    return products
