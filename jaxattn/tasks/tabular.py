"""A finite task that is a table with one example in each row."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, Integer, UInt64
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.store.task_data import TaskData
from jaxattn.tasks.finite import FiniteTask, shuffled

_LOPSIDED = 0.6  # From this share of one answer on, accuracy alone says too little.
_LEAST_SET_ASIDE = 20
_MOST_SET_ASIDE = 1000
_MOST_SHARE_SET_ASIDE = 0.2
_CELLS_AT_ONCE = 2**20


class _Split(NamedTuple):
    training: Example
    held_out: Example
    overlap: int
    chance: float | None
    strata: dict[str, Sequence[int]]
    set_aside: Example | None
    set_of: np.ndarray | None  # For each held-out row, if they make several sets.
    is_trained: Bool[np.ndarray, " row"]
    is_held_out: Bool[np.ndarray, " row"]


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

    def row_numbers(self, held_out: bool) -> Int[np.ndarray, " row"]:
        """Return which of the table's rows, from 0, are the training or the `held_out` ones."""
        return np.flatnonzero(self._split().is_held_out if held_out else self._split().is_trained)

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
        sentence = f"{self.count(False):,} training and {self.count(True):,} held-out examples."
        set_of = self._split().set_of
        if set_of is not None:
            sizes = zip(self.table.encoded.index["sets"], np.bincount(set_of), strict=True)
            sentence += f" The sets are {', '.join(f'{name} ({size:,})' for name, size in sizes)}."
        set_aside = self._split().set_aside
        if set_aside is not None:
            sentence += f" Another {len(set_aside):,} are set aside, as the set like_training."
        return sentence

    @property
    def has_random_split(self) -> bool:
        return "held_out" not in self.table.encoded.arrays

    def held_out_parts(self, most: int, seed: int) -> dict[str, Example]:
        split = self._split()
        if split.set_of is None:
            return {}
        order = shuffled(len(split.held_out), seed)
        parts = {}
        for number, name in enumerate(self.table.encoded.index["sets"]):
            parts[name] = self.take(split.held_out, order[split.set_of[order] == number][:most])
        return parts

    def like_training(self, most: int) -> Example | None:
        set_aside = self._split().set_aside
        if set_aside is None:
            return None
        return self.take(set_aside, np.arange(min(most, len(set_aside))))

    @property
    def _splitting(self) -> tuple[bool, float]:
        """Whether equal inputs stay together, and the share that a given split sets aside."""
        return True, 0.0

    def _split(self) -> _Split:
        key = (self.train_share, self.split_seed, self._splitting)
        return self.table.derived(key, self._make_split)

    def _make_split(self) -> _Split:
        arrays = self.table.encoded.arrays
        whole = Example(
            tokens=arrays["tokens"],
            answer=arrays["answer"],
            mask=arrays["mask"],
            strata=_section(arrays, "strata"),
            heuristics=_section(arrays, "heuristics"),
        )
        is_held_out, is_set_aside = self._sides(whole)
        if not 1 < is_held_out.sum() < len(whole):
            hint = "Change train_share" if self.has_random_split else "Mark some rows of each kind"
            raise InputError(
                f"Task {self.name}: {is_held_out.sum()} of the {len(whole)} examples are held out, "
                f"and it needs two of those and one to train on. {hint}, or add different rows."
            )
        training = whole[~is_held_out & ~is_set_aside]
        held_out = whole[is_held_out]
        twins = _rows_among(held_out.tokens, training.tokens)
        chance, shortcuts = _guessing(training, held_out, len(self.outputs))
        if 0 < np.sum(twins >= 0) < len(twins):
            remembered = training.answer[twins].astype(np.int32)
            shortcuts["seen_in_training"] = np.where(twins[:, None] >= 0, remembered, ABSTAIN)
        return _Split(
            training=training,
            held_out=replace(held_out, heuristics=_leaving_hard_examples(held_out, shortcuts)),
            overlap=int(np.sum(twins >= 0)),
            chance=chance,
            strata={name: np.unique(levels).tolist() for name, levels in whole.strata.items()},
            set_aside=whole[is_set_aside] if is_set_aside.any() else None,
            set_of=arrays["set"][is_held_out] if "set" in arrays else None,
            is_trained=~is_held_out & ~is_set_aside,
            is_held_out=is_held_out,
        )

    def _sides(self, whole: Example) -> tuple[Bool[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
        """Which rows are held out, and which are set aside from those to train on."""
        is_by_input, fresh_share = self._splitting
        draws = shuffled(len(whole), self.split_seed)
        if is_by_input:
            draws = draws[_first_with_equal_input(whole)]
        nothing = np.zeros(len(whole), bool)
        if self.has_random_split:
            distinct = _distinct(draws, len(whole))
            trained = round(self.train_share * len(distinct))
            return draws >= np.append(distinct, len(whole))[trained], nothing

        is_held_out = self.table.encoded.arrays["held_out"]
        distinct = _distinct(draws[~is_held_out], len(whole))
        count = int(np.clip(fresh_share * len(distinct), _LEAST_SET_ASIDE, _MOST_SET_ASIDE))
        if not fresh_share or count > max(fresh_share, _MOST_SHARE_SET_ASIDE) * len(distinct):
            return is_held_out, nothing
        return is_held_out, ~is_held_out & (draws <= distinct[count - 1])


def _distinct(numbers: Int[np.ndarray, " row"], limit: int) -> Int[np.ndarray, " number"]:
    """Like `np.unique`, for numbers below a `limit`, but in linear time."""
    occurs = np.zeros(limit, bool)
    occurs[numbers] = True
    return np.flatnonzero(occurs)


def _section(arrays: dict[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    prefix = f"{kind}."
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def _first_with_equal_input(whole: Example) -> Int[np.ndarray, " row"]:
    """An input ends at its first query, unless every next token is asked for."""
    mask = np.asarray(whole.mask)
    length = whole.tokens.shape[1]
    ends = length - mask.shape[1] + mask.argmax(axis=1).astype(np.int32) + 1
    if (ends == 1).all():
        ends[:] = length
    hashes = _hashes(whole.tokens, ends)
    del ends
    return _first_places(hashes, among=hashes)


def _padded(tokens: np.ndarray, length: int, padding: int) -> np.ndarray:
    widths = [(0, 0)] * tokens.ndim
    widths[1] = (0, length - tokens.shape[1])
    return np.pad(tokens, widths, constant_values=padding)


def _rows_among(rows: np.ndarray, others: np.ndarray) -> Int[np.ndarray, " row"]:
    """For each row, the index of an equal one of the `others`, or -1."""
    if rows.shape[1:] != others.shape[1:]:
        return np.full(len(rows), -1)
    from_the_end = _first_places(_hashes(rows), among=_hashes(others)[::-1])
    return np.where(from_the_end < 0, -1, len(others) - 1 - from_the_end)


def _hashes(
    tokens: Integer[np.ndarray, "row length *part"], ends: Int[np.ndarray, " row"] | None = None
) -> UInt64[np.ndarray, " row"]:
    """A random weight for each position gives two rows one hash with a chance of about 1e-19."""
    shape = tokens.shape[1:]
    weights = np.random.RandomState(0).randint(2**64, size=shape, dtype=np.uint64)
    positions = np.arange(shape[0]).reshape(-1, *[1] * len(shape[1:]))
    hashes = np.zeros(len(tokens), np.uint64)
    size = max(1, _CELLS_AT_ONCE // weights.size)
    for start in range(0, len(tokens), size):
        part = slice(start, start + size)
        terms = (tokens[part].astype(np.uint64) + 1) * weights
        if ends is not None:
            terms *= positions < ends[part].reshape(-1, *[1] * len(shape))
        hashes[part] = terms.reshape(len(terms), -1).sum(axis=1)
    return hashes


def _first_places(
    hashes: UInt64[np.ndarray, " row"], among: UInt64[np.ndarray, " other"]
) -> Int[np.ndarray, " row"]:
    """For each hash, the first place `among` the others that has it, or -1."""
    order = np.argsort(among, kind="stable").astype(np.int32)
    in_order = among[order]
    places = np.zeros(len(hashes), np.int32)
    for start in range(0, len(hashes), _CELLS_AT_ONCE):
        part = hashes[start : start + _CELLS_AT_ONCE]
        found = np.minimum(np.searchsorted(in_order, part), len(among) - 1)
        places[start : start + len(part)] = np.where(in_order[found] == part, order[found], -1)
    return places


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
