"""Turning a table's rows of text into padded arrays of tokens and answers."""

import itertools
import re
import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np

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
_SIDES = dict.fromkeys(["train", "training", "false", "no", "0"], False) | dict.fromkeys(
    ["test", "held_out", "held-out", "heldout", "validation", "valid", "val", "dev", "eval"], True
)
_SIDES |= dict.fromkeys(["true", "yes", "1"], True)


def encode_rows(rows: Sequence[Row], tokenizer: Tokenizer | None, answers: Answers) -> Encoded:
    """A label is asked for at the input's last token. A sequence follows a marker, in turn."""
    texts, labels = ([row.cells[name] for row in rows] for name in ("input", "answer"))
    is_spaced = 2 * sum(" " in text for text in texts) >= len(texts)
    tokenizer = tokenizer or Tokenizer(WORDS if is_spaced else CHARACTERS)
    inputs = tokenizer.split(texts)
    spelt = tokenizer.split(labels)
    if answers == "auto":
        are_few = len(set(labels)) <= min(len(rows) / _ROWS_PER_LABEL, _MOST_LABELS)
        answers = "labels" if are_few or max(map(len, spelt)) == 1 else "sequences"
    needs_end = answers == "sequences" and len(set(map(len, spelt))) > 1
    ending = [END] if needs_end else []

    def answer_tokens(written: Sequence[str]) -> list[list[str]]:
        if answers == "labels":
            return [[label] for label in written]
        return [[*tokens, *ending] for tokens in tokenizer.split(written)]

    needs_marker = answers == "sequences" or max(map(len, inputs)) < _SHORTEST
    marker = [ANSWER] if needs_marker else []
    targets = answer_tokens(labels)
    sequences = [[*one, *marker, *target[:-1]] for one, target in zip(inputs, targets, strict=True)]
    lengths, counts = (np.array(list(map(len, each))) for each in (sequences, targets))
    _require_size(rows, lengths)
    is_padded = lengths.min() < lengths.max()
    vocabulary = in_order(itertools.chain(*sequences))
    if is_padded:
        vocabulary.append(PADDING)
    outputs = in_order(itertools.chain(*targets))
    if answers == "labels":
        _warn_of_respelt_labels(outputs)

    positions = np.arange(lengths.max())
    is_token = positions < lengths[:, None]
    mask = (is_token & (positions >= (lengths - counts)[:, None]))[:, (lengths - counts).min() :]
    arrays = {
        "tokens": narrowed(_placed(sequences, vocabulary, is_token, len(vocabulary) - 1)),
        "answer": narrowed(_placed(targets, outputs, mask, 0)),
        "mask": mask,
    }
    for name in sorted({name for row in rows for name in row.cells} - {"input", "answer"}):
        if name == "split":
            arrays["held_out"] = np.array(list(map(_is_held_out, rows)))
        elif name.startswith("strata."):
            arrays[name] = np.array([_level(row, name) for row in rows], np.int32)
        else:
            guesses = answer_tokens([row.cells.get(name, "") for row in rows])
            fitted = [g if len(g) == n else [""] * n for g, n in zip(guesses, counts, strict=True)]
            arrays[name] = _placed(fitted, outputs, mask, 0)
    index = {"vocabulary": vocabulary, "outputs": outputs, "tokenizer": tokenizer.definition}
    padding = len(vocabulary) - 1 if is_padded else None
    return Encoded(arrays, index | {"answers": answers, "padding": padding})


def _placed(
    rows: Sequence[Sequence[str]], names: Sequence[str], where: np.ndarray, elsewhere: int
) -> np.ndarray:
    """Each row's tokens as ids, in its places in `where`. What is not among `names` abstains."""
    ids = {name: at for at, name in enumerate(names)}
    array = np.full(where.shape, elsewhere, "i4")
    array[where] = [ids.get(token, -1) for row in rows for token in row]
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


def _is_held_out(row: Row) -> bool:
    side = row.cells.get("split", "").lower()
    if side not in _SIDES:
        raise row.refusal(f"the split is {side!r}. Write train or test")
    return _SIDES[side]


def _level(row: Row, name: str) -> int:
    found = re.fullmatch(r"(-?[0-9]{1,9})([.,]0*)?", row.cells.get(name, ""))
    if not found:
        raise row.refusal(f"{name} is {row.cells.get(name, '')!r}. Write a whole number")
    return int(found[1])


def _warn_of_respelt_labels(labels: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for label in labels:
        key = re.sub(r"(?<=\d)[.,]0+$", "", label.casefold() if len(label) > 1 else label)
        first = seen.setdefault(key, label)
        if first != label:
            warnings.warn(
                f"The answers {first!r} and {label!r} count as two labels. If they are one, spell "
                "them alike.",
                stacklevel=1,
            )
            return
