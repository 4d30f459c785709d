"""Data as integer arrays, and the handle by which settings hold it."""

import hashlib
import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

# What training does not use, such as a table's other columns: in the index, and as `notes.N`.
NOTES = "notes"


@dataclass(frozen=True, eq=False)
class Encoded:
    """Arrays, and an `index` of plain data that says what they mean, such as the vocabulary."""

    arrays: dict[str, np.ndarray]
    index: dict[str, Any]

    def digest(self) -> str:
        """It depends on what is trained on, and not on how a file spelt it or on any notes."""
        names = sorted(name for name in self.arrays if not name.startswith(f"{NOTES}."))
        index = {key: value for key, value in self.index.items() if key != NOTES}
        layout = [[name, self.arrays[name].dtype.name, self.arrays[name].shape] for name in names]
        hasher = hashlib.sha256(json.dumps([index, layout], sort_keys=True).encode())
        for name in names:
            hasher.update(np.ascontiguousarray(self.arrays[name]).data)
        return hasher.hexdigest()[:24]


class TaskData:
    """The value of a task's setting `data`. It is written, compared and hashed as its digest.

    Attributes:
        source: The settings under which it was read, such as the file's path.
    """

    def __init__(self, digest: str, source: Mapping[str, Any], load: Callable[[], Encoded]) -> None:
        self.digest = digest
        self.source = source
        self._load = load
        self._derived: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, encoded: Encoded, source: Mapping[str, Any] | None = None) -> Self:
        return cls(encoded.digest(), source or {}, lambda: encoded)

    @cached_property
    def encoded(self) -> Encoded:
        return self._load()

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """Compute something from the data once, for all the members that share it."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def __reduce__(self) -> tuple:
        return type(self).of, (self.encoded, self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TaskData) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"TaskData({self.digest})"


def narrowed(ids: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, in the smallest type that holds them."""
    return ids.astype(np.min_scalar_type(ids.max(initial=0)))
