"""The setup that this process computes on, as far as a step's exact bits may depend on it."""

import hashlib
import json
import os
import platform

from jaxattn.runtime.machine import describe_processor
from jaxattn.store.cpu_threads import cpu_threads
from jaxattn.store.manifest import library_versions


def describe_environment(device: str) -> dict[str, str]:
    """An entry of the manifest's `environments`."""
    environment = library_versions()
    environment["python"] = platform.python_version()
    environment["machine"] = platform.machine()
    environment["processor"] = describe_processor()
    environment["device"] = device
    if device == "cpu":
        environment["cpu_threads"] = str(cpu_threads())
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
        devices[0].client.platform_version,
        jax.config.values.get("jax_disable_most_optimizations"),
    ]
    return hashlib.sha256(json.dumps(setup).encode()).hexdigest()[:16]
