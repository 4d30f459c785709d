"""Reading CSV and its relatives as people save them: any usual separator, under a title or not."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from jaxattn.errors import InputError

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 10
_SEARCHED_CHARACTERS = 50_000  # For the header.

Recognise = Callable[[Sequence[str]], int]  # How many of a row's cells are known names of columns.


def read_delimited(
    path: Path, text: str, recognise: Recognise, strip: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Yield the header and then each row, with its place. No row is wider than the header."""
    first_lines = text[:_SEARCHED_CHARACTERS].splitlines()
    separator, title_rows = _find_header(first_lines, recognise)
    filled_lines = [line for line in first_lines if line.strip(f"{separator} \t")]
    header_line = filled_lines[title_rows] if title_rows < len(filled_lines) else ""
    # A space after each separator of the header is no part of the cells.
    is_spaced = f"{separator} " in header_line
    records = _records(path, text, separator, skip_spaces=strip or is_spaced)

    header = None
    for place, cells in itertools.islice(records, title_rows, None):
        if strip:
            cells = [cell.strip() for cell in cells]
        if header is None:
            header = cells
            width = max(number for number, name in enumerate(header, 1) if name.strip())
        elif cells == header:
            raise InputError(f"{place}: the header is repeated. Delete this line.")
        elif not _is_blank(cells[width:]):
            raise InputError(
                f"{place}: this row has {len(cells)} cells, and the header {width}. Put "
                f"quotes around text that holds {separator!r}."
            )
        yield place, cells


def _find_header(lines: Sequence[str], recognise: Recognise) -> tuple[str, int]:
    """Return the separator under which a header names the most columns, and the rows above it."""
    candidates = []
    for separator in _SEPARATORS:
        title_rows = 0
        for line in lines:
            (cells,) = csv.reader([line], delimiter=separator)
            if _is_blank(cells):
                continue
            score = (recognise(cells), -title_rows, len(cells))
            candidates.append((score, separator, title_rows))
            title_rows += 1
            if title_rows == _MOST_TITLE_ROWS:
                break
    if not candidates:
        return ",", 0
    _, separator, title_rows = max(candidates)
    return separator, title_rows


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _records(
    path: Path, text: str, separator: str, skip_spaces: bool
) -> Iterator[tuple[str, list[str]]]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=skip_spaces, strict=True)
    line = 1
    try:
        for cells in reader:
            if not _is_blank(cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotes.") from None


def plain_name(name: str) -> str:
    """Return a column's name in one spelling, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
