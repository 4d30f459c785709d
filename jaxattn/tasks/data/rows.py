"""Turning a table's rows of text into padded arrays of tokens and answers, and back."""

import itertools
import re
import warnings
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Literal

import numpy as np
from jaxtyping import Bool, Integer

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN
from jaxattn.heuristics import OUTSIDE, guess_mask
from jaxattn.store.task_data import Encoded, narrowed
from jaxattn.tasks.data.arrays import MOST_CELLS
from jaxattn.tasks.data.tables import Row
from jaxattn.tasks.data.tokenizing import CHARACTERS, WORDS, Tokenizer, in_order

Answers = Literal["auto", "labels", "sequences"]
PADDING = "⟨padding⟩"
ANSWER = "⟨answer⟩"
END = "⟨end⟩"
MOST_TOKENS = 4096
_ROWS_PER_LABEL = 4
_MOST_LABELS = 1000
_SHORTEST = 3  # Head scores swap two tokens before the query.
_TRAINING = re.compile(r"train|training|false|no|0")
_MOST_SETS = 16


def encode_rows(rows: Sequence[Row], tokenizer: Tokenizer | None, answers: Answers) -> Encoded:
    """Tokenise the rows, and pad them to one length.

    A label is asked for at the input's last token. A sequence follows a marker, a token at a time.
    """
    input_texts = [row.cells["input"] for row in rows]
    answer_texts = [row.cells["answer"] for row in rows]
    if tokenizer is None:
        tokenizer = _default_tokenizer(input_texts)
    inputs = tokenizer.split(input_texts)
    answer_lengths = {len(tokens) for tokens in tokenizer.split(answer_texts)}
    if answers == "auto":
        most_labels = min(len(rows) / _ROWS_PER_LABEL, _MOST_LABELS)
        are_few = len(set(answer_texts)) <= most_labels
        answers = "labels" if are_few or max(answer_lengths) == 1 else "sequences"

    def answer_tokens(texts: Sequence[str]) -> list[list[str]]:
        if answers == "labels":
            return [[label] for label in texts]
        ending = [END] if len(answer_lengths) > 1 else []
        return [[*tokens, *ending] for tokens in tokenizer.split(texts)]

    needs_marker = answers == "sequences" or max(len(tokens) for tokens in inputs) < _SHORTEST
    marker = [ANSWER] if needs_marker else []
    targets = answer_tokens(answer_texts)
    sequences = []
    for tokens, target in zip(inputs, targets, strict=True):
        sequences.append([*tokens, *marker, *target[:-1]])
    lengths = np.array([len(sequence) for sequence in sequences])
    _require_size(rows, lengths)

    vocabulary = in_order(itertools.chain.from_iterable(sequences))
    padding = None
    if lengths.min() < lengths.max():
        padding = len(vocabulary)
        vocabulary.append(PADDING)
    outputs = in_order(itertools.chain.from_iterable(targets))
    if answers == "labels":
        _warn_of_respelt_labels(outputs)

    positions = np.arange(lengths.max())
    first_queries = lengths - np.array([len(target) for target in targets])
    is_token = positions < lengths[:, None]
    is_query = is_token & (positions >= first_queries[:, None])
    mask = is_query[:, first_queries.min() :]
    arrays = {
        "tokens": narrowed(_placed(sequences, vocabulary, where=is_token, fill=padding or 0)),
        "answer": narrowed(_placed(targets, outputs, where=mask, fill=0)),
        "mask": mask,
    }
    named = {}
    columns = {column for row in rows for column in row.cells}
    for column in sorted(columns - {"input", "answer"}):
        if column == "split":
            arrays["held_out"], set_of, sets = _split(rows)
            if len(sets) > 1:
                arrays["set"] = set_of
                named["sets"] = sets
        elif column.startswith("strata."):
            arrays[column] = np.array([_level(row, column) for row in rows], np.int32)
        else:
            guesses = answer_tokens([row.cells.get(column, "") for row in rows])
            arrays[column] = _placed_guesses(guesses, outputs, mask)

    index = {
        "vocabulary": vocabulary,
        "outputs": outputs,
        "tokenizer": tokenizer.definition,
        "answers": answers,
        "padding": padding,
    }
    return Encoded(arrays=arrays, index=index | named)


def _default_tokenizer(texts: Sequence[str]) -> Tokenizer:
    with_spaces = sum(" " in text for text in texts)
    return Tokenizer(WORDS if 2 * with_spaces >= len(texts) else CHARACTERS)


def _placed_guesses(
    guesses: Sequence[list[str]], outputs: Sequence[str], mask: Bool[np.ndarray, "row answer"]
) -> np.ndarray:
    """A guess of another length than its answer is cut where the table ends.

    Without an end marker the model cannot write it, so it abstains, as an empty one does.
    """
    ids = {name: index for index, name in enumerate(outputs)}
    placed = np.zeros(mask.shape, np.int32)
    for row, guess in enumerate(guesses):
        tokens = [ids.get(token, ABSTAIN) for token in guess]
        if len(guess) == mask[row].sum() and guess != [END]:
            placed[row, mask[row]] = tokens
        elif guess[-1:] == [END] and len(guess) > 1:
            first = mask[row].argmax()
            tokens = tokens[: mask.shape[1] - first]
            placed[row] = OUTSIDE
            placed[row, first : first + len(tokens)] = tokens
        else:
            placed[row, mask[row]] = ABSTAIN
    return placed


