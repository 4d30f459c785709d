"""How the terminal's tables are printed, and what they have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from jaxattn.runtime.display import printable
from jaxattn.settings.phases import CLEARANCE

MOST_HEADS = 12
MOST_COLUMNS = 6
WHAT_IS_CLEAR = (
    f"A head stands clear if it is {CLEARANCE:g} standard deviations more positional, or more "
    "symbolic, than it is with its query and key weights shuffled."
)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], lines: bool = False) -> None:
    """Print a table. With `lines`, a rule parts each row from the next."""
    # Cells hold the user's own names, and standard output lets no escape code through.
    console = Console(markup=False, emoji=False, highlight=False, color_system=None)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_lines=lines)
    for column in columns:
        table.add_column(printable(column), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console.print(table)
