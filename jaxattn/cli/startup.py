"""What the command sets up before JAX loads. The library leaves these settings alone."""

import atexit
import gc
import os
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from jaxattn.runtime.machine import MOST_CACHE_BYTES, PROGRAM_CACHE, cache_folder


def start_up() -> None:
    """Keep compiled programs between commands, unless JAX has read its settings already."""
    if "jax" in sys.modules:
        return
    gc.set_threshold(100_000)  # By default, collecting takes a tenth of importing and tracing.
    atexit.register(gc.freeze)  # And the last collection most of a second.
    # NumPy's unused threads would otherwise spin for a while, on cores that training needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    # Otherwise every command would take three quarters of a GPU, and leave none to the next.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _set_up_caches()


def _set_up_caches() -> None:
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder()))
    is_local = bool(folder) and "://" not in folder
    if is_local and "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        # A folder of our own, since keeping to the limit would delete other programs' entries.
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(Path(folder, "jax"))
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(MOST_CACHE_BYTES)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    # A cache that is full, read-only or damaged only costs a compilation.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    is_on = os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "1").lower() not in ("0", "false")
    if is_on and is_local:
        os.environ.setdefault(PROGRAM_CACHE, str(Path(folder, "programs")))


def leave_room_for_training(run: Path, always: bool = False) -> None:
    """Compute on the CPU while `run` is trained on a TPU, which admits only one process."""
    from jaxattn.runtime.paths import local_path
    from jaxattn.store import writers

    if "jax" in sys.modules or os.environ.get("JAX_PLATFORMS") or not find_spec("libtpu"):
        return
    if always or writers(local_path(run)):
        os.environ["JAX_PLATFORMS"] = "cpu"
        print("Computing on the CPU, to leave the TPU to training.", file=sys.stderr)
