"""The setup that this process computes on, as far as a step's exact bits may depend on it."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from pathlib import Path

from jaxattn.machine import processor
from jaxattn.store.manifest import library_versions


def describe_environment(device: str) -> dict[str, str]:
    """An entry of the manifest's `environments`."""
    environment = library_versions()
    environment["python"] = platform.python_version()
    environment["machine"] = platform.machine()
    environment["processor"] = f"{_processor_name()} ({processor()})"
    environment["device"] = device
    # A flag with a path says where to write, and a run stores no path.
    flags = [flag for flag in os.environ.get("XLA_FLAGS", "").split() if "/" not in flag]
    if flags:
        environment["xla_flags"] = " ".join(flags)
    return environment


def environment_digest() -> str:
    """Where two processes agree in this, the same code gives the same bits."""
    import jax

    devices = jax.local_devices()
    setup = [
        describe_environment(devices[0].device_kind),
        len(devices),
        os.environ.get("PJRT_NPROC"),
        devices[0].client.platform_version,
        jax.config.values.get("jax_disable_most_optimizations"),
    ]
    return hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
