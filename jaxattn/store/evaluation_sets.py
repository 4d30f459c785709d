"""The stored evaluation examples, which can be read without the task that made them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxattn.errors import StorageError
from jaxattn.heuristics import SHALLOW
from jaxattn.runtime.files import atomically, open_arrays, reading, write_arrays
from jaxattn.settings.keys import agree

if TYPE_CHECKING:
    from jaxattn.examples import Example

HELD_OUT = "held_out"  # The run's own examples.
HARD = "hard"  # More of their hard ones.
LIKE_TRAINING = "like_training"
MOST_CATEGORIES = 32

_ARRAYS = ("tokens", "answer", "mask", "scale", "strata", "heuristics")


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationSet(Sequence[str]):
    """A sequence of examples as text. The attributes hold the same examples as arrays.

    Attributes:
        metric: The result that decides the task's phases by default.
        baselines: What simple models get on these examples, as in `{"loss": {"bigram": 2.5}}`.
        counts: Of a finite task, the numbers of `training` and `held_out` examples, and their
            `overlap`: the held-out ones that also occur in training.
        about: Of a finite task, a sentence on its data.
        name: The set's name among those of its run.
        role: `fresh` examples are like the training ones, `shifted` ones may not be, and `trained`
            ones are among them. A `pooled` set is judged by its parts, and a `hard` one with the
            run's own. A `rule` set's heuristics are found rules that are followed together.
        changes: The task's settings that differ in this set.
        trained_levels: In a shifted set, the levels of the stratum `difficulty` that are not.
        shallow: If a shallow model was fitted, a sentence on it.
        ideal_strategy: The task's, if it has one.
        level_names: For a stratum that a file gave as text, the name of each of its numbers.
        categories: Each example's value in those strata, and in other columns with few values.
    """

    text: list[str]
    chance: float
    tokens: np.ndarray
    answer: np.ndarray
    mask: np.ndarray
    scale: np.ndarray | None = None
    strata: dict[str, np.ndarray] = field(default_factory=dict)
    heuristics: dict[str, np.ndarray] = field(default_factory=dict)
    metric: str = "accuracy"
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    about: str = ""
    name: str = HELD_OUT
    role: str = "fresh"
    changes: dict[str, Any] = field(default_factory=dict)
    difficulty: str | None = None
    trained_levels: list[int] | None = None
    shallow: str = ""
    ideal_strategy: str | None = None
    level_names: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, index: Any) -> Any:
        return self.text[index]

    def __repr__(self) -> str:
        return "\n".join([f"{len(self)} evaluation examples, such as:", *self.text[:5]])

    @cached_property
    def has_sequences(self) -> bool:
        """Whether some example has several answer positions that count."""
        return bool(self.mask.sum() > len(self))

    @cached_property
    def key(self) -> str:
        """A digest of all that results on this set depend on."""
        digest = hashlib.sha256(json.dumps([self.name, self.changes]).encode())
        for name, array in sorted(self.arrays().items()):
            digest.update(repr((name, array.shape)).encode())
            digest.update(np.ascontiguousarray(array, np.float32).data)
        return digest.hexdigest()[:16]

    def name_level(self, stratum: str, level: int) -> str:
        """Return words for one level of a stratum, as in `depth 3` or `kind passive`."""
        names = self.level_names.get(stratum)
        return f"{stratum} {names[level] if names else level}"

    def input_numbers(self) -> np.ndarray:
        """Return a number for each example, which is equal where their inputs are."""
        return self._inputs[1]

    def are_distinct(self) -> np.ndarray:
        """Return whether each example is the first with its input."""
        firsts, _ = self._inputs
        return np.isin(np.arange(len(self)), firsts)

    @cached_property
    def _inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """An input ends at its first query, so that it holds none of a sequence's answer."""
        length = self.tokens.shape[1]
        ends = length - self.mask.shape[1] + self.mask.argmax(axis=1)
        if self.metric != "accuracy":
            ends[:] = length
        is_input = np.arange(length)[None] <= ends[:, None]
        tokens = self.tokens.reshape(len(self), length, -1).astype(np.int32)
        rows = np.where(is_input[..., None], tokens, -1).reshape(len(self), -1)
        whole_rows = np.ascontiguousarray(rows).view(f"V{rows[0].nbytes}").ravel()
        _, firsts, numbers = np.unique(whole_rows, return_index=True, return_inverse=True)
        return firsts, numbers

    def describe_data(self) -> str:
        """Return how many examples a finite task has, and how many are on both sides."""
        if not self.counts:
            return ""
        overlap = f"{self.counts['overlap']:,} of the {self.counts['held_out']:,} held-out examples"
        if not self.counts["overlap"]:
            return f"{self.about} No held-out example occurs in training."
        apart = " Phases are judged without them." if "seen_in_training" in self.heuristics else ""
        return f"{self.about} {overlap} also occur in training, which flatters the results.{apart}"

    def as_batch(self) -> "Example":
        """Return the same examples as the batch that models and probes take."""
        from jaxattn.examples import Example  # It needs JAX, which reading a run does not.

        return Example(**{name: getattr(self, name) for name in Example.__dataclass_fields__})

    def arrays(self) -> dict[str, np.ndarray]:
        plain = {name: getattr(self, name) for name in ("tokens", "answer", "mask", "scale")}
        return {
            **{name: array for name, array in plain.items() if array is not None},
            **{f"strata.{name}": array for name, array in self.strata.items()},
            **{f"heuristics.{name}": array for name, array in self.heuristics.items()},
        }

    def is_within(self, other: "EvaluationSet") -> bool:
        """Whether `other` has the same examples, perhaps with further strata."""
        mine = self.arrays()
        theirs = other.arrays()
        for arrays in (mine, theirs):  # A fit may round otherwise on another machine.
            arrays.pop(f"heuristics.{SHALLOW}", None)
        added = theirs.keys() - mine.keys()
        is_alike = np.isclose(self.chance, other.chance)
        return all([is_alike, *(name.startswith("strata.") for name in added)]) and all(
            name in theirs
            and array.shape == theirs[name].shape
            and np.allclose(array, theirs[name], atol=1e-5)
            for name, array in mine.items()
        )

    def write(self, path: Path, source: Mapping[str, Any]) -> None:
        """`source` holds the settings that the examples were drawn under."""
        plain = [one.name for one in fields(self) if one.name not in _ARRAYS]
        index = {name: getattr(self, name) for name in plain} | {"source": source}
        with atomically(path) as scratch:
            write_arrays(scratch, index, self.arrays())

    @classmethod
    def read(cls, path: Path, source: Mapping[str, Any] | None) -> Self:
        """With a `source`, it must have been drawn under those settings."""
        hint = "Delete it and run the command that made the run again."
        with reading(path, hint), open_arrays(path) as (index, arrays):
            stored_source = index.pop("source", {})
            if source is not None and not agree(stored_source, source):
                raise StorageError(f"{path} was drawn under other settings. {hint}")
            for key in sorted(set(arrays) - {"index"}):
                section, nested, name = key.partition(".")
                if nested:
                    index.setdefault(section, {})[name] = arrays[key]
                else:
                    index[key] = arrays[key]
            return cls(**index)
