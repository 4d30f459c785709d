"""What surrounds a command while the library works."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import typer

from jaxattn.errors import Interrupted


@contextmanager
def working() -> Iterator[None]:
    """Keep the user's own prints out of standard output, and end an interrupted run calmly."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        raise typer.Exit(1) from None
