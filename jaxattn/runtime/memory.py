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
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # By cgroup controller.


def available_memory(root: Path = Path("/")) -> int:
    """Return the free bytes, within any limit that a container, a cluster job or `ulimit` sets."""
    used = psutil.Process().memory_info()
    available = psutil.virtual_memory().available
    for limit in _cgroup_limits(root):
        available = min(available, limit - used.rss)
    for kind, field in _ULIMITS.items():
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            available = min(available, limit - getattr(used, field, used.rss))
    return available


def memory_of(device: Any) -> int:
    """Return the bytes that a computation may take, of an accelerator's memory or the host's."""
    stats = device.memory_stats() or {}
    limit = stats.get("bytes_limit")
    if not limit:
        return available_memory()
    if "cuda" not in device.client.platform_version:
        return limit
    # JAX's limit is a share of the whole card, whatever other processes hold of it.
    held = stats.get("pool_bytes", 0)
    unclaimed = cuda.unclaimed_bytes(device.local_hardware_id)
    return min(limit, held + unclaimed)


def require_memory(what: str, needed: int, available: int, hint: str) -> None:
    """Raise an error that ends with the `hint` if more bytes are `needed` than are `available`."""
    if needed > available:
        raise InputError(
            f"{what} needs {decimal(needed)} of memory and {decimal(max(available, 0))} is free. "
            f"{hint}"
        )


def _cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's control group and those above it, in version 1 or 2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controller, path = membership.split(":", 2)
        if controller not in _LIMIT_FILES:
            continue
        innermost = Path(path.lstrip("/"))
        for group in (innermost, *innermost.parents):
            file = root / "sys/fs/cgroup" / controller / group / _LIMIT_FILES[controller]
            with suppress(OSError, ValueError):  # No limit is a missing file, or "max".
                yield int(file.read_text())
