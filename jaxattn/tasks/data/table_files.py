"""One file of examples, read into the columns that `rows.encode_rows` takes."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxattn.errors import InputError
from jaxattn.tasks.data.columns import Chooser
from jaxattn.tasks.data.lines import shared_shape
from jaxattn.tasks.data.records import BY_ENDING, Layout, Text, format_of
from jaxattn.tasks.data.rows import is_training
from jaxattn.tasks.data.stored_tables import OTHER
from jaxattn.tasks.data.tables import (
    LIST,
    NO_TEXT,
    Table,
    Texts,
    in_batches,
    read_paired,
    read_table,
    repeated,
    with_lists_read,
)

_ANSWER_NAMES = {"src": "tgt", "source": "target", "in": "out", "input": "output"}
_SAMPLED_LINES = 200
_SAMPLED_BYTES = 200_000


class ExampleFile(NamedTuple):
    table: Table
    sentence: str  # On which columns were used.
    with_lists: frozenset[str] = frozenset()  # Which of `input` and `answer` were lists.


@dataclass(frozen=True)
class TableReader:
    """The settings by which each of a task's files is read.

    Attributes:
        reads_lists: Whether cells such as `[1, 2]` are lists, and not text.
        allows_empty_answers: Whether an answer may be the empty sequence.
    """

    chooser: Chooser
    columns: Sequence[str] | None
    line: str | None
    reads_lists: bool
    allows_empty_answers: bool
    progress: bool

    def read(self, path: Path, answer_path: Path | None) -> ExampleFile:
        if answer_path:
            raw = read_paired(path, answer_path, self.progress)
        else:
            layout = Layout(self.chooser.recognise, self.columns, self.line)
            if not self.columns and not self.line:
                self._require_columns(path)
            raw = read_table(path, layout, self.progress)
        roles = self.chooser.roles(raw, str(path))
        sources = {f"input.{number}": column for number, column in enumerate(roles.inputs)}
        sources |= roles.used | {OTHER + column.strip(): column for column in roles.left}

        columns = {}
        with_lists = set()
        for name, column in sources.items():
            is_needed = name.startswith(("input.", "answer"))
            cells = raw.columns[column]
            if self.reads_lists and (is_needed or name.startswith("heuristics.")):
                cells = with_lists_read(raw, column)
            if is_needed:
                self._require_text(raw, cells, name.partition(".")[0])
            is_list = np.strings.startswith(cells, LIST)
            if is_needed and is_list.any():
                with_lists.add(name.partition(".")[0])
            is_marked = is_list | np.strings.startswith(cells, NO_TEXT)
            columns[name] = np.strings.lstrip(cells, LIST + NO_TEXT) if is_marked.any() else cells
        if not self.allows_empty_answers:
            raw.refuse_any(
                columns["answer"] == "",
                "the answer is empty. Fill it in or delete the row. If it is the empty sequence, "
                "add task.answers=sequences",
            )
        if "answer" in with_lists:
            raw.refuse_any(
                np.strings.startswith(columns["answer"], "-100 -100"),
                "its answer has -100 for positions that do not count. Keep only the tokens to be "
                "written, or give arrays with a `mask`",
            )
        sentence = "" if answer_path else roles.describe()
        return ExampleFile(replace(raw, columns=columns), sentence, frozenset(with_lists))

    def _require_text(self, raw: Table, cells: Texts, role: str) -> None:
        raw.refuse_any(cells == NO_TEXT, f"the {role} is missing. Fill it in, or delete the row")
        is_other = np.strings.startswith(cells, NO_TEXT)
        value = cells[is_other.argmax()][1:]
        raw.refuse_any(is_other, f"the {role} {value:.60} is not text, a number or a list of those")

    def _require_columns(self, path: Path) -> None:
        """Refuse plain lines, with the setting that would read them."""
        if format_of(path) in BY_ENDING:
            return
        lines = Text(path).first_filled(_SAMPLED_LINES)
        answers = answers_beside(path)
        if answers:
            raise InputError(
                f"{path} seems to hold inputs alone. To take their answers from {answers}, add "
                f"{shlex.quote(f'task.answer_path={answers}')}."
            )
        if not lines or "\t" in lines[-1] or lines[0].lstrip().startswith(("{", "[")):
            return
        shape = shared_shape(lines)
        if shape and not self.chooser.recognise(lines[0].replace(";", ",").split(",")):
            raise InputError(
                f"{path} has no header. To read its lines as examples, add "
                f"{shlex.quote(f'task.line={shape}')}."
            )


def is_running_text(path: Path) -> bool:
    """Tell text from a table, and refuse lines of one shape, which may be either."""
    try:
        with path.open("rb") as file:
            start = file.read(_SAMPLED_BYTES)
    except OSError:
        return True  # The task says what is wrong with it.
    text = start.decode(json.detect_encoding(start), "ignore")
    lines = [line for line in text.splitlines()[:-1] if line.strip()]
    if len(lines) < 2:
        return True
    has_header = Chooser((), None).recognise(re.split("[\t,;|]", lines[0])) > 1
    tabs = {line.strip().count("\t") for line in lines}
    if has_header or 0 not in tabs or all(line.startswith('{"') for line in lines):
        return False
    answers = answers_beside(path)
    shape = shared_shape(lines)
    if answers or shape:
        mend = f"task.answer_path={answers}" if answers else f"task.line={shape}"
        raise InputError(
            f"{path} may have an example on each line. If so, add {shlex.quote(mend)}. If it is "
            "running text, add task.name=text."
        )
    return True


def answers_beside(path: Path) -> Path | None:
    """Return a file such as `train.tgt` beside `train.src`, if there is one."""
    words = _words(path)
    for place, word in enumerate(words):
        if word in _ANSWER_NAMES:
            name = "".join([*words[:place], _ANSWER_NAMES[word], *words[place + 1 :]])
            if path.with_name(name).is_file():
                return path.with_name(name)
    return None


def answers_for(held_out: Path, inputs: Path, answers: Path) -> Path:
    """Find held-out answers by the change of name that leads from `inputs` to `answers`."""
    changes = dict(zip(_words(inputs), _words(answers), strict=False))
    name = "".join(changes.get(word, word) for word in _words(held_out))
    for candidate in (held_out.with_name(name), answers_beside(held_out)):
        if candidate and candidate != held_out and candidate.is_file():
            return candidate
    raise InputError(
        f"Cannot find the answers of {held_out}. Name their file as {answers.name} is named after "
        f"{inputs.name}, as in test.src and test.tgt."
    )


def _words(path: Path) -> list[str]:
    return re.split(r"([-_.])", path.name)


def as_split(table: Table, split: str) -> Table:
    """Put all of a file's rows in one set. A split column of its own may not say otherwise."""
    if split != "train" and is_training(split):
        raise InputError(f"A held-out set cannot be called {split}. Give it another name.")
    if "split" in table.columns:
        batches = in_batches(table.columns["split"])
        agrees = [is_training(cell) == (split == "train") for batch in batches for cell in batch]
        problem = "its split disagrees with held_out_path. Drop the column or the setting"
        table.refuse_any(~np.array(agrees), problem)
    return table.with_column("split", repeated(split, len(table)))
