"""A finite task that is a table with one example in each row."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.store.task_data import TaskData
from jaxattn.tasks.finite import FiniteTask, shuffled

_LOPSIDED = 0.6  # From this share of one answer on, accuracy alone says too little.


class _Split(NamedTuple):
    training: Example
    held_out: Example
    overlap: int
    chance: float | None
    strata: dict[str, Sequence[int]]


class TabularTask(FiniteTask):
    """A table of examples, split at random unless it has a column `held_out`.

    Attributes:
        train_share: The share of the examples that is trained on. The rest is held out.
        split_seed: The seed that chooses them.
    """

    train_share: float = Field(default=0.8, gt=0, lt=1)
    split_seed: int = Field(default=0, ge=0)

    @property
    @abstractmethod
    def table(self) -> TaskData:
        """The examples, as `data.arrays.encode_arrays` lays them out."""

    @property
    def vocabulary(self) -> Sequence[str]:
        return self.table.encoded.index["vocabulary"]

    @property
    def outputs(self) -> Sequence[str]:
        return self.table.encoded.index["outputs"]

    @property
    def padding_token(self) -> int | None:
        return self.table.encoded.index["padding"]

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        return self._split().strata

    @property
    def chance(self) -> float | None:
        """The accuracy of training's commonest answer, or of a uniform guess if that is higher."""
        return self._split().chance

    def side(self, held_out: bool) -> Example:
        return self._split().held_out if held_out else self._split().training

    def count(self, held_out: bool) -> int:
        return len(self.side(held_out))

    def take(self, side: Example, rows: Int[Array | np.ndarray, "*batch"]) -> Example:
        return jax.tree.map(lambda x: x if x.dtype == bool else x.astype("int32"), side[rows])

    def are_trained_on(self, examples: Example) -> Bool[np.ndarray, " batch"]:
        tokens = np.asarray(examples.tokens)
        trained = np.asarray(self.side(False).tokens)
        if self.padding_token is not None:  # Another table may be padded to another length.
            length = max(tokens.shape[1], trained.shape[1])
            tokens = _padded(tokens, length, self.padding_token)
            trained = _padded(trained, length, self.padding_token)
        return _rows_among(tokens, trained) >= 0

    def overlap(self) -> int:
        return self._split().overlap

    def describe_data(self) -> str:
        return f"{self.count(False):,} training and {self.count(True):,} held-out examples."

    def _split(self) -> _Split:
        return self.table.derived((self.train_share, self.split_seed), self._make_split)

    def _make_split(self) -> _Split:
        arrays = self.table.encoded.arrays
        nested = {
            kind: {n.partition(".")[2]: a for n, a in arrays.items() if n.startswith(f"{kind}.")}
            for kind in ("strata", "heuristics")
        }
        whole = Example(arrays["tokens"], arrays["answer"], arrays["mask"], None, **nested)
        kept = round(self.train_share * len(whole))
        is_held_out = arrays.get("held_out", shuffled(len(whole), self.split_seed) >= kept)
        if not 1 < is_held_out.sum() < len(whole):
            hint = "Mark some rows of each kind" if "held_out" in arrays else "Change train_share"
            raise InputError(
                f"Task {self.name}: {is_held_out.sum()} of the {len(whole)} examples are held out, "
                f"and it needs two of those and one to train on. {hint}, or add rows."
            )
        training = whole[~is_held_out]
        held_out = whole[is_held_out]
        twins = _rows_among(held_out.tokens, training.tokens)
        chance, shortcuts = _guessing(training, held_out, len(self.outputs))
        if 0 < np.sum(twins >= 0) < len(twins):
            remembered = training.answer[twins].astype(np.int32)
            shortcuts["seen_in_training"] = np.where(twins[:, None] >= 0, remembered, ABSTAIN)
        held_out = replace(held_out, heuristics=_leaving_hard_examples(held_out, shortcuts))
        strata = {name: np.unique(levels).tolist() for name, levels in whole.strata.items()}
        return _Split(training, held_out, int(np.sum(twins >= 0)), chance, strata)


def _padded(tokens: np.ndarray, length: int, padding: int) -> np.ndarray:
    widths = [(0, 0)] * tokens.ndim
    widths[1] = (0, length - tokens.shape[1])
    return np.pad(tokens, widths, constant_values=padding)


def _rows_among(rows: np.ndarray, others: np.ndarray) -> Int[np.ndarray, " row"]:
    """For each row, the index of an equal one of the `others`, or -1."""
    places = {row.tobytes(): at for at, row in enumerate(others.astype(np.int32))}
    return np.array([places.get(row.tobytes(), -1) for row in rows.astype(np.int32)])


def _guessing(
    training: Example, held_out: Example, outputs: int
) -> tuple[float | None, dict[str, np.ndarray]]:
    """The chance level, and as a heuristic the commonest answer, if it is very common."""
    answers = training.answer[training.mask]
    asked = held_out.answer[held_out.mask]
    if len(answers) + len(asked) > len(training) + len(held_out):
        return None, {}
    commonest = np.bincount(answers).argmax()
    share = float(np.mean(asked == commonest))
    guesses = np.full(held_out.answer.shape, commonest, np.int32)
    return max(share, 1 / outputs), {"commonest_answer": guesses} if share >= _LOPSIDED else {}


def _leaving_hard_examples(examples: Example, found: dict[str, np.ndarray]) -> dict:
    """The user's heuristics, and each of ours that leaves some examples for phases to go by."""
    kept = dict(examples.heuristics)
    for name, guess in found.items():
        if replace(examples, heuristics=kept | {name: guess}).are_hard().any():
            kept.setdefault(name, guess)
    return kept
