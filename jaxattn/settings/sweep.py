"""From written settings, overrides and a `sweep:` block to the settings of each member."""

import contextlib
import itertools
import json
import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Generic, Self, Union, get_args, get_origin

import pydantic

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings, SettingsT, as_input_errors, unknown_keys
from jaxattn.settings.components import CodePolicy, Component
from jaxattn.settings.keys import Flat, flatten, into_lists, look_up, nest

MAX_MEMBERS = 4096

Product = dict[str, Sequence[Any]]  # The values of each swept key. Every combination is a member.
Choice = dict[str, Any]  # One such combination.


@dataclass(frozen=True)
class Overlay:
    """One source of settings, such as a file or the command line.

    Attributes:
        values: The settings that all members share.
        products: What is swept.
        is_whole_sweep: Whether `sweep` is a list or empty, and so replaces an earlier sweep.
    """

    values: Flat
    products: list[Product]
    is_whole_sweep: bool = False

    @classmethod
    def read(cls, kind: type[Settings], written: Mapping[str, Any]) -> Self:
        """Separate the `written` settings of a `kind` into those that are set and those swept."""
        flat = flatten(written)
        is_whole_sweep = "sweep" in flat
        listed = flat.pop("sweep", None) or [{}]
        is_list = isinstance(listed, list | tuple)
        if not is_list or not all(isinstance(product, Mapping) for product in listed):
            raise InputError("sweep: needs keys with lists of values, as in `seed: [0, 1]`.")

        values = {}
        swept = {}
        for key, value in flat.items():
            if key.startswith("sweep."):
                swept[key.removeprefix("sweep.")] = value
            else:
                values[key] = value
        shared = _product(swept)
        products = [_product(product) | shared for product in listed]
        return cls(
            values=_spell_out(kind, values), products=products, is_whole_sweep=is_whole_sweep
        )

    @property
    def swept_keys(self) -> list[str]:
        """The dotted keys that are swept, in the order in which they were written."""
        keys = itertools.chain.from_iterable(self.products)
        return list(dict.fromkeys(keys))

    @property
    def inner_swept_keys(self) -> set[str]:
        """The keys inside swept values that are whole sections."""
        keys: set[str] = set()
        for product in self.products:
            for key, values in product.items():
                for value in values:
                    keys.update(flatten({key: value}))
        return keys - set(self.swept_keys)

    @property
    def keys(self) -> frozenset[str]:
        """The dotted keys that are set or swept."""
        return frozenset([*self.values, *self.swept_keys, *self.inner_swept_keys])

    def choices(self) -> list[Choice]:
        """Return each combination of the swept values."""
        count = 0
        for product in self.products:
            count += math.prod(len(values) for values in product.values())
        if count > MAX_MEMBERS:
            raise _too_many(count)

        choices = []
        for product in self.products:
            for values in itertools.product(*product.values()):
                choices.append(dict(zip(product, values, strict=True)))
        return choices

    def overridden_by(self, other: Self) -> Self:
        """Lay `other` over these settings.

        Setting a key takes it out of the sweep. Sweeping it replaces its earlier values.
        """
        for key in other.swept_keys:
            if _is_among(key, other.values):
                raise InputError(f"{key} is both set and swept. Keep one.")

        overridden = other.keys
        earlier_products = [{}] if other.is_whole_sweep else self.products
        products = []
        for earlier in earlier_products:
            kept = {key: earlier[key] for key in earlier if not _is_among(key, overridden)}
            for later in other.products:
                products.append(kept | later)

        merged = type(self)(values=self.values | other.values, products=products)
        hidden = merged.inner_swept_keys & other.values.keys()
        if hidden:
            raise InputError(f"{min(hidden)} is set inside a swept section. Change it there.")
        return merged


def _is_among(key: str, keys: Collection[str]) -> bool:
    """Return whether `keys` has this key. `task` and `task.name` count as the same."""
    return key in keys or f"{key}.name" in keys or key.removesuffix(".name") in keys


def _product(written: Mapping[str, Any]) -> Product:
    product: Product = {}
    for key, values in flatten(written).items():
        is_list = isinstance(values, Sized) and not isinstance(values, str | Mapping)
        if not is_list or len(values) == 0:
            raise InputError(f"sweep.{key}: needs a list of values, as in [0, 1], not {values!r}.")
        if len(values) > MAX_MEMBERS:
            raise _too_many(len(values))
        product[key] = list(values)
    return product


def _too_many(count: int) -> InputError:
    return InputError(f"The sweep has {count:,} members; the limit is {MAX_MEMBERS:,}. Split it.")


def _spell_out(kind: type[Settings], flat: Flat) -> Flat:
    """Expand `task: binding` to `task.name: binding`, and forget sections with nothing in them."""
    spelled: Flat = {}
    for key, value in flat.items():
        section = _section_type(kind, key)
        if section and isinstance(value, Mapping) and not value:
            continue
        if section and issubclass(section, Component):
            key += ".name"
        elif section and value is None:
            continue
        if key in spelled:
            raise InputError(f"{key} is given twice. Keep one.")
        spelled[key] = value
    return spelled


def _section_type(kind: type[Settings], key: str) -> type[Settings] | None:
    """Return the class of the section at `key`. In a component, any subclass may declare it."""
    name, _, rest = key.partition(".")
    for owner in [kind, *kind.__subclasses__()]:
        if name not in owner.model_fields:
            continue
        for declared in _alternatives(owner.model_fields[name].annotation):
            if isinstance(declared, type) and issubclass(declared, Settings):
                return _section_type(declared, rest) if rest else declared
    return None


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """Split a union into its types, unless it is optional: there, None is a value to be kept."""
    is_union = get_origin(annotation) in (Union, UnionType)
    if is_union and NoneType not in get_args(annotation):
        return get_args(annotation)
    return (annotation,)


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
    return overlay.values | _spell_out(kind, flatten(choice))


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
        section = _section_type(kind, ".".join(names[:depth]))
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
