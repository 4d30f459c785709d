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
    """Machines that share a home folder must not run code that was compiled for one another."""
    features = _cpuinfo_line("flags", "Features")
    return f"{platform.machine()}-{hashlib.sha256(features.encode()).hexdigest()[:12]}"


def describe_processor() -> str:
    name = _cpuinfo_line("model name").partition(":")[2].strip()
    return f"{name or platform.processor()} ({processor()})"


def _cpuinfo_line(*starts: str) -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    return next((line for line in lines if line.startswith(starts)), "")


def count_cores() -> int:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cache_folder() -> Path:
    return platformdirs.user_cache_path("jaxattn") / VERSION / processor()


def slurm_gpu_variables() -> list[str]:
    """Those by which Slurm says that it has given this job a GPU. The last two list ids, from 0."""
    none = {"SLURM_GPUS_ON_NODE": "0"}
    return [name for name in SLURM_GPUS if os.environ.get(name, "") not in ("", none.get(name))]
