"""Keeping a run's number of CPU threads, whatever cores a later process has.

XLA splits long sums among its threads, so their number decides the last bits. It takes one for each
core, and the number can only be chosen before JAX first computes. One number for all machines would
be slow: on two cores, four threads take half as long again as two.
"""

import os
from collections.abc import Mapping, Sequence

from jaxattn.runtime.machine import count_cores, describe_processor

_VARIABLE = "PJRT_NPROC"
_FEWEST = 2  # A lone thread multiplies matrices by another method.
_MOST = 1024  # A damaged run.json must not start threads without end.
_started_with: int | None = None


def cpu_threads() -> int:
    """How many threads XLA has in this process, or would have if it started now."""
    asked = os.environ.get(_VARIABLE) or os.environ.get("NPROC", "")
    if asked.isdecimal():
        return int(asked)
    return _started_with or count_cores()


def keep_cpu_threads(environments: Sequence[Mapping[str, str]]) -> None:
    """Start JAX with the threads that trained a run on this processor, unless it is too late."""
    import jax
    from jax._src.xla_bridge import backends_are_initialized

    global _started_with
    if backends_are_initialized() or os.environ.keys() & {_VARIABLE, "NPROC"}:
        return
    wanted = _threads_for(environments)
    if wanted == count_cores():
        return
    os.environ[_VARIABLE] = str(wanted)
    try:
        jax.local_devices()
    finally:
        del os.environ[_VARIABLE]  # Or Slurm would hand it on to jobs with other cores.
    _started_with = wanted


def _threads_for(environments: Sequence[Mapping[str, str]]) -> int:
    processor = describe_processor()
    for environment in reversed(environments):
        recorded = environment.get("cpu_threads", "")
        if environment.get("processor") == processor and recorded.isdecimal():
            return min(int(recorded), _MOST)
    if environments:
        return count_cores()
    return max(count_cores(), _FEWEST)
