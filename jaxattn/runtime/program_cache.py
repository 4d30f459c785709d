"""Compiled programs, kept by name between processes in the folder `JAXATTN_PROGRAM_CACHE`.

JAX's own cache finds a program by its traced text, and tracing takes seconds. A name holds only
while the code is as installed, so the user's own code has none. The command turns this cache on.
The library leaves it off, since a script may have patched anything.
"""

import hashlib
import os
import pickle
import re
import threading
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from jaxattn.errors import StorageError
from jaxattn.runtime.files import atomically
from jaxattn.runtime.machine import MOST_CACHE_BYTES, PROGRAM_CACHE, processor

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")
_THREAD = threading.local()
_OPTION = re.compile(r"XLA_FLAGS|LIBTPU_INIT_ARGS|JAX_(?!PLATFORMS|.*CACHE)")


def entry(name: str | None, devices: Sequence[Any], *details: Any) -> Path | None:
    """Return the file for a program, or None if it is not to be kept."""
    folder = os.environ.get(PROGRAM_CACHE)
    if not name or not folder:
        return None
    hardware = [
        (device.id, device.device_kind, device.client.platform_version) for device in devices
    ]
    options = [
        (variable, value)
        for variable, value in sorted(os.environ.items())
        if _OPTION.match(variable) and value
    ]
    key = repr([name, details, hardware, options, _installation()])
    digest = hashlib.sha256(key.encode()).hexdigest()
    return Path(folder, f"{digest}.program")


def load(path: Path | None, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    """Return the program that is kept at `path`, or None if there is none that can be read."""
    if not path:
        return None
    try:
        parts = pickle.loads(zlib.decompress(path.read_bytes()))
        program = deserialize_and_load(*parts, devices[0].client, devices)  # type: ignore[call-arg]
        os.utime(path)
    except Exception:  # An entry that is missing or damaged only costs a compilation.
        return None
    return program


def compile(
    lowered: jax.stages.Lowered, options: dict[str, Any], path: Path | None
) -> jax.stages.Compiled:
    """Compile a program, and keep it at `path` if there is one."""
    if not path:
        return lowered.compile(options)
    _listen()
    _THREAD.has_loaded = False
    program = lowered.compile(options)
    # A CPU program that JAX has loaded from its own cache would be saved without its machine code.
    if not _THREAD.has_loaded:
        _keep(path, program)
    return program


@cache
def _listen() -> None:
    def on_event(event: str, **_: Any) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            _THREAD.has_loaded = True

    jax.monitoring.register_event_listener(on_event)


def _keep(path: Path, program: jax.stages.Compiled) -> None:
    """Store a program, if that can be done."""
    with suppress(StorageError, OSError, ValueError, RuntimeError, pickle.PicklingError):
        with atomically(path) as scratch:
            pickled = pickle.dumps(serialize(program))
            scratch.write_bytes(zlib.compress(pickled, level=1))
        _evict(path.parent)


def _evict(folder: Path) -> None:
    """Drop the programs that were least recently used, until the rest fit."""
    stats = {file: file.stat() for file in folder.glob("*.program")}
    newest_first = sorted(stats, key=lambda file: stats[file].st_mtime, reverse=True)
    total_bytes = 0
    for file in newest_first:
        total_bytes += stats[file].st_size
        if total_bytes > MOST_CACHE_BYTES:
            file.unlink()


@cache
def _installation() -> tuple[str, ...]:
    package = Path(__file__).parents[1]
    source = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        source.update(file.read_bytes())
    versions = [metadata.version(library) for library in _LIBRARIES]
    return source.hexdigest(), processor(), *versions
