"""Unloading the programs that were used longest ago, before a process has too many.

On a CPU, each kernel of a compiled program takes memory maps of its own, and Linux limits their
number. The default limit is reached by about thirty shapes of model, and XLA then crashes.
"""

import gc
import threading
import time
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

_MOST_SHARE = 0.75  # The rest is for programs that are being compiled.


class Program(Protocol):
    def unload(self) -> None: ...


_LAST_USED: WeakKeyDictionary[Program, float] = WeakKeyDictionary()
_LOCK = threading.Lock()


def note_use(program: Program) -> None:
    with _LOCK:
        _LAST_USED[program] = time.monotonic()


def make_room() -> None:
    """If few memory maps are left, unload the half of the programs that was used longest ago."""
    with _LOCK:
        if share_of_maps() < _MOST_SHARE:
            return
        by_age = sorted(_LAST_USED, key=_LAST_USED.__getitem__)
        for program in by_age[: len(by_age) // 2]:
            program.unload()
            del _LAST_USED[program]
        gc.collect()


def share_of_maps() -> float:
    """The share of its memory maps that this process has used, or 0 where there is no limit."""
    try:
        most = int(Path("/proc/sys/vm/max_map_count").read_text())
        return Path("/proc/self/maps").read_bytes().count(b"\n") / most
    except OSError:
        return 0.0
