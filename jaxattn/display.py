"""Tables for a notebook. All text in them is escaped."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MOST_ROWS = 40


def html_table(caption: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a caption and a table with a column for each key. A long table loses its middle."""
    import pandas as pd

    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [["" if row.get(key) is None else str(row[key]) for key in columns] for row in rows]
    table = pd.DataFrame(cells, columns=columns).to_html(index=False, max_rows=_MOST_ROWS, border=0)
    return f"<p><b>{html.escape(caption)}</b></p>{table if rows else ''}"


def shapes_table(caption: str, arrays: Mapping[str, Any]) -> str:
    """Return a table of the arrays' names and shapes."""
    return html_table(caption, [{"name": name, "shape": np.shape(arrays[name])} for name in arrays])
