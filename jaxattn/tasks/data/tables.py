"""A file's rows as columns of text, in little more memory than the file takes."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Integer

from jaxattn.errors import InputError
from jaxattn.runtime.progress import Reporter
from jaxattn.tasks.data.records import Layout, Records, Text, as_list, read_records

Texts = np.ndarray  # A string for each row.
TEXT = np.dtypes.StringDType()
NO_TEXT = "\uffff"  # It begins a cell that is missing, or that holds something else than text.
LIST = "\ufffe"  # It begins a cell that held a list, whose items follow with spaces between them.
MOST_ROWS = 15_000_000
_BATCH_ROWS = 10_000
_BATCH_CHARACTERS = 1_000_000
_MOST_CELLS = 60_000_000  # Only JSON whose rows have different keys can reach this.
_MOST_DEPTH = 4
QUIET_ROWS = 200_000  # Up to this many are read in a moment.


@dataclass(frozen=True)
class Table:
    """Columns of text, and where each row came from.

    Attributes:
        numbers: The line or the row that each one is in its file.
        files: For each file in turn, how errors name a place in it, and how many rows it gave.
        has_header: Whether the columns' names come from a row that might instead be data.
    """

    columns: dict[str, Texts]
    numbers: Integer[np.ndarray, " row"]
    files: list[tuple[str, int]] = field(default_factory=list)
    has_header: bool = False

    def __len__(self) -> int:
        return len(self.numbers)

    def refusal(self, row: int, problem: str) -> InputError:
        ends = np.cumsum([count for _, count in self.files])
        place, _ = self.files[np.searchsorted(ends, row, side="right")]
        return InputError(f"{place} {self.numbers[row]}: {problem}.")

    def refuse_any(self, is_bad: Bool[np.ndarray, " row"], problem: str) -> None:
        if is_bad.any():
            raise self.refusal(int(is_bad.argmax()), problem)

    def with_column(self, name: str, cells: Texts) -> "Table":
        return replace(self, columns=self.columns | {name: cells})

    @classmethod
    def join(cls, tables: Sequence["Table"]) -> "Table":
        """Put the rows of several together, and empty them to save memory."""
        if len(tables) == 1:
            return tables[0]
        columns = {}
        for name in dict.fromkeys([name for table in tables for name in table.columns]):
            parts = [table.columns.pop(name, repeated("", len(table))) for table in tables]
            columns[name] = np.concatenate(parts)
        numbers = np.concatenate([table.numbers for table in tables])
        return cls(columns, numbers, [file for table in tables for file in table.files])


def repeated(text: str, count: int) -> Texts:
    return np.broadcast_to(np.array(text, TEXT), count)


def in_batches(texts: Texts) -> Iterator[list[str]]:
    """Yield the texts as Python's strings, few enough at once to be cut into tokens."""
    for start in range(0, len(texts), _BATCH_ROWS):
        batch = texts[start : start + _BATCH_ROWS].tolist()
        size = max(1, len(batch) * _BATCH_CHARACTERS // max(1, sum(map(len, batch))))
        for first in range(0, len(batch), size):
            yield batch[first : first + size]


def read_table(path: Path, layout: Layout, progress: bool) -> Table:
    """Read the rows that are not blank. Nested JSON gives columns such as `test.question`."""
    return _as_table(path, read_records(path, layout), layout.columns, progress)


def read_paired(inputs: Path, answers: Path, progress: bool) -> Table:
    """Read two files whose lines are the inputs and their answers."""
    texts = [Text(inputs), Text(answers)]
    counts = [max((n for n, line in enumerate(t, 1) if line.strip()), default=0) for t in texts]
    if counts[0] != counts[1]:
        raise InputError(
            f"{inputs} has {counts[0]:,} lines and {answers} {counts[1]:,}. Each input needs its "
            "answer on the same line."
        )
    pairs = enumerate(zip(*texts, strict=False), 1)
    rows = ((number, {"input": text, "answer": answer}) for number, (text, answer) in pairs)
    return _as_table(inputs, Records(rows, "line", counts[0]), None, progress)


def _as_table(path: Path, records: Records, names: Sequence[str] | None, progress: bool) -> Table:
    if records.count > MOST_ROWS:
        raise InputError(f"{path} has over {MOST_ROWS:,} rows. Keep fewer.")
    columns: dict[str, Texts] = {}
    numbers = np.zeros(records.count, np.int32)
    count = 0
    reached = 0
    reporter = Reporter(progress and records.count > QUIET_ROWS)
    with reporter.bar("Reading", records.count) as advance:
        for batch in iter(lambda: list(islice(records.rows, _BATCH_ROWS)), []):
            rows = {}
            for number, record in batch:
                if not isinstance(record, dict):
                    record = _by_name(f"{path}, {records.unit} {number}", record, names)
                cells = _cells(record)
                if any(cell and cell != NO_TEXT for cell in cells.values()):
                    rows[number] = cells
            end = count + len(rows)
            numbers[count:end] = list(rows)
            for name in dict.fromkeys([*columns, *(key for row in rows.values() for key in row)]):
                if name not in columns:
                    _require_room(path, len(columns) + 1, records.count)
                    columns[name] = np.empty(records.count, TEXT)
                    columns[name][:count] = NO_TEXT
                columns[name][count:end] = [cells.get(name, NO_TEXT) for cells in rows.values()]
            count = end
            advance(batch[-1][0] - reached)
            reached = batch[-1][0]
    if not count:
        raise InputError(f"{path} has no rows. Give it an input and an answer on each line.")
    return Table(
        columns={name: cells[:count] for name, cells in columns.items()},
        numbers=numbers[:count],
        files=[(f"{path}, {records.unit}", count)],
        has_header=records.has_header,
    )


def _require_room(path: Path, columns: int, rows: int) -> None:
    if columns * rows > _MOST_CELLS:
        raise InputError(f"{path} has over {_MOST_CELLS:,} cells. Keep fewer rows or columns.")


def _by_name(place: str, record: Any, names: Sequence[str] | None) -> dict[str, Any]:
    if not isinstance(record, list):
        raise InputError(
            f'{place} is not a JSON object. Write each row as in {{"input": "a b", "answer": "c"}}.'
        )
    if len(record) != len(names or ()):
        others = [f"column_{number}" for number in range(3, len(record) + 1)]
        raise InputError(
            f"{place} is a list of {len(record)}, whose items need names. Add "
            f"'task.columns=[{','.join(['input', 'answer', *others])}]'."
        )
    return dict(zip(names or (), record, strict=True))


def _cells(record: Mapping[str, Any], depth: int = 0) -> dict[str, str]:
    cells = {}
    for name, value in record.items():
        if isinstance(value, str):
            cells[name] = _clean(value)
        elif isinstance(value, dict) and depth < _MOST_DEPTH:
            for inner, cell in _cells(value, depth + 1).items():
                cells[f"{name}.{inner}"] = cell
        else:
            cells[name] = _as_text(value)
    return cells


def _clean(text: str) -> str:
    if text.isascii():
        return text.strip()
    if re.search("[\ud800-\udfff]", text):  # Half of a character, which JSON can spell.
        return NO_TEXT + ascii(text)
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip()


def _as_text(value: Any) -> str:
    if value is None:
        return NO_TEXT
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return _clean(value)
    if isinstance(value, int) or (isinstance(value, float) and np.isfinite(value)):
        return str(value)
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        items = [_as_text(item) or "␣" for item in value]
        if not any(item.startswith(NO_TEXT) for item in items):
            return LIST + " ".join(items)
    return NO_TEXT + json.dumps(value, default=str)


def with_lists_read(table: Table, name: str) -> Texts:
    """Return a column in which lists that were saved as text, as in `[1, 2]`, are lists again.

    Brackets may be the data itself, so nearly every cell must be such a list.
    """
    cells = table.columns[name]
    lists = [as_list(cell) for cell in cells[:_BATCH_ROWS].tolist() if cell]
    if not any(lists) or lists.count(None) > 0.1 * len(lists):
        return cells
    read = np.empty(len(cells), TEXT)
    for row, cell in enumerate(cells):
        items = as_list(cell)
        if cell and items is None:
            problem = (
                f"{cell!r:.60} is no list of numbers or texts, as the other cells are. Mend it, "
                "or take them all as written with task.tokenizer=characters"
            )
            raise table.refusal(row, problem)
        read[row] = _as_text(items) if cell else ""
    return read
