"""Turning a table's columns of text into padded arrays of tokens and answers."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool

from jaxattn.examples import ABSTAIN
from jaxattn.heuristics import OUTSIDE
from jaxattn.runtime.progress import Reporter
from jaxattn.store.task_data import Encoded
from jaxattn.tasks.data.answer_checks import (
    ROWS_PER_LABEL,
    require_answerable,
    require_one_spelling,
    require_recurring,
)
from jaxattn.tasks.data.arrays import MOST_CELLS
from jaxattn.tasks.data.tables import QUIET_ROWS, Table, in_batches
from jaxattn.tasks.data.token_columns import ByRow, Rows, TokenColumn
from jaxattn.tasks.data.tokenizing import Tokenizer, in_order

Answers = Literal["auto", "labels", "sequences"]
PADDING = "⟨padding⟩"
ANSWER = "⟨answer⟩"
END = "⟨end⟩"
BETWEEN_INPUTS = "⟨and⟩"
MOST_TOKENS = 4096

_MOST_LABELS = 1000
_MANY_NEW_LABELS = 5

_SHORTEST = 3  # Head scores swap two tokens before the query.
_TRAINING = re.compile(r"train|training|false|no|0")
_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?")
_MOST_SETS = 16
_MOST_NAMED_LEVELS = 1000


class Cutting(NamedTuple):
    """How a table's text is to be cut up and numbered.

    Attributes:
        levels: For a stratum of names, those whose numbers are given already.
    """

    tokenizer: Tokenizer
    answer_tokenizer: Tokenizer
    answers: Answers
    levels: Mapping[str, Sequence[str]]


def encode_rows(table: Table, cutting: Cutting, progress: bool) -> Encoded:
    """Tokenise a table's `input.N`, `answer`, `split`, strata and heuristics, and pad its rows.

    A label is asked for at the input's last token. A sequence follows a marker, a token at a time.
    """
    tokenizer, answer_tokenizer, answers, known_levels = cutting
    input_names = [name for name in table.columns if name.startswith("input.")]
    reporter = Reporter(progress and len(table) > QUIET_ROWS)
    with reporter.bar("Tokenising", len(table) * (len(input_names) + 1)) as advance:
        inputs = [
            TokenColumn(table.columns[name], tokenizer.split, advance) for name in input_names
        ]
        targets = TokenColumn(table.columns["answer"], answer_tokenizer.split, advance)

    arrays: dict[str, np.ndarray] = {}
    index: dict[str, Any] = {"tokenizer": tokenizer.definition}
    if answer_tokenizer.definition != tokenizer.definition:
        index["answer_tokenizer"] = answer_tokenizer.definition
    sets = _sets(table)
    if sets:
        arrays["held_out"] = np.any(list(sets.values()), axis=0)
    if len(sets) > 1:
        arrays["set"] = np.argmax(list(sets.values()), axis=0).astype(np.uint8)
        index["sets"] = list(sets)
    if len(inputs) > 1:
        index["inputs"] = len(inputs)

    is_chosen = answers != "auto"
    if not is_chosen:
        answers = "labels" if _are_labels(table, targets, sets) else "sequences"
    if answers == "labels":
        targets = TokenColumn(table.columns["answer"])
        if not is_chosen:
            require_one_spelling(table, targets)
            require_recurring(table, targets)
    index["answers"] = answers

    has_end = bool(targets.lengths.min() < targets.lengths.max())
    outputs = in_order([*targets.tokens, END] if has_end else targets.tokens)
    arrays["tokens"], queries, index["vocabulary"], index["padding"] = _inputs_and_fed_answers(
        table, inputs, targets if answers == "sequences" else None, has_end
    )
    arrays["answer"], arrays["mask"] = _answers(targets, outputs, queries - queries.min())
    index["outputs"] = outputs
    for name, is_in_set in sets.items():
        require_answerable(table, name, is_in_set, arrays, outputs, is_chosen)

    for name, texts in sorted(table.columns.items()):
        if name.startswith("strata."):
            stratum = name.removeprefix("strata.")
            arrays[name], level_names = _levels(table, name, known_levels.get(stratum, ()))
            if level_names:
                index.setdefault("levels", {})[stratum] = level_names
        elif name.startswith("heuristics."):
            guesses = (
                TokenColumn(texts)
                if answers == "labels"
                else TokenColumn(texts, answer_tokenizer.split)
            )
            arrays[name] = _guesses(guesses, targets.lengths, outputs, arrays["mask"])
    return Encoded(arrays=arrays, index=index)


def _are_labels(table: Table, targets: TokenColumn, sets: dict[str, Rows]) -> bool:
    """Whether the answers are single tokens, or else few and found in training."""
    if targets.lengths.max() == 1:
        return True
    distinct: set[str] = set()
    for batch in in_batches(table.columns["answer"]):
        distinct.update(batch)
        if len(distinct) > min(len(table) / ROWS_PER_LABEL, _MOST_LABELS):
            return False
    if not sets:
        return True
    labels = TokenColumn(table.columns["answer"]).ids()
    is_held_out = np.any(list(sets.values()), axis=0)
    new_labels = np.setdiff1d(labels[is_held_out], labels[~is_held_out])
    return len(new_labels) < _MANY_NEW_LABELS or all(
        np.isin(labels[is_in_set], new_labels).mean() < 0.1 for is_in_set in sets.values()
    )


def _inputs_and_fed_answers(
    table: Table, inputs: Sequence[TokenColumn], sequences: TokenColumn | None, has_end: bool
) -> tuple[np.ndarray, ByRow, list[str], int | None]:
    """Return the tokens, each row's first query, the vocabulary, and the padding token."""
    input_lengths = sum((column.lengths for column in inputs), np.int32(len(inputs) - 1))
    assert isinstance(input_lengths, np.ndarray)
    is_short = input_lengths.max() < _SHORTEST or input_lengths.min() == 0
    has_marker = sequences is not None or is_short
    queries = input_lengths if has_marker else input_lengths - 1
    lengths = queries + 1
    words = [token for column in inputs for token in column.tokens]
    if has_marker:
        words.append(ANSWER)
    if len(inputs) > 1:
        words.append(BETWEEN_INPUTS)
    if sequences:  # The last output is never read.
        lengths += sequences.lengths if has_end else sequences.lengths - 1
        words += sequences.tokens if has_end else sequences.tokens_before_the_last()
    _require_size(table, lengths)

    vocabulary = in_order(words)
    padding = None
    if lengths.min() < lengths.max():
        padding = len(vocabulary)
        vocabulary.append(PADDING)
    shape = len(table), lengths.max()
    tokens = np.full(shape, padding or 0, np.min_scalar_type(len(vocabulary) - 1))
    rows = np.arange(len(table), dtype=np.int32)
    starts = np.zeros(len(table), np.int32)
    for column in inputs:
        column.put(tokens, vocabulary, starts, lengths)
        if column is not inputs[-1]:
            starts += column.lengths + 1
            tokens[rows, starts - 1] = vocabulary.index(BETWEEN_INPUTS)
    if has_marker:
        tokens[rows, queries] = vocabulary.index(ANSWER)
    if sequences:
        sequences.put(tokens, vocabulary, queries + 1, lengths)
    return tokens, queries, vocabulary, padding


