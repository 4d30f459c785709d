"""How much memory this process may still take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """What is free, within any limit that a container or a cluster job sets."""
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in _limits(root))])


def _limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 1 or 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in memberships):
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # No limit is a missing file, or "max".
                    yield int((root / "sys/fs/cgroup" / controller / group / name).read_text())
