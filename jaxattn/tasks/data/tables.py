"""Reading a CSV or JSON Lines table of inputs and answers as rows of text."""

import io
import itertools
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
    """`cells` has `input` and `answer`, and any `split`, `strata.NAME` and `heuristics.NAME`."""

    place: str
    cells: dict[str, str]

    def refusal(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}.")


def read_table(path: Path, named: Columns) -> list[Row]:
    text = unicodedata.normalize("NFC", read_text(path, MOST_BYTES)).replace("\xa0", " ")
    read = _json_lines if path.suffix.lower() in _JSON_LINES else _delimited
    rows = [row for row in read(path, text, named) if any(row.cells.values())]
    if not rows:
        raise InputError(f"{path} has no rows. Give it an input and an answer on each line.")
    for row in rows:
        for name in (name for name in ("input", "answer") if not row.cells[name]):
            raise row.refusal(f"the {name} is empty. Fill it in, or delete the row")
    return rows


def _roles(header: Sequence[str], named: Columns) -> dict[str, list[int]]:
    """The columns that could play each role."""
    names = list(map(plain_name, header))
    given = {role: plain_name(name) for role, name in named.items() if name}
    roles: dict[str, list[int]] = {role: [] for role in _USUAL_NAMES}
    for at, name in enumerate(names):
        usual = [
            r for r, known in _USUAL_NAMES.items() if {name, name.removesuffix("s")} & {*known}
        ]
        own = [name] if re.fullmatch(r"(strata|heuristics)\.\w+", name) else []
        asked = [role for role in given if given[role] == name]
        for role in asked or [role for role in (*usual, *own) if role not in given]:
            roles.setdefault(role, []).append(at)
    return roles


def _columns(place: str, header: Sequence[str], named: Columns) -> dict[str, int]:
    roles = _roles(header, named)
    for role, found in roles.items():
        hint = f"Name the {role} with task.{role}_column" if role in named else "Keep one"
        if len(found) > 1:
            rivals = " and ".join(repr(header[at]) for at in found)
            raise InputError(f"{place}: {rivals} could each be the {role}. {hint}.")
        if not found and role in named:
            wanted = repr(named[role]) if named[role] else f"a column for the {role}"
            raise InputError(
                f"{place}: cannot find {wanted} among {list(header)!r:.200}. {hint}, or begin the "
                "file with a header such as input,answer."
            )
    return {role: found[0] for role, found in roles.items() if found}


def _delimited(path: Path, text: str, named: Columns) -> Iterator[Row]:
    def recognise(cells: Sequence[str]) -> int:
        return sum(bool(found) for role, found in _roles(cells, named).items() if role in named)

    records = read_delimited(path, text, recognise)
    for place, header in itertools.islice(records, 1):
        columns = _columns(place, header, named)
        for place, cells in records:
            if len(cells) <= max(columns.values()):
                raise InputError(
                    f"{place}: this row has {len(cells)} cells, and the header {len(header)}. Fill "
                    "in what is missing."
                )
            yield Row(place, {role: cells[at] for role, at in columns.items()})


def _json_lines(path: Path, text: str, named: Columns) -> Iterator[Row]:
    known: dict[tuple[str, ...], dict[str, int]] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line, parse_int=str, parse_float=str)
        except (json.JSONDecodeError, RecursionError) as error:
            record = getattr(error, "msg", "it nests too deeply")
        if not isinstance(record, dict):
            raise InputError(
                f"{place} is not a JSON object ({record!s:.60}). Write each line as in "
                '{"input": "a b", "answer": "c"}.'
            )
        keys = tuple(record)
        if keys not in known:
            known[keys] = _columns(place, keys, named)
        yield Row(place, {role: _cell(place, record[keys[at]]) for role, at in known[keys].items()})


def _cell(place: str, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = " ".join(value)
    if isinstance(value, dict | list | float):  # NaN and Infinity are the only floats left.
        raise InputError(f"{place}: {value!r:.60} is not text, a number or a list of those.")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else value
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError(f"{place}: {text!a:.60} holds half of a character. Retype it.")
    return unicodedata.normalize("NFC", text).strip()
