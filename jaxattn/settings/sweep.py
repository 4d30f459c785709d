"""From written settings, overrides and a `sweep:` block to the settings of each member."""

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Generic, Self, Union, get_args, get_origin

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings, SettingsT, UnknownKeysError, validate
from jaxattn.settings.components import CodePolicy, Component
from jaxattn.settings.keys import Flat, flatten, into_lists, look_up, nest

MAX_MEMBERS = 4096

Product = dict[str, Sequence[Any]]


@dataclass(frozen=True)
class Overlay:
    """One source of settings, such as a file or the command line."""

    values: Flat
    products: list[Product]
    is_whole_sweep: bool = False  # Given as a list, or empty: it then replaces an earlier sweep.

    @classmethod
    def read(cls, kind: type[Settings], written: Mapping[str, Any]) -> Self:
        flat = flatten(written)
        is_whole_sweep = "sweep" in flat
        listed = flat.pop("sweep", None) or []
        if not isinstance(listed, list | tuple) or not all(isinstance(p, Mapping) for p in listed):
            raise InputError("sweep: needs keys with lists of values, as in `seed: [0, 1]`.")
        dotted = {key: flat.pop(key) for key in list(flat) if key.startswith("sweep.")}
        shared = _product({key.removeprefix("sweep."): dotted[key] for key in dotted})
        products = [_product(product) | shared for product in listed or [{}]]
        return cls(_spell_out(kind, flat), products, is_whole_sweep)

    @property
    def swept_keys(self) -> list[str]:
        return list(dict.fromkeys(key for product in self.products for key in product))

    @property
    def inner_swept_keys(self) -> set[str]:
        """The keys inside values that are whole sections."""
        pairs = (pair for product in self.products for pair in product.items())
        inner = {
            name for key, values in pairs for value in values for name in flatten({key: value})
        }
        return inner - set(self.swept_keys)

    @property
    def keys(self) -> frozenset[str]:
        """The dotted keys that are set or swept."""
        return frozenset([*self.values, *self.swept_keys, *self.inner_swept_keys])

    def overridden_by(self, other: Self) -> Self:
        """Setting a key takes it out of the sweep. Sweeping it replaces its earlier values."""
        for key in other.swept_keys:
            if _replaces(list(other.values), key):
                raise InputError(f"{key} is both set and swept. Keep one.")
        touched = list(other.keys)
        untouched = [
            {key: values for key, values in product.items() if not _replaces(touched, key)}
            for product in ([{}] if other.is_whole_sweep else self.products)
        ]
        products = [mine | theirs for mine in untouched for theirs in other.products]
        merged = type(self)(self.values | other.values, products)
        hidden = merged.inner_swept_keys & other.values.keys()
        if hidden:
            raise InputError(f"{min(hidden)} is set inside a swept section. Change it there.")
        return merged


def _replaces(touched: list[str], key: str) -> bool:
    return any(other in (key, f"{key}.name") or key == f"{other}.name" for other in touched)


def _product(written: Mapping[str, Any]) -> Product:
    product = {}
    for key, values in flatten(written).items():
        if isinstance(values, str | Mapping) or not isinstance(values, Sized) or not len(values):
            raise InputError(f"sweep.{key}: needs a list of values, as in [0, 1], not {values!r}.")
        if len(values) > MAX_MEMBERS:
            raise _too_many(len(values))
        product[key] = list(values)  # type: ignore[call-overload]
    return product


def _too_many(count: int) -> InputError:
    return InputError(f"The sweep has {count:,} members; the limit is {MAX_MEMBERS:,}. Split it.")


def _spell_out(kind: type[Settings], flat: Flat) -> Flat:
    """Expand `task: binding` to `task.name: binding`, and forget sections with nothing in them."""
    spelled: Flat = {}
    for key, value in flat.items():
        section = _section_type(kind, key)
        is_component = section and issubclass(section, Component)
        if section and (
            (value is None and not is_component) or (isinstance(value, Mapping) and not value)
        ):
            continue
        key += ".name" if is_component else ""
        if key in spelled:
            raise InputError(f"{key} is given twice. Keep one.")
        spelled[key] = value
    return spelled


