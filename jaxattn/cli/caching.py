"""Keeping compiled programs between commands. The library itself never changes a JAX setting."""

import hashlib
import os
import platform
import sys
import warnings
from pathlib import Path

import platformdirs

_MOST_BYTES = 2**30


def keep_compilations() -> None:
    """Unless the user has set up JAX's cache, or JAX has read its settings already."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and "jax" not in sys.modules:
        folder = platformdirs.user_cache_path("jaxattn") / _processor()
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MOST_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
        # A cache that is full, read-only or damaged only costs a compilation.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _processor() -> str:
    """Machines that share a home folder must not run code that was compiled for one another."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:12]}"
