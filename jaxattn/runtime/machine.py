"""What belongs to one machine: its processor, its caches, and what its scheduler has given it."""

import hashlib
import os
import platform
from pathlib import Path

import platformdirs

from jaxattn.version import VERSION

PROGRAM_CACHE = "JAXATTN_PROGRAM_CACHE"
MOST_CACHE_BYTES = 2**30
SLURM_GPUS = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")


def processor() -> str:
    """Return a key for this kind of processor.

    Machines that share a home folder must not run code that was compiled for one another.
    """
    features = _cpuinfo_line("flags", "Features")
    digest = hashlib.sha256(features.encode()).hexdigest()
    return f"{platform.machine()}-{digest[:12]}"


def describe_processor() -> str:
    """Return the processor's model name, followed by its key."""
    name = _cpuinfo_line("model name").partition(":")[2].strip()
    return f"{name or platform.processor()} ({processor()})"


def _cpuinfo_line(*starts: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return ""
    for line in lines:
        if line.startswith(starts):
            return line
    return ""


def count_cores() -> int:
    """Count the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_folder() -> Path:
    """Return the user's cache folder for this release on this kind of processor."""
    return platformdirs.user_cache_path("jaxattn") / VERSION / processor()


def slurm_gpu_variables() -> list[str]:
    """Return the environment variables by which Slurm says that it has given this job a GPU."""
    names = []
    for name in SLURM_GPUS:
        value = os.environ.get(name)
        if name == "SLURM_GPUS_ON_NODE" and value == "0":
            continue  # This one is a count. In the others, 0 is the id of a GPU.
        if value:
            names.append(name)
    return names
