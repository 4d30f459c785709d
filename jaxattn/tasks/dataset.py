"""The user's own examples, as arrays or as a table of text."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Int

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.settings import CodePolicy, flatten
from jaxattn.store.task_data import NOTES, Encoded, TaskData
from jaxattn.tasks.data import arrays, rows, stored_tables
from jaxattn.tasks.data.columns import Chooser
from jaxattn.tasks.data.table_files import ExampleFile, TableReader, answers_for, as_split
from jaxattn.tasks.data.tables import TEXT, Table, in_batches
from jaxattn.tasks.data.tokenizing import WORDS, Tokenizer
from jaxattn.tasks.own_data import Locate, OwnData
from jaxattn.tasks.tabular import TabularTask

Names = Annotated[tuple[str, ...], pydantic.Field(min_length=1)]
_TABLE_KEYS = (
    "input_column",
    "answer_column",
    "columns",
    "line",
    "answer_path",
    "tokenizer",
    "answers",
)


class Dataset(OwnData, TabularTask):
    """Your own examples: a table or a text file of inputs and answers, an .npz file, or arrays.

    In place of `path`, give the integer arrays `tokens` and `answer` with one row for each example.
    `mask`, boolean `held_out`, dicts of `strata` and `heuristics`, and the names in `vocabulary`
    and `outputs` are optional. The data is stored with the run.

    Attributes:
        input_column: The column that holds the inputs, if it has no usual name such as `input`.
            Several are read in turn, with a marker between them.
        answer_column: The column that holds the answers, if it has no usual name such as `label`.
        columns: The names of the columns in order, for a table that has no header.
        line: For a text file with one example a line, its shape, as in `IN: {input} OUT: {answer}`.
            A regular expression with named groups serves too.
        answer_path: A file with each line's answer, if `path` has only inputs. The answers of a
            `held_out_path` are found by the same change of name, as from `test.src` to `test.tgt`.
        tokenizer: What a table's text is cut into: `characters`, `words`, the matches of a regular
            expression, or the tokens of a Hugging Face tokenizer, given by its name, folder or
            file. By default it is words if most inputs have spaces, tags such as `<e_1>` if they
            consist of those, and else characters.
        answers: With `labels`, each different answer is a class. With `sequences`, answers are cut
            up too, and predicted in turn. `auto` takes labels if the answers are single tokens, or
            are at most 1,000, recur four times on average, and are not new in the held-out rows.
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
    input_column: str | Names | None = None
    answer_column: str | None = None
    columns: Names | None = None
    line: str | None = None
    answer_path: str | None = None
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
        if self.answer_path:
            unused |= dict.fromkeys(["columns", "line"], "answer_path")
        elif self.line:
            unused["columns"] = "line"
        return unused

    def describe_data(self) -> str:
        index = self.table.encoded.index
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().describe_data()
        kind = f"{len(self.outputs):,} labels" if index["answers"] == "labels" else "sequences"
        sentences = [
            super().describe_data(),
            f"Inputs are {tokenizer.unit}, and answers are {kind}.",
            index.get(NOTES, {}).get("sentence", ""),
        ]
        return " ".join(sentences).strip()

    def describe(self, example: Example) -> str:
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().describe(example)
        offset = len(example.tokens) - len(example.answer)
        first_query = offset + int(np.argmax(np.asarray(example.mask)))
        prompt = [self.vocabulary[token] for token in example.tokens[: first_query + 1]]
        inputs = [tokenizer.join(words) for words in stored_tables.split_inputs(prompt)]
        answer = self.describe_answer(example.answer[example.mask].tolist())
        return f"{self._between_inputs.join(inputs)} -> {answer}"

    def describe_answer(self, outputs: Sequence[int]) -> str:
        if not self._tokenizer():
            return super().describe_answer(outputs)
        make = partial(stored_tables.answer_tokenizer, self.table.encoded)
        tokenizer = self.table.derived("answer tokenizer", make)
        return tokenizer.join([self.outputs[at] for at in outputs if at != self.end_output])

    def parse(self, text: str) -> Example:
        """Read `text` as the table's inputs were read, and as `describe` writes them.

        Anything from ` -> ` on is ignored, unless `->` occurs in the table's own inputs.
        """
        tokenizer = self._tokenizer()
        if not tokenizer:
            return super().parse(text)
        (arrow,) = tokenizer.split(["->"]) if not tokenizer.pattern else [["->"]]
        prompt = text if set(arrow) <= set(self.vocabulary) else text.partition(" -> ")[0]
        count = self.table.encoded.index.get("inputs", 1)
        inputs = prompt.split(self._between_inputs) if count > 1 else [prompt]
        if len(inputs) != count:
            raise InputError(f"Type {count} inputs, with '{self._between_inputs}' between them.")
        ids = tokenizer.ids(inputs[0].strip(), self.vocabulary)
        for later in inputs[1:]:
            ids.append(self.vocabulary.index(rows.BETWEEN_INPUTS))
            ids += tokenizer.ids(later.strip(), self.vocabulary)
        if rows.ANSWER in self.vocabulary:
            ids.append(self.vocabulary.index(rows.ANSWER))
        if not ids:
            raise InputError("Type at least one token, as in the run's examples.")
        return Example(tokens=jnp.array(ids), answer=jnp.array([ABSTAIN]))

    @property
    def end_output(self) -> int | None:
        """The marker that ends each answer, if they differ in length."""
        return self.table.derived("end", lambda: _place_of(rows.END, self.outputs))

    def answer_length(self, typed: Example) -> int | None:
        if not self._tokenizer():
            return None
        mask = self.table.encoded.arrays["mask"]
        return self.table.derived("longest answer", lambda: int(mask.sum(axis=1).max()))

    @property
    def level_names(self) -> dict[str, list[str]]:
        """For each stratum that the file gave as text, the name of each of its numbers."""
        return self.table.encoded.index.get("levels", {})

    def columns_of(self, places: Int[np.ndarray, " row"], held_out: bool) -> dict[str, list[str]]:
        """Return the unused columns and strata at `places` of the training or `held_out` side."""
        encoded = self.table.encoded
        numbers = self.row_numbers(held_out)[places]
        columns = stored_tables.other_columns(encoded, numbers)
        columns |= stored_tables.level_texts(encoded, numbers)
        if held_out and "set" in encoded.arrays:
            columns["set"] = [encoded.index["sets"][at] for at in encoded.arrays["set"][numbers]]
        return columns

    @property
    def _between_inputs(self) -> str:
        """How several inputs are parted when they are shown or typed."""
        has_bars = self.table.derived("has bars", lambda: "|" in self.vocabulary)
        return f" {rows.BETWEEN_INPUTS} " if has_bars else " | "

    def _tokenizer(self) -> Tokenizer | None:
        definition = self.table.encoded.index.get("tokenizer")
        if not definition:
            return None
        return self.table.derived("tokenizer", lambda: Tokenizer(definition))

    def _read(self, locate: Locate, kept: Mapping[str, TaskData], progress: bool) -> Encoded:
        paths = {key: locate(name) for key, name in self._files().items()}
        if any(path.suffix.lower() == ".npz" for path in paths.values()):
            if len(paths) > 1:
                raise InputError(
                    "an .npz file takes no held_out_path. Give it a boolean array `held_out`."
                )
            return _read_arrays(paths["path"])

        files = self._read_files(paths, locate, kept, progress)
        table = Table.join([file.table for file in files])
        cutting = self._cutting(table, files[0].with_lists, locate, kept)
        encoded = rows.encode_rows(table, cutting, progress)
        return stored_tables.with_notes(encoded, table, files[0].sentence)

    def _cutting(
        self, table: Table, with_lists: frozenset[str], locate: Locate, kept: Mapping[str, TaskData]
    ) -> rows.Cutting:
        if "path" in kept:  # What was trained on is cut up and numbered as it was.
            earlier = kept["path"].encoded
            return rows.Cutting(
                tokenizer=Tokenizer(earlier.index["tokenizer"]),
                answer_tokenizer=stored_tables.answer_tokenizer(earlier),
                answers=earlier.index["answers"],
                levels=earlier.index.get("levels", {}),
            )
        if self.tokenizer:
            tokenizer = self._tokenizer_named(self.tokenizer, locate, kept)
        elif "input" in with_lists:
            tokenizer = Tokenizer(WORDS)
        else:
            inputs = [cells for name, cells in table.columns.items() if name.startswith("input.")]
            batches = itertools.chain.from_iterable(map(in_batches, inputs))
            tokenizer = Tokenizer.usual_for(itertools.chain.from_iterable(batches))
        of_answers = (
            Tokenizer(WORDS) if "answer" in with_lists and not self.tokenizer else tokenizer
        )
        return rows.Cutting(tokenizer, of_answers, self.answers, levels={})

    def _read_files(
        self,
        paths: Mapping[str, Path],
        locate: Locate,
        kept: Mapping[str, TaskData],
        progress: bool,
    ) -> list[ExampleFile]:
        """Read the training file and then each held-out one, with their rows' splits."""
        inputs = [self.input_column] if isinstance(self.input_column, str) else self.input_column
        reader = TableReader(
            chooser=Chooser(inputs or (), self.answer_column),
            columns=self.columns,
            line=self.line,
            reads_lists=self.tokenizer is None or self.tokenizer.lower() == WORDS,
            allows_empty_answers=self.answers == "sequences",
            progress=progress,
        )

        def read(key: str, split: str | None) -> ExampleFile:
            answer_path = locate(self.answer_path) if self.answer_path else None
            if answer_path and key != "path":
                answer_path = answers_for(paths[key], paths["path"], answer_path)
            file = (
                _kept_file(kept[key], key) if key in kept else reader.read(paths[key], answer_path)
            )
            return file._replace(table=as_split(file.table, split)) if split else file

        files = [read("path", "train" if len(paths) > 1 else None)]
        if "held_out_path" in kept:
            return [*files, _kept_file(kept["held_out_path"], "held_out_path")]
        return files + [read(key, key.partition(".")[2] or "test") for key in list(paths)[1:]]


def _place_of(name: str, names: Sequence[str]) -> int | None:
    return names.index(name) if name in names else None


def _kept_file(data: TaskData, file_key: str) -> ExampleFile:
    """Return one file's rows. Of a file with a split column, only those that were trained on."""
    encoded = data.encoded
    is_held_out = encoded.arrays.get("held_out", np.zeros(len(encoded.arrays["tokens"]), bool))
    chosen = is_held_out if file_key == "held_out_path" else ~is_held_out
    table = stored_tables.stored_table(encoded, chosen, str(data.source[file_key]))
    if file_key == "held_out_path":
        names = np.array(encoded.index.get("sets", ["test"]), TEXT)
        numbers = encoded.arrays.get("set", np.zeros(len(chosen), int))[chosen]
        table = table.with_column("split", names[numbers])
    return ExampleFile(table, encoded.index.get(NOTES, {}).get("sentence", ""))


def _read_arrays(path: Path) -> Encoded:
    found = arrays.read_npz(path)
    try:
        return arrays.encode_arrays(found)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
