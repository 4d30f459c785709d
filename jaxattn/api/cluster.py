"""`submit`: a sweep as a Slurm array job, in which each job trains one shard."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from jaxattn.api.sources import SettingsSource, Source, read_source
from jaxattn.api.training import plan
from jaxattn.errors import InputError, Interrupted
from jaxattn.settings.base import Settings, validate
from jaxattn.store.shards import MAX_SHARDS, Shard
from jaxattn.training.budget import require_disk

_USUAL_MOST_JOBS = 64
_MOST_TIMEOUTS = 100
_GRACE_SECONDS = 600
# submitit needs these as it sets them, and two tasks of one job would claim the same shard.
_RESERVED = (
    "array",
    "output",
    "error",
    "open-mode",
    "signal",
    "nodes",
    "ntasks",
    "ntasks-per-node",
)


class _Options(Settings):
    jobs: int | None = Field(default=None, ge=1, le=MAX_SHARDS)
    time: int = Field(default=60, ge=3)  # A job is asked to stop 90 seconds before its limit.


@dataclass(frozen=True)
class Submission:
    """`job` is Slurm's number for the array, and `logs` the folder of its output."""

    job: str
    jobs: int
    members: int
    out: Path
    logs: Path


@dataclass(frozen=True)
class _Job:
    """It holds the settings themselves, so editing their file does not change a queued job."""

    source: Source
    overrides: Mapping[str, Any] | None
    out: Path
    shard: Shard
    tensorboard: bool

    def __call__(self) -> None:
        try:
            plan(self.source, self.overrides, self.out, True, self.shard).run(self.tensorboard)
        except Interrupted:
            # Saved. A job that ends by itself may not be requeued, so leave the ending to Slurm.
            time.sleep(_GRACE_SECONDS)
            raise

    def checkpoint(self) -> Any:
        """What submitit requeues: the same job, which resumes from the folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    *,
    slurm: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
) -> Submission:
    """Queue what `train` would run, and return at once. `out` must be on a shared disk.

    Args:
        slurm: `jobs`, the size of the array; `time`, each job's minutes before it requeues itself;
            and any other long option of `sbatch`, as in `{"partition": "gpu", "gres": "gpu:1"}`.
    """
    flags = {str(key).lstrip("-").replace("_", "-"): value for key, value in (slurm or {}).items()}
    try:
        options = validate(_Options, {k: flags.pop(k) for k in ("jobs", "time") if k in flags})
    except InputError as error:
        raise InputError(
            f"Slurm option {error}. Jobs are counted, and time is in minutes."
        ) from None
    _require_usable(flags)
    submitit = _submitit()

    source = read_source(settings)
    launch = plan(source, overrides, out, progress=False)
    require_disk(launch.cohorts, launch.folder.nearest_existing())
    run, groups = launch.folder.path, len(launch.cohorts)
    if re.search(r"[%\n]", str(run)):
        raise InputError(f"Slurm cannot log beside {run}. Choose a path without % or line breaks.")
    count = min(options.jobs or _USUAL_MOST_JOBS, groups)
    # Beside the run and not in it: submitit hands each job over as a pickle.
    logs = run.with_name(f"{run.name}-slurm")
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(
        time=options.time,
        wckey=None,
        stderr_to_stdout=True,
        array_parallelism=count,
        additional_parameters={"job-name": "jaxattn", "requeue": True} | flags,
    )
    jobs = [_Job(source, overrides, run, Shard(n, count), tensorboard) for n in range(count)]
    try:
        first, *_ = executor.submit_array(jobs)
    except submitit.core.utils.FailedJobError as refusal:
        raise InputError(f"Slurm refused the job: {str(refusal).strip()}") from None
    except OSError as error:
        raise InputError(f"Cannot write to {logs}: {error.strerror}.") from None
    return Submission(first.job_id.partition("_")[0], count, len(launch.members), run, logs)


def _require_usable(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if not re.fullmatch(r"[a-z][a-z-]+", name) or not str(value).isprintable():
            raise InputError(
                f"{name!r} needs to be a long option of sbatch, with a one-line value."
            )
        if name in _RESERVED:
            raise InputError(f"jaxattn sets Slurm's {name} itself. For more machines, raise jobs.")


def _submitit() -> Any:
    try:
        import submitit
    except ImportError:
        raise InputError("Slurm needs the `cluster` extra: pip install submitit.") from None
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "There is no sbatch here. Submit from a Slurm login node, or give each of another "
            "scheduler's jobs a --shard I/N."
        )
    return submitit
