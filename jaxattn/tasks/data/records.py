"""The one reader of files that hold rows, for training data and prompts alike.

Text goes through the standard library's parsers, which keep each cell as it was written and know
its line. Those of pandas round long numbers, and drop quotes and cells without a word.
"""

import ast
import gzip
import io
import json
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, extra
from jaxattn.runtime.paths import read_bytes
from jaxattn.tasks.data.delimited import Recognise, delimited_rows
from jaxattn.tasks.data.lines import templated_rows

MOST_BYTES = 100_000_000  # After decompressing.
_DELIMITED = (".csv", ".tsv", ".tab", ".psv")
_JSON = (".json", ".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_UNREAD = (".xlsx", ".xls", ".ods", ".arrow", ".feather", ".pkl", ".pt", ".zip", ".bz2", ".xz")
BY_ENDING = (*_DELIMITED, *_JSON, *_PARQUET, *_UNREAD)  # The endings that say a format.
_USUAL_LISTS = ("prompts", "data", "examples", "rows")
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++(?:\.\d*+)?(?:e[-+]?\d++)?"""
_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})(?:,\s*+|\s++|(?=\])))*+\]")
# Numbers stay text, so that they keep their digits.
_DECODER = json.JSONDecoder(parse_int=sys.intern, parse_float=str)

Rows = Iterator[tuple[int, Any]]  # Each row after its number.


@dataclass(frozen=True)
class Layout:
    """What the caller knows of a file.

    Attributes:
        recognise: How many of a row's cells are names of columns that the caller looks for.
        columns: The names of the columns, if the file has no header.
        line: The shape of each line, as in `{input}={answer}`, if the file is plain text.
    """

    recognise: Recognise
    columns: Sequence[str] | None = None
    line: str | None = None


@dataclass(frozen=True)
class Records:
    """A file's rows, each a dict by column, or whatever else a JSON list holds.

    Attributes:
        unit: Whether the rows' numbers count each `line` of the file or each `row`.
        count: The last of those numbers, or a little more.
        has_header: Whether the columns' names come from a row that might instead be data.
    """

    rows: Rows
    unit: str
    count: int
    has_header: bool = False


class Text:
    """A file's text, decompressed. It is decoded a line at a time, to save memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = read_bytes(path, MOST_BYTES)
        if path.suffix.lower() == ".gz":
            self._content = _decompressed(path, self._content)
        self.most_lines = 1 + max(self._content.count(b"\n"), self._content.count(b"\r"))

    def __iter__(self) -> Iterator[str]:
        encoding = json.detect_encoding(self._content)
        lines = io.TextIOWrapper(io.BytesIO(self._content), encoding, errors="surrogateescape")
        try:
            for number, line in enumerate(lines, 1):
                if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
                    raise InputError(
                        f"{self.path}, line {number}: not UTF-8 or UTF-16 text. Save it as UTF-8."
                    )
                yield line
        except UnicodeDecodeError:
            raise InputError(f"{self.path} is not UTF-8 or UTF-16. Save it as UTF-8.") from None

    def first_filled(self, count: int) -> list[str]:
        """Return the first few lines that are not blank, without their ends."""
        return [line.rstrip("\n") for line in islice(filter(str.strip, self), count)]


def format_of(path: Path) -> str:
    """Return the ending that says a file's format, such as `.csv` for `a.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, layout: Layout) -> Records:
    """Read a file in the format that its ending says, or else as JSON or as separated cells."""
    suffix = format_of(path)
    if suffix in _UNREAD:
        raise InputError(f"Cannot read {path}. Save a spreadsheet as CSV, and unpack an archive.")
    if suffix in _PARQUET:
        return _parquet(path)
    text = Text(path)
    if layout.line:
        return Records(templated_rows(path, text, layout.line), "line", text.most_lines)
    start = "".join(text.first_filled(2))
    if suffix in _JSON or (suffix not in _DELIMITED and re.match(r'\s*(\[\s*)?\{\s*"', start)):
        return _json(text, layout.recognise)
    rows = delimited_rows(path, text, layout.recognise, layout.columns)
    return Records(rows, "line", text.most_lines, has_header=not layout.columns)


def as_list(cell: str) -> list[str] | None:
    """Return the items of a cell that holds a list as Python, NumPy or JSON writes one."""
    if cell[:1] == "(" and cell[-1] == ")" and "," in cell:
        cell = f"[{cell[1:-1]}]"
    cell = re.sub(r"\bnp\.\w+\(([^()]*)\)", r"\1", cell)
    if not _LIST.fullmatch(cell):
        return None
    try:
        return [_item(item) for item in re.findall(_ITEM, cell)]
    except (SyntaxError, ValueError):
        return None


def _item(written: str) -> str:
    if written[0] not in "'\"":
        return written
    return ast.literal_eval(written) if "\\" in written else written[1:-1]


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} unpacks to over {MOST_BYTES:,} bytes. Keep fewer rows or columns.")


def _decompressed(path: Path, content: bytes) -> bytes:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is no whole gzip file ({error}). Fetch it again.") from None
    if len(content) > MOST_BYTES:
        raise _too_large(path)
    return content


def _parquet(path: Path) -> Records:
    arrow = extra("pyarrow", "parquet")
    parquet = extra("pyarrow.parquet", "parquet")
    try:
        file = parquet.ParquetFile(io.BytesIO(read_bytes(path, MOST_BYTES)))
        size = 0
        batches = []
        for batch in file.iter_batches(1024):
            size += batch.nbytes
            if size > MOST_BYTES:
                raise _too_large(path)
            batches.append(batch)
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is no whole Parquet file ({error}). Fetch it again.") from None
    rows = (row for batch in batches for row in batch.to_pylist())
    return Records(enumerate(rows, 1), "row", file.metadata.num_rows)


def _json(text: Text, recognise: Recognise) -> Records:
    """The ending cannot tell one document from JSON Lines, since each is saved as either."""
    first_lines = text.first_filled(2)
    if not first_lines or (len(first_lines) == 2 and _is_json(first_lines[0])):
        return Records(_json_lines(text), "line", text.most_lines)
    document = _decoded(text.path, "".join(text), first_line=1)
    rows = deque(rows_in(document, recognise))
    taken = (rows.popleft() for _ in range(len(rows)))  # So that each is freed once it is read.
    return Records(enumerate(taken, 1), "row", len(rows))


def _is_json(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def _json_lines(text: Text) -> Rows:
    for number, line in enumerate(text, 1):
        if line.strip():
            yield number, _decoded(text.path, line.rstrip(), first_line=number)


def _decoded(path: Path, text: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(f"{path}, line {line} is not JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(f"{path}, line {first_line}: the JSON nests too deeply.") from None


def rows_in(document: Any, recognise: Recognise) -> list[Any]:
    """Find the rows of a JSON or YAML document, however it was laid out."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if _is_list(document.get("columns")) and _holds_only(list, document.get("data")):
        names = list(map(str, document["columns"]))
        return [dict(zip(names, row, strict=False)) for row in document["data"]]
    lists = {key: rows for key, rows in document.items() if _holds_only(dict, rows)}
    if len(lists) > 1 and lists.keys() & {"train", "test"}:
        splits = {key: "train" if key in _USUAL_LISTS else key for key in lists}
        return [{**row, "split": splits[key]} for key, rows in lists.items() for row in rows]
    columns = {key: cells for key, cells in document.items() if _is_list(cells)}
    are_alike = len({len(cells) for cells in columns.values()}) == 1
    known = recognise(list(document))
    if are_alike and not lists and 0 < known == recognise(list(columns)):
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    for key in _USUAL_LISTS:
        if key in columns:
            return document[key]
    if not known and len(lists) == 1:
        return next(iter(lists.values()))
    if not _holds_only(dict, values):
        return [document]
    if known:  # A dict for each column, as pandas writes by default.
        return [{name: cells.get(row) for name, cells in document.items()} for row in values[0]]
    return values


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _holds_only(kind: type, value: Any) -> bool:
    return _is_list(value) and bool(value) and all(isinstance(item, kind) for item in value)
