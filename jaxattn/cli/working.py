"""What surrounds a command while the library works."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from functools import wraps
from typing import Any

import typer

from jaxattn.errors import Interrupted
from jaxattn.runtime.display import printable


def working() -> AbstractContextManager:
    """Keep the user's own prints out of standard output."""
    return redirect_stdout(sys.stderr)


def interruptible(command: Callable[..., None]) -> Callable[..., None]:
    """End calmly, at once and with status 1 on Ctrl-C or SIGTERM, whatever is under way."""

    @wraps(command)
    def guarded(**arguments: Any) -> None:
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        previous_hook = sys.unraisablehook

        # JAX runs Python code at each garbage collection, and Python drops what is raised there.
        def on_dropped(error: Any) -> None:
            if error.exc_type is KeyboardInterrupt:
                _leave()
            previous_hook(error)

        sys.unraisablehook = on_dropped
        try:
            command(**arguments)
        except Interrupted as interruption:
            print(printable(str(interruption)), file=sys.stderr)
            raise typer.Exit(1) from None
        except KeyboardInterrupt:
            _leave()
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            sys.unraisablehook = previous_hook

    return guarded


def _leave() -> None:
    print("Interrupted. What was saved is intact.", file=sys.stderr, flush=True)
    os._exit(1)  # Python would wait for the threads that are still compiling.
