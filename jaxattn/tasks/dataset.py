"""The user's own examples, as arrays or as a table of text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pydantic

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.settings import CodePolicy, flatten
from jaxattn.store.task_data import Encoded, TaskData
from jaxattn.tasks.data import arrays, rows, tables
from jaxattn.tasks.data.stored_rows import stored_rows
from jaxattn.tasks.data.tokenizing import Tokenizer
from jaxattn.tasks.own_data import FILE_KEYS, Locate, OwnData
from jaxattn.tasks.tabular import TabularTask

_OF_TABLES = ("input_column", "answer_column", "tokenizer", "answers")


class Dataset(OwnData, TabularTask):
    """Your own examples: a CSV or JSON Lines table of inputs and answers, an .npz file, or arrays.

    In place of `path`, give the integer arrays `tokens` and `answer` with one row for each example.
    `mask`, boolean `held_out`, dicts of `strata` and `heuristics`, and the names in `vocabulary`
    and `outputs` are optional. The data is stored with the run.

    Attributes:
        input_column: The column that holds the inputs, if it has no usual name such as `input`.
        answer_column: The column that holds the answers, if it has no usual name such as `label`.
        tokenizer: What a table's text is cut into: `characters`, `words`, or the tokens of a
            Hugging Face tokenizer, given by its name, folder or file. By default it is words if
            most inputs have spaces, and else characters.
        answers: With `labels`, each different answer is a class. With `sequences`, answers are cut
            up too, and predicted in turn. `auto` takes labels if the answers are single tokens, or
            are at most 1,000 and recur four times on average.

    Example:
        >>> import numpy as np
        >>> from jaxattn.tasks import Dataset
        >>> digits = np.random.default_rng(0).integers(0, 10, (500, 6))
        >>> task = Dataset(tokens=digits, answer=digits.max(axis=1))
        >>> task.describe_data()
        '400 training and 100 held-out examples.'
    """

    name = "dataset"
    input_column: str | None = None
    answer_column: str | None = None
    tokenizer: str | None = None
    answers: rows.Answers = "auto"

    reading_keys = ("path", "held_out_path", *_OF_TABLES)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_arrays(cls, written: Any, info: Any) -> Any:
        if not isinstance(written, Mapping) or not written.keys() & {"tokens", "answer"}:
            return written
        if written.get("path") or written.get("held_out_path"):
            raise InputError("takes a path or the arrays `tokens` and `answer`. Drop one.")
        given = flatten({key: written[key] for key in written.keys() & set(arrays.NAMES)})
        # Each member of a sweep brings the same arrays.
        known = (info.context or CodePolicy()).read_data
        key = tuple(map(id, given.values()))
        if key not in known:
            known[key] = TaskData.of(arrays.encode_arrays(given))
        return {k: v for k, v in written.items() if k not in arrays.NAMES} | {"data": known[key]}

    @property
    def table(self) -> TaskData:
        """The examples as arrays, with their digest."""
        return self.data

    def unused(self) -> dict[str, str]:
        encoded = self.table.encoded
        of_split = ("train_share", "split_seed") if "held_out" in encoded.arrays else ()
        of_tables = () if "tokenizer" in encoded.index else _OF_TABLES
        return dict.fromkeys(of_split, "a given split") | dict.fromkeys(of_tables, "arrays")

    def describe_data(self) -> str:
        index = self.table.encoded.index
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().describe_data()
        kind = f"{len(self.outputs):,} labels" if index["answers"] == "labels" else "sequences"
        return f"{super().describe_data()} Inputs are {tokenizer.unit}, and answers are {kind}."

    def describe(self, example: Example) -> str:
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().describe(example)
        first = len(example.tokens) - len(example.answer) + int(np.argmax(np.asarray(example.mask)))
        words = [self.vocabulary[token] for token in example.tokens[: first + 1]]
        answer = [self.outputs[token] for token in example.answer[example.mask]]
        parts = ([w for w in one if w not in (rows.ANSWER, rows.END)] for one in (words, answer))
        return " -> ".join(map(tokenizer.join, parts))

    def parse(self, text: str) -> Example:
        """Read `text` as the table's inputs were read. Anything from ` -> ` on is ignored."""
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().parse(text)
        ids = tokenizer.ids(text.partition(" -> ")[0].strip(), self.vocabulary)
        marker = [at for at, token in enumerate(self.vocabulary) if token == rows.ANSWER]
        return Example(jnp.array(ids + marker), jnp.array([ABSTAIN]))

    def _tokenizer(self) -> Tokenizer | None:
        definition = self.table.encoded.index.get("tokenizer")
        return definition and self.table.derived("tokenizer", lambda: Tokenizer(definition))

    def _read(self, locate: Locate, kept: Mapping[str, TaskData]) -> Encoded:
        names = {key: getattr(self, key) for key in FILE_KEYS if getattr(self, key) is not None}
        paths = {key: locate(name) for key, name in names.items()}
        for path in (path for path in paths.values() if path.suffix.lower() not in tables.SUFFIXES):
            raise InputError(
                f"{path} needs to end in one of {', '.join(tables.SUFFIXES)}. Save a spreadsheet "
                "as CSV, and give plain text to the task `text`."
            )
        if any(path.suffix.lower() == ".npz" for path in paths.values()):
            return _read_arrays(*paths.values())
        named = {"input": self.input_column, "answer": self.answer_column}
        each = [
            _kept_rows(kept[key], key) if key in kept else tables.read_table(path, named)
            for key, path in paths.items()
        ]
        for table, side in zip(each, ("train", "test"), strict=True) if len(each) > 1 else ():
            for row in table:
                if row.cells.setdefault("split", side) is not side:
                    raise row.refusal("with held_out_path, a file needs no split. Drop one")
        tokenizer = self._tokenizer_named(self.tokenizer, locate, kept) if self.tokenizer else None
        everything = [row for table in each for row in table]
        return rows.encode_rows(everything, tokenizer, self.answers)


def _kept_rows(data: TaskData, file_key: str) -> list[tables.Row]:
    """The rows of one file. Of a file with a split column, only those that were trained on."""
    stored = data.encoded.arrays
    is_held_out = stored.get("held_out", np.zeros(len(stored["tokens"]), bool))
    chosen = is_held_out if file_key == "held_out_path" else ~is_held_out
    return stored_rows(data.encoded, chosen, data.source[file_key])


def _read_arrays(path: Path, *others: Path) -> Encoded:
    if others:
        raise InputError("an .npz file takes no held_out_path. Give it a boolean array `held_out`.")
    found = arrays.read_npz(path)
    try:
        return arrays.encode_arrays(found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