def _answers(
    targets: TokenColumn, outputs: Sequence[str], starts: ByRow
) -> tuple[np.ndarray, Bool[np.ndarray, "row answer"]]:
    ends = starts + targets.lengths
    if END in outputs:
        ends += 1
    places = np.arange(ends.max(), dtype=np.int32)
    mask = places >= starts[:, None]
    mask &= places < ends[:, None]
    answer = np.zeros(mask.shape, np.min_scalar_type(len(outputs) - 1))
    targets.put(answer, outputs, starts, ends)
    if END in outputs:
        answer[np.arange(len(answer)), ends - 1] = outputs.index(END)
    return answer, mask


def _guesses(
    guesses: TokenColumn,
    lengths: ByRow,
    outputs: Sequence[str],
    mask: Bool[np.ndarray, "row answer"],
) -> np.ndarray:
    """A guess of another length than its answer is cut where the table ends.

    Without an end marker the model cannot write it, so it abstains, as an empty one does.
    """
    has_end = END in outputs
    is_alike = guesses.lengths == lengths
    is_written = (guesses.lengths > 0) & (is_alike | has_end)
    placed = np.zeros(mask.shape, np.int32)
    placed[mask] = ABSTAIN
    placed[is_written & ~is_alike] = OUTSIDE
    starts = mask.argmax(axis=1)
    guesses.put(placed, outputs, starts, ends=np.where(is_written, mask.shape[1], 0))
    if has_end:
        ends = starts + guesses.lengths
        rows = np.flatnonzero(is_written & (ends < mask.shape[1]))
        placed[rows, ends[rows]] = outputs.index(END)
    return placed


def _require_size(table: Table, lengths: ByRow) -> None:
    row = int(lengths.argmax())
    longest = int(lengths[row])
    if longest > MOST_TOKENS:
        raise table.refusal(
            row, f"it has {longest:,} tokens, and the limit is {MOST_TOKENS:,}. Shorten it"
        )
    if longest * len(table) > MOST_CELLS:
        raise table.refusal(
            row,
            f"padded to its {longest:,} tokens, the rows are over {MOST_CELLS:,} tokens in all. "
            "Drop the longest rows",
        )


def is_training(split: str) -> bool:
    return bool(_TRAINING.fullmatch(split.lower()))


def _sets(table: Table) -> dict[str, Rows]:
    """Return the rows of each held-out set."""
    if "split" not in table.columns:
        return {}
    splits = TokenColumn(table.columns["split"])
    ids = splits.ids()
    sets: dict[str, Rows] = {}
    for number, written in enumerate(splits.tokens):
        name = unicodedata.normalize("NFKC", written).lower()
        if is_training(name):
            continue
        is_in_set = ids == number
        if not name or get_close_matches(name, ["train"], cutoff=0.8):
            table.refuse_any(is_in_set, f"the split is {name!r}. Write train, or a name like test")
        sets[name] = sets.get(name, False) | is_in_set
        if len(sets) > _MOST_SETS:
            table.refuse_any(is_in_set, f"the split column names over {_MOST_SETS} sets. Join some")
    return sets


def _levels(table: Table, name: str, known: Sequence[str]) -> tuple[ByRow, list[str] | None]:
    """Return each row's level, and the levels' names unless they are numbers."""
    cells = TokenColumn(table.columns[name])
    ids = cells.ids()
    if "" in cells.tokens:
        table.refuse_any(ids == cells.tokens.index(""), f"{name} is missing. Give each row one")
    has_numbers = any(_NUMBER.fullmatch(cell) for cell in cells.tokens)
    if not has_numbers and len(cells.tokens) <= _MOST_NAMED_LEVELS:
        names = [*known, *sorted(set(cells.tokens) - set(known))]
        return np.array([names.index(cell) for cell in cells.tokens], np.int32)[ids], names
    levels = []
    for number, cell in enumerate(cells.tokens):
        value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else np.nan
        if value.is_integer() and abs(value) < 1e9:
            levels.append(int(value))
        elif has_numbers or number == _MOST_NAMED_LEVELS:
            mend = "Write whole numbers, or else only names"
            table.refuse_any(ids == number, f"{name} is {cell!r:.60}. {mend}")
    return np.array(levels, np.int32)[ids], None
