"""Stopping a Slurm job in the right order: save, and only then go back to the queue."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jaxattn.errors import Interrupted

NOTICE_SECONDS = 90  # Slurm sends submitit's signal at least this long before the time limit.
_SECONDS_TO_SAVE = NOTICE_SECONDS - 10  # A job that reaches its limit is not requeued at all.
_SECONDS_TO_BE_KILLED = 600


@contextmanager
def saving_before_requeue() -> Iterator[None]:
    """Hold submitit's signal back until training has stopped and saved.

    submitit requeues as soon as it is signalled. Slurm then ends the job, and leaves it only the
    cluster's `KillWait` to save in.
    """
    from submitit import JobEnvironment

    notice = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    previous = {number: signal.getsignal(number) for number in (notice, signal.SIGALRM)}
    deadline: float | None = None

    def restore() -> None:
        signal.alarm(0)
        for number, handler in previous.items():
            signal.signal(number, handler)

    def requeue() -> None:
        restore()
        signal.raise_signal(notice)

    def ask_to_stop(*_: Any) -> None:
        nonlocal deadline
        if deadline is None:
            deadline = time.monotonic() + _SECONDS_TO_SAVE
        if time.monotonic() >= deadline:
            requeue()
            return
        # Training takes SIGTERM as a request to save. Before it begins, and once it has been asked,
        # submitit ignores that signal, so it is sent again until the job has stopped.
        signal.raise_signal(signal.SIGTERM)
        signal.alarm(1)

    for number in previous:
        signal.signal(number, ask_to_stop)
    try:
        yield
    except Interrupted:
        print("Stopped and saved.", file=sys.stderr, flush=True)
        if deadline is None:
            # Pre-empted. A job that ends by itself may not be requeued, so Slurm has to end it.
            restore()
            time.sleep(_SECONDS_TO_BE_KILLED)
        else:
            requeue()
        raise
    finally:
        restore()
