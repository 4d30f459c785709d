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
    """The file for a program, or None if it is not to be kept."""
    folder = os.environ.get(PROGRAM_CACHE)
    if not name or not folder:
        return None
    hardware = [(one.id, one.device_kind, one.client.platform_version) for one in devices]
    options = sorted(item for item in os.environ.items() if _OPTION.match(item[0]) and item[1])
    key = repr([name, details, hardware, options, _installation()])
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.program")


def load(path: Path | None, devices: Sequence[Any]) -> jax.stages.Compiled | None:
    if path:
        with suppress(Exception):  # An entry that is missing or damaged only costs a compilation.
            parts = pickle.loads(zlib.decompress(path.read_bytes()))
            program = deserialize_and_load(*parts, devices[0].client, devices)  # type: ignore[call-arg]
            os.utime(path)
            return program
    return None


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
    """Store a program if that can be done, and drop those unused longest if the folder is full."""
    with suppress(StorageError, OSError, ValueError, RuntimeError, pickle.PicklingError):
        with atomically(path) as scratch:
            scratch.write_bytes(zlib.compress(pickle.dumps(serialize(program)), level=1))
        entries = {one: one.stat() for one in path.parent.glob("*.program")}
        room = MOST_CACHE_BYTES
        for one in sorted(entries, key=lambda one: -entries[one].st_mtime):
            room = room - entries[one].st_size
            if room < 0:
                one.unlink()


@cache
def _installation() -> tuple[str, ...]:
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    return hashlib.sha256(source).hexdigest(), processor(), *map(metadata.version, _LIBRARIES)
