"""Showing text that came from the user's files: escaped, for a terminal or in a notebook."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

_MOST_ROWS = 40
# Control characters other than a tab or a line's end, and the marks that reorder a line.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. JSON text keeps its value."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


class PrintableStream:
    """A stream that passes on only `printable` text."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def html_table(caption: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a caption and a table with a column for each key. A long table loses its middle."""
    import pandas as pd

    heading = f"<p><b>{html.escape(caption)}</b></p>"
    if not rows:
        return heading
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = []
    for row in rows:
        values = [row.get(column) for column in columns]
        cells.append(["" if value is None else str(value) for value in values])
    table = pd.DataFrame(cells, columns=columns)
    return heading + table.to_html(index=False, max_rows=_MOST_ROWS, border=0)


def shapes_table(caption: str, arrays: Mapping[str, Any]) -> str:
    """Return a table of the arrays' names and shapes."""
    import numpy as np  # The quick commands load this module, and not NumPy.

    rows = [{"name": name, "shape": np.shape(array)} for name, array in arrays.items()]
    return html_table(caption, rows)
