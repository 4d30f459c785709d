"""Reading CSV and its relatives as people save them: any usual separator, under a title or not."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from jaxattn.errors import InputError

_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 10
_SAMPLED_LINES = 100
_SEARCHED_CHARACTERS = 50_000  # Of a line that may be the header.
_OWN_SPACE = "\ue000"  # It stands in for a space that the csv module would skip.

Cells = Iterator[tuple[int, list[str]]]  # Each row's, after the number of its line.
Recognise = Callable[[Sequence[str]], int]  # How many of a row's cells are known names of columns.


def delimited_rows(
    path: Path, text: Iterable[str], recognise: Recognise, columns: Sequence[str] | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row after its line's number. Without `columns`, the file has a header."""
    filled = ((at, line) for at, line in enumerate(text, 1) if line.strip(f"{_SEPARATORS} \n"))
    numbered = {at: line[:_SEARCHED_CHARACTERS] for at, line in islice(filled, _SAMPLED_LINES)}
    sample = list(numbered.values())
    if not sample:
        return
    separator = _commonest_separator(sample, path, len(columns or ()))
    title_rows = 0
    if not columns:
        separator, title_rows = _find_header(sample, recognise, separator)
    start = list(numbered)[title_rows]
    first_line = sample[title_rows]
    header = _cells(first_line, separator)
    names = _distinct([name.strip() for name in columns or header])
    width = max(number for number, name in enumerate(names, 1) if name)
    # Some writers leave out the empty cells at the end of a row.
    needed = max([number for number, name in enumerate(names, 1) if recognise([name])], default=0)

    def is_row(cells: Sequence[str]) -> bool:
        return len(cells) >= max(needed or width, 2) and _is_blank(cells[width:])

    if width > 1 and _has_plain_quotes(
        path, _split_plainly(text, start, separator), separator, is_row
    ):
        rows = _split_plainly(text, start, separator)
    else:
        # A space after each separator of the first line is no part of the cells.
        rows = _split_quoted(path, text, start, separator, is_spaced=f"{separator} " in first_line)

    if not columns or _is_header(header, columns, recognise):
        _, header = next(rows)
    else:
        header = []
    for line, cells in rows:
        if cells == header:
            raise InputError(f"{path}, line {line}: the header is repeated. Delete this line.")
        if len(cells) < needed or (len(cells) > width and not _is_blank(cells[width:])):
            raise _wrong_width(f"{path}, line {line}", cells, width, separator, bool(columns))
        yield line, dict(zip(names, cells, strict=False))


def _wrong_width(
    place: str, cells: Sequence[str], width: int, separator: str, is_named: bool
) -> InputError:
    mend = f"Put quotes around text that holds {separator!r}"
    if len(cells) < width:
        mend = "Fill in what is missing"
    if is_named:
        mend += ", or name every column"
    owner = "task.columns" if is_named else "the header"
    return InputError(f"{place}: this row has {len(cells)} cells, and {owner} {width}. {mend}.")


def _is_header(cells: Sequence[str], columns: Sequence[str], recognise: Recognise) -> bool:
    """Columns may be named anew although the file has a header."""
    is_equal = list(map(plain_name, cells)) == list(map(plain_name, columns))
    return is_equal or recognise(cells) >= 2


def _distinct(names: Sequence[str]) -> list[str]:
    """A repeated name gains a space, so that it keeps its cells and still means the same."""
    distinct: list[str] = []
    for name in names:
        while name and name in distinct:
            name += " "
        distinct.append(name)
    return distinct


def _cells(line: str, separator: str) -> list[str]:
    (cells,) = csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True)
    return cells


def _commonest_separator(lines: Sequence[str], path: Path, columns: int) -> str:
    """Return the one that cuts the most lines alike: into so many `columns`, if those are known."""

    def fit(separator: str) -> tuple[int, int, bool]:
        widths = Counter(len(_cells(line, separator)) for line in lines)
        del widths[1]
        is_named_by_ending = separator == "," and ".csv" in path.name.lower()
        return widths[columns], max(widths.values(), default=0), is_named_by_ending

    if not any(separator in lines[0] for separator in _SEPARATORS):
        return "\t"  # A single column may hold any other.
    return max(_SEPARATORS, key=fit)


def _find_header(lines: Sequence[str], recognise: Recognise, usual: str) -> tuple[str, int]:
    """Return the separator under which a header names the most columns, and the rows above it."""
    candidates = []
    for separator in _SEPARATORS:
        for title_rows, line in enumerate(lines[:_MOST_TITLE_ROWS]):
            cells = _cells(line, separator)
            known = recognise(cells)
            score = (known, -title_rows, len(cells) if known else 0, separator == usual)
            candidates.append((score, separator, title_rows))
    _, separator, title_rows = max(candidates)
    return separator, title_rows


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _has_plain_quotes(
    path: Path, lines: Cells, separator: str, is_row: Callable[[Sequence[str]], bool]
) -> bool:
    """Whether quotes are only characters: each line is a whole row, and some quote does not pair.

    Published tables are often written so, above all with tabs.
    """
    stray_line = None
    for line, cells in lines:
        if not is_row(cells):
            return False
        if stray_line is None and '"' in "".join(cells) and any(map(_opens_a_stray_quote, cells)):
            stray_line = line
    if stray_line is None:
        return False
    if separator != "\t":
        raise InputError(
            f"{path}, line {stray_line}: a quote begins a cell and does not end it. Check its "
            'quotes, as in "say ""a""", or save the table with tabs or as JSON Lines.'
        )
    return True


def _opens_a_stray_quote(cell: str) -> bool:
    return cell.startswith('"') and not re.fullmatch(r'"(?:[^"]|"")*+"', cell)


def _split_plainly(text: Iterable[str], start: int, separator: str) -> Cells:
    for number, line in enumerate(islice(text, start - 1, None), start):
        if line.strip(f"{separator} \n"):
            yield number, line.rstrip("\n").split(separator)


def _split_quoted(
    path: Path, text: Iterable[str], start: int, separator: str, is_spaced: bool
) -> Cells:
    text = islice(text, start - 1, None)
    if is_spaced:
        second_space = re.compile(rf'(?<={re.escape(separator)} ) (?=[^\s"])')
        text = (second_space.sub(_OWN_SPACE, line) for line in text)
    reader = csv.reader(text, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = start
    try:
        for cells in reader:
            if is_spaced:
                cells = [cell.replace(_OWN_SPACE, " ") for cell in cells]
            if not _is_blank(cells):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check its quotes.") from None


def plain_name(name: str) -> str:
    """Return a column's name in one spelling, whatever its letter case and spacing."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
