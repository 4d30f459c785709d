"""The stored evaluation examples, which can be read without the task that made them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxattn.errors import StorageError
from jaxattn.runtime.files import atomically, open_arrays, reading, write_arrays
from jaxattn.settings.keys import agree

if TYPE_CHECKING:
    from jaxattn.examples import Example


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationSet(Sequence[str]):
    """A sequence of examples as text. The attributes hold the same examples as arrays.

    Attributes:
        metric: The result that decides the task's phases by default.
        baselines: What simple models get on these examples, as in `{"loss": {"bigram": 2.5}}`.
        counts: Of a finite task, the numbers of `training` and `held_out` examples, and their
            `overlap`: the held-out ones that also occur in training.
        about: Of a finite task, a sentence on its data.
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

    def __len__(self) -> int:
        return len(self.text)

    def __getitem__(self, index: Any) -> Any:
        return self.text[index]

    def __repr__(self) -> str:
        return "\n".join([f"{len(self)} evaluation examples, such as:", *self.text[:5]])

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
        plain = "text", "chance", "metric", "baselines", "counts", "about"
        index = {name: getattr(self, name) for name in plain} | {"source": source}
        with atomically(path) as scratch:
            write_arrays(scratch, index, self.arrays())

    @classmethod
    def read(cls, path: Path, source: Mapping[str, Any]) -> Self:
        hint = "Delete it and run the command that made the run again."
        with reading(path, hint), open_arrays(path) as (fields, arrays):
            if not agree(fields.pop("source", {}), source):
                raise StorageError(f"{path} was drawn under other settings. {hint}")
            for key in sorted(set(arrays) - {"index"}):
                section, nested, name = key.partition(".")
                if nested:
                    fields.setdefault(section, {})[name] = arrays[key]
                else:
                    fields[key] = arrays[key]
            return cls(**fields)
