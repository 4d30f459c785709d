"""One source of settings, with what it sweeps, and laying one source over another."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Self, Union, get_args, get_origin

from jaxattn.errors import InputError
from jaxattn.settings.base import Settings
from jaxattn.settings.components import Component
from jaxattn.settings.keys import Flat, flatten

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
        return cls(values=spell_out(kind, values), products=products, is_whole_sweep=is_whole_sweep)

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


def spell_out(kind: type[Settings], flat: Flat) -> Flat:
    """Expand `task: binding` to `task.name: binding`, and forget sections with nothing in them."""
    spelled: Flat = {}
    for key, value in flat.items():
        section = section_type(kind, key)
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


def section_type(kind: type[Settings], key: str) -> type[Settings] | None:
    """Return the class of the section at `key`. In a component, any subclass may declare it."""
    name, _, rest = key.partition(".")
    for owner in [kind, *kind.__subclasses__()]:
        if name not in owner.model_fields:
            continue
        for declared in _alternatives(owner.model_fields[name].annotation):
            if isinstance(declared, type) and issubclass(declared, Settings):
                return section_type(declared, rest) if rest else declared
    return None


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    """Split a union into its types, unless it is optional: there, None is a value to be kept."""
    is_union = get_origin(annotation) in (Union, UnionType)
    if is_union and NoneType not in get_args(annotation):
        return get_args(annotation)
    return (annotation,)
