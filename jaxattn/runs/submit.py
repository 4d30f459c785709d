"""`submit`: a sweep as a Slurm array job, in which each job trains one shard."""

import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError
from jaxattn.runs.execute import execute
from jaxattn.runs.sources import SettingsSource, read_source
from jaxattn.runs.train import plan
from jaxattn.runtime.devices import require_allotted_gpu
from jaxattn.runtime.requeueing import NOTICE_SECONDS, saving_before_requeue
from jaxattn.store.shards import Shard
from jaxattn.training.plans.plan import Plan
from jaxattn.training.plans.resources import require_disk
from jaxattn.training.plans.slurm_options import SlurmOptions, read_slurm_options
from jaxattn.training.programs import Programs
from jaxattn.training.sizes import MOST_WIDTH

_USUAL_MOST_JOBS = 64
_MOST_TIMEOUTS = 100
_GPU_WORKING_BYTES = 8 * 2**30  # Half of a small GPU, since the login node cannot see the real one.


@dataclass(frozen=True)
class Submission:
    """A sweep that `submit` has queued.

    Attributes:
        job: Slurm's number for the array job, as `squeue` and `scancel` take it.
        jobs: The number of jobs in the array.
        members: The number of models in the sweep.
        out: The run's folder, which `open_run` can read once the jobs have saved to it.
        logs: The folder that holds the jobs' output.
    """

    job: str
    jobs: int
    members: int
    out: Path
    logs: Path


@dataclass(frozen=True)
class _Job:
    """One job of the array. It holds the settings, so that editing their file cannot change it."""

    make_plan: Callable[[Shard], Plan]
    shard: Shard
    tensorboard: bool
    wandb: bool = False
    wants_gpu: bool = False

    def __call__(self) -> None:
        if self.wants_gpu:
            require_allotted_gpu(was_asked=True)
        with saving_before_requeue():
            planned = self.make_plan(self.shard)
            execute(planned, progress=True, tensorboard=self.tensorboard, wandb=self.wandb)

    def checkpoint(self) -> Any:
        """Tell submitit what to requeue: the same job, which resumes from the run's folder."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def submit(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    *,
    slurm: Mapping[str, Any] | None = None,
    tensorboard: bool = False,
    wandb: bool = False,
) -> Submission:
    """Queue what `train` would run as a Slurm array job, and return at once.

    Each job of the array trains a share of the sweep's members into the same folder. A job that
    runs out of time saves its progress and requeues itself. This needs the `cluster` extra.

    Args:
        settings: The name of a preset, the path of a settings file, a dict or a `Config`.
        overrides: Settings to change, by dotted key, as in `{"train.steps": 500}`.
        out: The run's folder, as for `train`. It must be on a disk that the nodes share.
        slurm: Options for Slurm. `jobs` is the size of the array: by default one job for each group
            of members, or with GPUs as few as hold all members at once, up to 64. `time` is how
            long a job runs before it requeues itself, in minutes or in any form that `sbatch`
            takes: by default 60. Any other key is a long option of `sbatch`, as in
            `{"partition": "gpu", "exclusive": True}`, and is left out if its value is False or
            None.
        tensorboard: Whether the jobs also write logs for TensorBoard.
        wandb: Whether they log each member as a run of Weights & Biases.

    Returns:
        The queued job's number (`job`), the numbers of `jobs` and of `members`, the run's folder
        (`out`), and the folder of the jobs' output (`logs`).

    Raises:
        InputError: If a setting or an option cannot be used, if there is no `sbatch` on this
            machine, or if Slurm refuses the job.

    Example:
        On a login node, this gives each job a GPU for two hours at a time.

        >>> import jaxattn
        >>> slurm = {"gpus": 1, "time": "2:00:00"}
        >>> jaxattn.submit("binding", {"sweep.seed": range(64)}, slurm=slurm)  # doctest: +SKIP
    """
    options = read_slurm_options(slurm)
    require_slurm()
    source = read_source(settings, overrides)
    planned = plan(source, overrides, out)
    make_plan = partial(plan, source, overrides, planned.folder.path)
    return queue(planned, make_plan, options, tensorboard, wandb)


def queue(
    planned: Plan,
    make_plan: Callable[[Shard], Plan],
    options: SlurmOptions,
    tensorboard: bool,
    wandb: bool,
) -> Submission:
    """Queue jobs that each make the plan again for their own shard, and carry it out."""
    import submitit

    require_disk(planned.groups, planned.folder.nearest_existing())
    run = planned.folder.path
    if re.search(r"[%\n]", str(run)):
        raise InputError(f"Slurm cannot log beside {run}. Choose a path without % or line breaks.")
    count = _count_jobs(planned, options)
    # Beside the run and not in it: submitit hands each job over as a pickle.
    logs = run.with_name(f"{run.name}-slurm")
    _make_private(logs)
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_MOST_TIMEOUTS)
    executor.update_parameters(
        job_name=options.name,
        time=options.minutes,
        signal_delay_s=NOTICE_SECONDS,
        wckey=None,
        stderr_to_stdout=True,
        array_parallelism=count,
        additional_parameters=options.flags,
        setup=options.setup,
    )
    jobs = [
        _Job(
            make_plan=make_plan,
            shard=Shard(number, count),
            tensorboard=tensorboard,
            wandb=wandb,
            wants_gpu=options.wants_gpu,
        )
        for number in range(count)
    ]
    try:
        first, *_ = executor.submit_array(jobs)
    except submitit.core.utils.FailedJobError as refusal:
        raise InputError(f"Slurm refused the job: {str(refusal).strip()}") from None
    except OSError as error:
        raise InputError(f"Cannot write to {logs}: {error.strerror}.") from None
    return Submission(
        job=first.job_id.partition("_")[0],
        jobs=count,
        members=len(planned.configs),
        out=run,
        logs=logs,
    )


def _count_jobs(planned: Plan, options: SlurmOptions) -> int:
    """The size of the array. The plan's new groups suit this machine, and not a job's GPU."""
    if not options.wants_gpu:
        return min(options.jobs or _USUAL_MOST_JOBS, len(planned.groups))
    stored_groups = len(planned.stored.groups) if planned.stored else 0
    most_groups = 0
    members: Counter[Programs] = Counter()
    for index, group in enumerate(planned.groups):
        is_settled = index < stored_groups or group.config.train.group_size is not None
        most_groups += 1 if is_settled else len(group.members)
        members[group.programs] += len(group.members)
    if options.jobs:
        return min(options.jobs, most_groups)
    working_bytes = sum(count * programs.working_bytes() for programs, count in members.items())
    gpus = max(members.total() / MOST_WIDTH, working_bytes / _GPU_WORKING_BYTES)
    return min(math.ceil(gpus / options.gpus), most_groups, _USUAL_MOST_JOBS)


def _make_private(folder: Path) -> None:
    """A job runs the pickle that it finds there, so whoever can write there can run code."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if {folder.lstat().st_uid, folder.stat().st_uid} != {os.geteuid()}:
            raise InputError(
                f"{folder} belongs to another user, who could change what your jobs run. Remove "
                "it, or choose another --out."
            )
        folder.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None


def require_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise InputError("Slurm needs the `cluster` extra: pip install submitit.") from None
    if not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError(
            "There is no sbatch here. Submit from a Slurm login node, or give each of another "
            "scheduler's jobs a --shard I/N."
        )
