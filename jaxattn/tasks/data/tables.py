"""Reading a CSV or JSON Lines table of inputs and answers as rows of text."""

import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.runtime.paths import read_text
from jaxattn.tasks.data.delimited import plain_name, read_delimited

_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *_JSON_LINES, ".npz")  # Of the files that the task `dataset` reads.
MOST_BYTES = 100_000_000
_USUAL_NAMES = {
    "input": ("input", "prompt", "text", "question", "source", "sequence", "tokens", "x"),
    "answer": ("answer", "label", "target", "output", "completion", "y"),
    "split": ("split", "held_out"),
}

Columns = Mapping[str, str | None]  # The name that the user gave for `input` and for `answer`.


class Row(NamedTuple):
    """One row of a table, as text.

    Attributes:
        place: Its file and line, for errors.
        cells: `input` and `answer`, and any `split`, `strata.NAME` and `heuristics.NAME`.
    """

    place: str
    cells: dict[str, str]

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}.")


def read_table(path: Path, named: Columns) -> list[Row]:
    """Read the rows that are not blank. Each must have an input and an answer."""
    text = read_text(path, MOST_BYTES)
    text = unicodedata.normalize("NFC", text)
    text = text.replace("\xa0", " ")
    read = _json_lines if path.suffix.lower() in _JSON_LINES else _delimited
    rows = [row for row in read(path, text, named) if any(row.cells.values())]
    if not rows:
        raise InputError(f"{path} has no rows. Give it an input and an answer on each line.")
    for row in rows:
        for role in ("input", "answer"):
            if not row.cells[role]:
                raise row.refusal(f"the {role} is empty. Fill it in, or delete the row")
    return rows


def _candidates(header: Sequence[str], named: Columns) -> dict[str, list[int]]:
    """Return the columns that could play each role."""
    given = {role: plain_name(name) for role, name in named.items() if name}
    candidates: dict[str, list[int]] = {role: [] for role in _USUAL_NAMES}
    for column, written in enumerate(header):
        name = plain_name(written)
        roles = [role for role in given if given[role] == name]
        if not roles:
            roles = [role for role in _usual_roles(name) if role not in given]
        for role in roles:
            candidates.setdefault(role, []).append(column)
    return candidates


def _usual_roles(name: str) -> list[str]:
    if re.fullmatch(r"(strata|heuristics)\.\w+", name):
        return [name]
    singular = name.removesuffix("s")
    return [role for role, usual in _USUAL_NAMES.items() if name in usual or singular in usual]


def _columns(place: str, header: Sequence[str], named: Columns) -> dict[str, int]:
    """Return the one column for each role that the header has."""
    columns = {}
    for role, candidates in _candidates(header, named).items():
        hint = f"Name the {role} with task.{role}_column" if role in named else "Keep one"
        if len(candidates) > 1:
            rivals = " and ".join(repr(header[column]) for column in candidates)
            raise InputError(f"{place}: {rivals} could each be the {role}. {hint}.")
        if candidates:
            columns[role] = candidates[0]
        elif role in named:
            wanted = repr(named[role]) if named[role] else f"a column for the {role}"
            raise InputError(
                f"{place}: cannot find {wanted} among {list(header)!r:.200}. {hint}, or begin the "
                "file with a header such as input,answer."
            )
    return columns


def _delimited(path: Path, text: str, named: Columns) -> Iterator[Row]:
    def recognise(cells: Sequence[str]) -> int:
        candidates = _candidates(cells, named)
        return sum(1 for role in named if candidates[role])

    records = read_delimited(path, text, recognise)
    first_record = next(records, None)
    if first_record is None:
        return
    place, header = first_record
    columns = _columns(place, header, named)
    for place, cells in records:
        if len(cells) <= max(columns.values()):
            raise InputError(
                f"{place}: this row has {len(cells)} cells, and the header {len(header)}. Fill "
                "in what is missing."
            )
        yield Row(place=place, cells={role: cells[column] for role, column in columns.items()})


def _json_lines(path: Path, text: str, named: Columns) -> Iterator[Row]:
    columns_by_keys: dict[tuple[str, ...], dict[str, int]] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        record = _json_object(place, line)
        keys = tuple(record)
        if keys not in columns_by_keys:
            columns_by_keys[keys] = _columns(place, keys, named)
        cells = {}
        for role, column in columns_by_keys[keys].items():
            cells[role] = _cell(place, record[keys[column]])
        yield Row(place=place, cells=cells)


def _json_object(place: str, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        problem = error.msg
    except RecursionError:
        problem = "it nests too deeply"
    else:
        if isinstance(record, dict):
            return record
        problem = str(record)
    raise InputError(
        f"{place} is not a JSON object ({problem:.60}). Write each line as in "
        '{"input": "a b", "answer": "c"}.'
    )


def _cell(place: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    if not isinstance(value, str):  # Numbers were read as text, except for NaN and Infinity.
        raise InputError(f"{place}: {value!r:.60} is not text, a number or a list of those.")
    if re.search(r"[\ud800-\udfff]", value):
        raise InputError(f"{place}: {value!a:.60} holds half of a character. Retype it.")
    return unicodedata.normalize("NFC", value).strip()
