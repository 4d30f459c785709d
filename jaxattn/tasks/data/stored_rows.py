"""A stored table's rows as text again, to be encoded beside the rows of another file."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Integer

from jaxattn.errors import InputError
from jaxattn.store.task_data import Encoded
from jaxattn.tasks.data.rows import ANSWER, END
from jaxattn.tasks.data.tables import Row
from jaxattn.tasks.data.tokenizing import Tokenizer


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
        return _text([outputs[one] for one in ids if outputs[one] != END], tokenizer, name)

    found = []
    for row in np.flatnonzero(chosen):
        tokens = table.arrays["tokens"][row]
        mask = table.arrays["mask"][row]
        first_query = len(tokens) - len(mask) + mask.argmax()
        given = [vocabulary[one] for one in tokens[: first_query + 1] if vocabulary[one] != ANSWER]
        cells = {"input": _text(given, tokenizer, name)}
        for column, array in table.arrays.items():
            if column == "answer" or column.startswith("heuristics."):
                cells[column] = answer_text(array[row][mask])
            elif column.startswith("strata."):
                cells[column] = str(array[row])
        found.append(Row(place=f"the stored copy of {name}", cells=cells))
    return found


def _text(tokens: Sequence[str], tokenizer: Tokenizer, name: str) -> str:
    """Text that is cut into exactly these tokens."""
    one_line = tokenizer.join(tokens)
    for text in (one_line, one_line.replace("\\n", "\n")):
        if list(tokenizer.split([text])[0]) == list(tokens):
            return text
    raise InputError(
        f"This tokenizer cannot turn the stored copy of {name} back into text. Name that file "
        "too: give both task.path and task.held_out_path."
    )
