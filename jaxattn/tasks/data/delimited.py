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

Recognise = Callable[[Sequence[str]], int]  # How many of a row's cells are known names of columns.


def read_delimited(
    path: Path, text: str, recognise: Recognise, strip: bool = True
) -> Iterator[tuple[str, list[str]]]:
    """Yield the header and then each row, with its place. No row is wider than the header."""
    separator, skipped = _find_header(text, recognise)
    lines = (line for line in text[:50_000].splitlines() if line.strip(f"{separator} \t"))
    # A space after each separator of the header is no part of the cells.
    is_spaced = f"{separator} " in next(itertools.islice(lines, skipped, None), "")
    rows = itertools.islice(_records(path, text, separator, strip or is_spaced), skipped, None)
    records = ((at, [x.strip() for x in cells] if strip else cells) for at, cells in rows)
    for place, header in itertools.islice(records, 1):
        yield place, header
        width = max(at for at, name in enumerate(header, 1) if name.strip())
        for place, cells in records:
            if cells == header:
                raise InputError(f"{place}: the header is repeated. Delete this line.")
            if "".join(cells[width:]).strip():
                raise InputError(
                    f"{place}: this row has {len(cells)} cells, and the header {width}. Put "
                    f"quotes around text that holds {separator!r}."
                )
            yield place, cells


def _find_header(text: str, recognise: Recognise) -> tuple[str, int]:
    """The separator under which a header names the most columns, and the rows above that header."""

    def fits(separator: str) -> Iterator[tuple[tuple[int, int, int], str, int]]:
        lines = (csv.reader([line], delimiter=separator) for line in text[:50_000].splitlines())
        filled = (cells for (cells,) in lines if "".join(cells).strip())
        for at, cells in enumerate(itertools.islice(filled, _MOST_TITLE_ROWS)):
            yield (recognise(cells), -at, len(cells)), separator, at

    _, separator, at = max(itertools.chain(*map(fits, _SEPARATORS)), default=((), ",", 0))
    return separator, at


def _records(
    path: Path, text: str, separator: str, is_spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotes.") from None


def plain_name(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
