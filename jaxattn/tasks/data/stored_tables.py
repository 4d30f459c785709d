"""What a run keeps of a table's text: its unused columns, and rows that are read back."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Integer

from jaxattn.errors import InputError
from jaxattn.heuristics import guess_mask
from jaxattn.store.task_data import NOTES, Encoded
from jaxattn.tasks.data.rows import ANSWER, BETWEEN_INPUTS, END
from jaxattn.tasks.data.tables import TEXT, Table, in_batches
from jaxattn.tasks.data.tokenizing import Tokenizer

OTHER = "other."  # Before the name of a column that training does not use.


def with_notes(encoded: Encoded, table: Table, sentence: str) -> Encoded:
    """Add the table's unused columns, each as its cells' bytes with a zero after each."""
    names = [name for name in table.columns if name.startswith(OTHER)]
    arrays = dict(encoded.arrays)
    for number, name in enumerate(names):
        batches = in_batches(table.columns[name])
        cells = ["".join(cell.replace("\0", "") + "\0" for cell in batch) for batch in batches]
        arrays[f"{NOTES}.{number}"] = np.frombuffer("".join(cells).encode(), np.uint8)
    notes = {"columns": [name.removeprefix(OTHER) for name in names], "sentence": sentence}
    return replace(encoded, arrays=arrays, index=encoded.index | {NOTES: notes})


def other_columns(encoded: Encoded, rows: Integer[np.ndarray, " row"]) -> dict[str, list[str]]:
    """Return these rows of each column that training does not use."""
    columns = {}
    for number, name in enumerate(encoded.index.get(NOTES, {}).get("columns", ())):
        content = encoded.arrays[f"{NOTES}.{number}"]
        ends = np.flatnonzero(content == 0)
        starts = np.where(rows > 0, ends[rows - 1] + 1, 0)
        spans = zip(starts, ends[rows], strict=True)
        columns[name] = [content[start:end].tobytes().decode() for start, end in spans]
    return columns


def level_texts(encoded: Encoded, rows: Integer[np.ndarray, " row"]) -> dict[str, list[str]]:
    """Return these rows of each stratum, as the file wrote them."""
    columns = {}
    for name, levels in encoded.arrays.items():
        if name.startswith("strata."):
            stratum = name.removeprefix("strata.")
            names = encoded.index.get("levels", {}).get(stratum)
            columns[stratum] = [names[level] if names else str(level) for level in levels[rows]]
    return columns


def answer_tokenizer(encoded: Encoded) -> Tokenizer:
    return Tokenizer(encoded.index.get("answer_tokenizer", encoded.index["tokenizer"]))


def split_inputs(words: Sequence[str]) -> list[list[str]]:
    """Return the tokens of each input column, without the markers."""
    inputs: list[list[str]] = [[]]
    for word in words:
        if word == BETWEEN_INPUTS:
            inputs.append([])
        elif word != ANSWER:
            inputs[-1].append(word)
    return inputs


def stored_table(encoded: Encoded, chosen: Bool[np.ndarray, " row"], name: str) -> Table:
    """Undo `encode_rows` for the `chosen` rows, which came from the file `name`."""
    tokenizer = Tokenizer(encoded.index["tokenizer"])
    of_answers = answer_tokenizer(encoded)
    vocabulary = encoded.index["vocabulary"]
    outputs = encoded.index["outputs"]

    def answer_text(ids: Integer[np.ndarray, " answer"]) -> str:
        if (ids < 0).any():  # A heuristic that abstains.
            return ""
        if encoded.index["answers"] == "labels":
            return outputs[ids[0]]
        words = [outputs[output] for output in ids if outputs[output] != END]
        return _text(words, of_answers, name)

    rows = np.flatnonzero(chosen)
    columns: dict[str, list[str]] = {}
    for row in rows:
        tokens = encoded.arrays["tokens"][row]
        mask = encoded.arrays["mask"][row]
        first_query = len(tokens) - len(mask) + mask.argmax()
        prompt = [vocabulary[token] for token in tokens[: first_query + 1]]
        for number, words in enumerate(split_inputs(prompt)):
            columns.setdefault(f"input.{number}", []).append(_text(words, tokenizer, name))
        for column, array in encoded.arrays.items():
            if column == "answer" or column.startswith("heuristics."):
                (own,) = guess_mask(array[row][None].astype(np.int32), mask[None])
                columns.setdefault(column, []).append(answer_text(array[row][own]))
    columns |= {f"strata.{key}": cells for key, cells in level_texts(encoded, rows).items()}
    columns |= {OTHER + key: cells for key, cells in other_columns(encoded, rows).items()}
    return Table(
        columns={column: np.array(cells, TEXT) for column, cells in columns.items()},
        numbers=np.arange(1, len(rows) + 1),
        files=[(f"the stored copy of {name}, row", len(rows))],
    )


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