def _section_type(kind: type[Settings], key: str) -> type[Settings] | None:
    """The class of the section at `key`. Inside a component, any implementation may declare it."""
    name, _, rest = key.partition(".")
    for owner in [kind, *kind.__subclasses__()]:
        annotation = getattr(owner.model_fields.get(name), "annotation", None)
        is_union = get_origin(annotation) in (Union, UnionType) and NoneType not in get_args(
            annotation
        )
        for choice in get_args(annotation) if is_union else [annotation]:
            if isinstance(choice, type) and issubclass(choice, Settings):
                return _section_type(choice, rest) if rest else choice
    return None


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
    """Validate every member. A key is dropped where it belongs to another member's component."""
    source = Overlay.read(kind, written)
    changes = Overlay.read(kind, overrides)
    overlay = source.overridden_by(changes)
    resolver = _Resolver(kind, replace(policy, overridden=changes.keys))
    resolved = [(choice, resolver.member(overlay, choice)) for choice in _choices(overlay)]

    mistakes = {}
    unused = resolver.dropped.keys() - resolver.applied
    if unused:
        # A preset's RoPE base is no typo just because an override chose another encoding.
        earlier = _Resolver(kind, policy)
        for choice in [{}, *_choices(source)]:
            with contextlib.suppress(InputError):
                earlier.member(source, choice)
        excused = earlier.applied - {*changes.values, *changes.swept_keys}
        mistakes = {key: resolver.dropped[key] for key in sorted(unused - excused)}
    if strict and mistakes:
        raise InputError(next(iter(mistakes.values())))

    distinct = {json.dumps(member.to_dict()): member for _, member in resolved}
    swept = [key for key in overlay.swept_keys if key not in unused]
    settings = _restate(overlay, swept, [(choice, member.to_dict()) for choice, member in resolved])
    return Sweep(list(distinct.values()), swept, settings, mistakes)


Choice = dict[str, Any]


def _choices(overlay: Overlay) -> Iterator[Choice]:
    count = sum(math.prod(map(len, product.values())) for product in overlay.products)
    if count > MAX_MEMBERS:
        raise _too_many(count)
    for product in overlay.products:
        for values in itertools.product(*product.values()):
            yield dict(zip(product, values, strict=True))


class _Resolver(Generic[SettingsT]):
    """Validates members, and remembers which keys applied to some and were dropped for others."""

    def __init__(self, kind: type[SettingsT], policy: CodePolicy) -> None:
        self.kind = kind
        self.policy = replace(policy, namesakes={})
        self.applied: set[str] = set()
        self.dropped: dict[str, str] = {}

    def member(self, overlay: Overlay, choice: Choice) -> SettingsT:
        flat = overlay.values | _spell_out(self.kind, flatten(choice))
        while True:
            try:
                member = validate(self.kind, nest(into_lists(flat)), self.policy)
            except UnknownKeysError as error:
                unknown = {
                    key: message
                    for key in flat
                    for section, message in error.messages.items()
                    if f"{key}.".startswith(f"{section}.")
                }
                if not unknown or not all(map(self._inside_component, unknown)):
                    raise
                self.dropped |= unknown
                flat = {key: value for key, value in flat.items() if key not in unknown}
            else:
                self.applied.update(flat)
                return member

    def _inside_component(self, key: str) -> bool:
        sections = itertools.accumulate(key.split(".")[:-1], "{}.{}".format)
        types = [_section_type(self.kind, section) for section in sections]
        return any(kind and issubclass(kind, Component) for kind in types)


def _restate(
    overlay: Overlay, swept: list[str], resolved: list[tuple[Choice, dict[str, Any]]]
) -> dict[str, Any]:
    """The whole sweep as one settings file, with defaults filled in and values converted."""
    absent = object()
    values: Flat = {}
    for choice, member in resolved:
        chosen = flatten(choice)
        for key, value in flatten(member).items():
            if not any(key in (name, f"{name}.name") for name in chosen):
                values.setdefault(key, value)

    converted: dict[tuple[str, int], Any] = {}
    for choice, member in resolved:
        for key, written in choice.items():
            value = look_up(member, key, absent)
            if value is not absent:
                converted.setdefault((key, id(written)), value)
    products = [
        {
            key: [converted[key, id(value)] for value in product[key]]
            for key in product
            if key in swept and all((key, id(value)) in converted for value in product[key])
        }
        for product in overlay.products
    ]
    # Members whose components differ may differ in a default, which must then stay unstated.
    stated = {
        key: value
        for key, value in values.items()
        if key in overlay.values
        or all(look_up(member, key, value) == value or key in choice for choice, member in resolved)
    }
    first = flatten(resolved[0][1])
    for key in swept:
        if key in first and not any(f"{other}.".startswith(f"{key}.") for other in stated):
            stated[key] = first[key]
    return nest(stated) | {"sweep": products[0] if len(products) == 1 else products}
