"""Progress on standard error: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from jaxattn.runtime.display import printable

_SECONDS_BETWEEN_LINES = 15


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self.console = Console(
            stderr=True, quiet=not enabled, force_jupyter=False, markup=False, highlight=False
        )

    def say(self, message: str) -> None:
        self.console.print(printable(message), soft_wrap=True, emoji=False)

    @contextmanager
    def bar(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a function that any thread can call with the amount that it has just done."""
        progress = Progress(
            TextColumn(title),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("left:"),
            TimeRemainingColumn(),
            console=self.console,
            disable=not (total and self.console.is_terminal),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task_id = progress.add_task(title, total=total)
        said_at = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal said_at
            progress.advance(task_id, amount)
            task = progress.tasks[0]
            if progress.disable and time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                left = task.time_remaining
                estimate = "" if left is None else f", {timedelta(seconds=left)} left"
                self.say(f"{title}: {task.percentage:.0f}%{estimate}")

        with nullcontext() if progress.disable else progress:
            yield advance
