"""How much memory this process may still take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from rich.filesize import decimal

from jaxattn.errors import InputError
from jaxattn.runtime import cuda

_ULIMITS = {resource.RLIMIT_AS: "vms", resource.RLIMIT_DATA: "data"}  # `ulimit -v` and `-d`.


def available_memory(root: Path = Path("/")) -> int:
    """What is free, within any limit that a container, a cluster job or `ulimit` sets."""
    used = psutil.Process().memory_info()
    left = [limit - used.rss for limit in _limits(root)]
    for kind, field in _ULIMITS.items():
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            left.append(limit - getattr(used, field, used.rss))
    return min([psutil.virtual_memory().available, *left])


def memory_of(device: Any) -> int:
    """What a computation may take: an accelerator's own memory, or the host's."""
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit")
    if not limit:
        return available_memory()
    if "cuda" not in device.client.platform_version:
        return limit
    # JAX's limit is a share of the whole card, whatever other processes hold of it.
    return min(limit, stats.get("pool_bytes", 0) + cuda.unclaimed_bytes(device.local_hardware_id))


def require_memory(what: str, needed: int, available: int, hint: str) -> None:
    if needed > available:
        raise InputError(
            f"{what} needs {decimal(needed)} of memory and {decimal(max(available, 0))} is free. "
            f"{hint}"
        )


def _limits(root: Path) -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 1 or 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, path in (line.split(":", 2) for line in memberships):
        name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
        if name:
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # No limit is a missing file, or "max".
                    yield int((root / "sys/fs/cgroup" / controller / group / name).read_text())