def _placed(
    rows: Sequence[Sequence[str]], names: Sequence[str], where: np.ndarray, fill: int
) -> np.ndarray:
    """Put each row's tokens, as ids, in its places in `where`. A token not in `names` abstains."""
    ids = {name: index for index, name in enumerate(names)}
    array = np.full(where.shape, fill, np.int32)
    array[where] = [ids.get(token, ABSTAIN) for row in rows for token in row]
    return array


def _require_size(rows: Sequence[Row], lengths: np.ndarray) -> None:
    longest = int(lengths.max())
    row = rows[int(lengths.argmax())]
    if longest > MOST_TOKENS:
        raise row.refusal(
            f"it has {longest:,} tokens, and the limit is {MOST_TOKENS:,}. Shorten it"
        )
    if longest * len(rows) > MOST_CELLS:
        raise row.refusal(
            f"padded to its {longest:,} tokens, the rows are over {MOST_CELLS:,} tokens in all. "
            "Drop the longest rows"
        )


def is_training(split: str) -> bool:
    return bool(_TRAINING.fullmatch(split.lower()))


def _split(rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Which rows are held out, the number of each one's set, and the names of those sets."""
    sets: dict[str, int] = {}
    is_held_out = np.zeros(len(rows), bool)
    set_of = np.zeros(len(rows), np.uint8)
    for index, row in enumerate(rows):
        split = row.cells.get("split", "").lower()
        if is_training(split):
            continue
        if split not in sets and (not split or get_close_matches(split, ["train"], cutoff=0.8)):
            raise row.refusal(f"the split is {split!r}. Write train, or a name such as test")
        if split not in sets and len(sets) == _MOST_SETS:
            raise row.refusal(f"the split column names over {_MOST_SETS} sets. Join some")
        is_held_out[index] = True
        set_of[index] = sets.setdefault(split, len(sets))
    return is_held_out, set_of, list(sets)


def _level(row: Row, column: str) -> int:
    cell = row.cells.get(column, "")
    match = re.fullmatch(r"(-?[0-9]{1,9})([.,]0*)?", cell)
    if not match:
        raise row.refusal(f"{column} is {cell!r}. Write a whole number")
    return int(match[1])


def _warn_of_respelt_labels(labels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        caseless = label.casefold() if len(label) > 1 else label
        plain = re.sub(r"(?<=\d)[.,]0+$", "", caseless)
        first = seen.setdefault(plain, label)
        if first != label:
            warnings.warn(
                f"The answers {first!r} and {label!r} count as two labels. If they are one, spell "
                "them alike.",
                stacklevel=1,
            )
            return


def stored_rows(table: Encoded, chosen: Bool[np.ndarray, " row"], name: str) -> list[Row]:
    """Undo `encode_rows` for the `chosen` rows, which came from the file `name`."""
    tokenizer = Tokenizer(table.index["tokenizer"])
    vocabulary = table.index["vocabulary"]
    outputs = table.index["outputs"]

    def answer_text(ids: Integer[np.ndarray, " answer"]) -> str:
        if (ids < 0).any():  # A heuristic that abstains.
            return ""
        if table.index["answers"] == "labels":
            return outputs[ids[0]]
        words = [outputs[output] for output in ids if outputs[output] != END]
        return _text(words, tokenizer, name)

    rows = []
    for row in np.flatnonzero(chosen):
        tokens = table.arrays["tokens"][row]
        mask = table.arrays["mask"][row]
        first_query = len(tokens) - len(mask) + mask.argmax()
        prompt = tokens[: first_query + 1]
        words = [vocabulary[token] for token in prompt if vocabulary[token] != ANSWER]
        cells = {"input": _text(words, tokenizer, name)}
        for column, array in table.arrays.items():
            if column == "answer" or column.startswith("heuristics."):
                (own,) = guess_mask(array[row][None].astype(np.int32), mask[None])
                cells[column] = answer_text(array[row][own])
            elif column.startswith("strata."):
                cells[column] = str(array[row])
        rows.append(Row(place=f"the stored copy of {name}", cells=cells))
    return rows


def _text(tokens: Sequence[str], tokenizer: Tokenizer, name: str) -> str:
    """Return text that is cut into exactly these tokens."""
    one_line = tokenizer.join(tokens)
    for text in (one_line, one_line.replace("\\n", "\n")):
        (cut_again,) = tokenizer.split([text])
        if list(cut_again) == list(tokens):
            return text
    raise InputError(
        f"This tokenizer cannot turn the stored copy of {name} back into text. Name that file "
        "too: give both task.path and task.held_out_path."
    )
