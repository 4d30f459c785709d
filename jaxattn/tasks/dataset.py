"""The user's own examples, as arrays or as a table of text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.settings import CodePolicy, flatten
from jaxattn.store.task_data import Encoded, TaskData
from jaxattn.tasks.data import arrays, rows, tables
from jaxattn.tasks.data.tokenizing import Tokenizer
from jaxattn.tasks.own_data import Locate, OwnData
from jaxattn.tasks.tabular import TabularTask

_TABLE_KEYS = ("input_column", "answer_column", "tokenizer", "answers")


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
        split_by: With `input`, a random split keeps equal inputs on one side. `row` does not.
        fresh_share: With a given split, this share of the training examples is set aside, from 20
            to 1,000 of them. They tell memorising from a rule that does not carry. 0 keeps all.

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
    split_by: Literal["input", "row"] = "input"
    fresh_share: float = pydantic.Field(default=0.05, ge=0, lt=1)

    reading_keys = ("path", "held_out_path", *_TABLE_KEYS)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _gather_arrays(cls, written: Any, info: Any) -> Any:
        if not isinstance(written, Mapping) or not written.keys() & {"tokens", "answer"}:
            return written
        if written.get("path") or written.get("held_out_path"):
            raise InputError("takes a path or the arrays `tokens` and `answer`. Drop one.")
        given = flatten({name: written[name] for name in arrays.NAMES if name in written})
        policy = info.context or CodePolicy()
        # Each member of a sweep brings the same arrays.
        cache_key = tuple(id(array) for array in given.values())
        if cache_key not in policy.read_data:
            policy.read_data[cache_key] = TaskData.of(arrays.encode_arrays(given))
        settings = {key: value for key, value in written.items() if key not in arrays.NAMES}
        settings["data"] = policy.read_data[cache_key]
        return settings

    @property
    def table(self) -> TaskData:
        """The examples as arrays, with their digest."""
        return self.data

    @property
    def _splitting(self) -> tuple[bool, float]:
        return self.split_by == "input", self.fresh_share

    def unused(self) -> dict[str, str]:
        encoded = self.table.encoded
        unused: dict[str, str] = {}
        if "held_out" in encoded.arrays:
            unused |= dict.fromkeys(["train_share", "split_seed"], "a given split")
        if "tokenizer" not in encoded.index:
            unused |= dict.fromkeys(_TABLE_KEYS, "arrays")
        return unused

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

        def as_text(words: list[str]) -> str:
            return tokenizer.join([word for word in words if word not in (rows.ANSWER, rows.END)])

        offset = len(example.tokens) - len(example.answer)
        first_query = offset + int(np.argmax(np.asarray(example.mask)))
        prompt = [self.vocabulary[token] for token in example.tokens[: first_query + 1]]
        answer = [self.outputs[token] for token in example.answer[example.mask]]
        return f"{as_text(prompt)} -> {as_text(answer)}"

    def parse(self, text: str) -> Example:
        """Read `text` as the table's inputs were read. Anything from ` -> ` on is ignored."""
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().parse(text)
        prompt, _, _ = text.partition(" -> ")
        ids = tokenizer.ids(prompt.strip(), self.vocabulary)
        if rows.ANSWER in self.vocabulary:
            ids.append(self.vocabulary.index(rows.ANSWER))
        return Example(tokens=jnp.array(ids), answer=jnp.array([ABSTAIN]))

    def _tokenizer(self) -> Tokenizer | None:
        definition = self.table.encoded.index.get("tokenizer")
        if not definition:
            return None
        return self.table.derived("tokenizer", lambda: Tokenizer(definition))

    def _read(self, locate: Locate, kept: Mapping[str, TaskData]) -> Encoded:
        paths = {key: locate(name) for key, name in self._files().items()}
        for path in paths.values():
            if path.suffix.lower() not in tables.SUFFIXES:
                raise InputError(
                    f"{path} needs to end in one of {', '.join(tables.SUFFIXES)}. Save a "
                    "spreadsheet as CSV, and give plain text to the task `text`."
                )
        if any(path.suffix.lower() == ".npz" for path in paths.values()):
            if len(paths) > 1:
                raise InputError(
                    "an .npz file takes no held_out_path. Give it a boolean array `held_out`."
                )
            return _read_arrays(paths["path"])

        def read_rows(key: str) -> list[tables.Row]:
            if key in kept:
                return _kept_rows(kept[key], key)
            columns = {"input": self.input_column, "answer": self.answer_column}
            return tables.read_table(paths[key], columns)

        table = read_rows("path")
        if len(paths) > 1:
            _assign_split(table, "train")
        if "held_out_path" in kept:
            table += read_rows("held_out_path")
        for key in [] if "held_out_path" in kept else list(paths)[1:]:
            held_out = read_rows(key)
            _assign_split(held_out, key.partition(".")[2] or "test")
            table += held_out
        tokenizer = None
        if self.tokenizer:
            tokenizer = self._tokenizer_named(self.tokenizer, locate, kept)
        return rows.encode_rows(table, tokenizer, self.answers)


def _assign_split(table: list[tables.Row], split: str) -> None:
    if split != "train" and rows.is_training(split):
        raise InputError(f"A held-out set cannot be called {split}. Give it another name.")
    for row in table:
        if "split" in row.cells:
            raise row.refusal("with held_out_path, a file needs no split. Drop one")
        row.cells["split"] = split


def _kept_rows(data: TaskData, file_key: str) -> list[tables.Row]:
    """Return one file's rows. Of a file with a split column, only those that were trained on."""
    stored = data.encoded.arrays
    is_held_out = stored.get("held_out", np.zeros(len(stored["tokens"]), bool))
    chosen = is_held_out if file_key == "held_out_path" else ~is_held_out
    found = rows.stored_rows(data.encoded, chosen, str(data.source[file_key]))
    if file_key == "held_out_path":
        names = data.encoded.index.get("sets", ["test"])
        numbers = stored.get("set", np.zeros(len(chosen), int))[chosen]
        for row, number in zip(found, numbers, strict=True):
            row.cells["split"] = names[number]
    return found


def _read_arrays(path: Path) -> Encoded:
    found = arrays.read_npz(path)
    try:
        return arrays.encode_arrays(found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
