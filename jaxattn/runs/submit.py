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

from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.runs.execute import execute
from jaxattn.runs.sources import SettingsSource, read_source
from jaxattn.runs.train import plan
from jaxattn.runtime.devices import require_allotted_gpu
from jaxattn.runtime.machine import cache_folder
from jaxattn.runtime.requeueing import NOTICE_SECONDS, saving_before_requeue
from jaxattn.settings.base import Settings, validate
from jaxattn.store.shards import MAX_SHARDS, Shard
from jaxattn.training.plans.plan import Plan
from jaxattn.training.plans.resources import require_disk
from jaxattn.training.programs import Programs
from jaxattn.training.sizes import MOST_WIDTH

_USUAL_MOST_JOBS = 64
_MOST_TIMEOUTS = 100
_GPU_WORKING_BYTES = 8 * 2**30  # Half of a small GPU, since the login node cannot see the real one.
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
# With these, sbatch does not queue the script, or does not print the job's number as usual.
_UNUSABLE = ("help", "parsable", "quiet", "test-only", "usage", "version", "wrap")
# Left bare, such an option takes the script's next line for its value. These are the usual ones.
_NEED_A_VALUE = [
    "account",
    "chdir",
    "comment",
    "constraint",
    "cpus-per-task",
    "dependency",
    "exclude",
    "export",
    "gpus",
    "gpus-per-node",
    "gres",
    "job-name",
    "mail-type",
    "mail-user",
    "mem",
    "mem-per-cpu",
    "mem-per-gpu",
    "nodelist",
    "partition",
    "qos",
    "reservation",
    "wckey",
]
_CLOCK = re.compile(r"(?:(\d{1,9})-)?(\d{1,9}(?::\d{1,9}){0,2})")


class _Options(Settings):
    jobs: int | None = Field(default=None, ge=1, le=MAX_SHARDS)
    time: int = Field(default=60, ge=3)  # Longer than the notice that a job is given.


@dataclass(frozen=True)
class SlurmOptions:
    """The array's size if one was asked for, each job's minutes and name, and the other options."""

    jobs: int | None
    minutes: int
    name: str
    flags: Mapping[str, str | bool]

    @property
    def gpus(self) -> int:
        """How many GPUs each job asks for, as with `gpus=1` or `gres=gpu:a100:2`."""
        asked = [str(value) for name, value in self.flags.items() if name.startswith("gpus")]
        asked += re.findall(r"\bgpu\b[^,]*", str(self.flags.get("gres", "")))
        counts = [one.rpartition(":")[2] for one in asked]
        return max((int(count) if count.isdecimal() else 1 for count in counts), default=0)

    @property
    def wants_gpu(self) -> bool:
        return self.gpus > 0

    @property
    def setup(self) -> list[str]:
        """Commands that undo what sbatch passes on from this shell, and suits only this machine."""
        lines = []
        if self.wants_gpu and os.environ.get("JAX_PLATFORMS") == "cpu":
            lines.append("unset JAX_PLATFORMS")
        if os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(cache_folder()):
            lines.append("unset JAX_COMPILATION_CACHE_DIR")  # It is named for this processor.
        return lines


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


def read_slurm_options(slurm: Mapping[str, Any] | None) -> SlurmOptions:
    """Check the `slurm` argument of `submit`, and fill in its defaults. This needs no sbatch."""
    if slurm is not None and not isinstance(slurm, Mapping):
        raise InputError(
            "slurm must be a mapping of options, as in {'partition': 'gpu', 'time': 60}, "
            f"not {slurm!r:.80}."
        )
    given = {str(key).lstrip("-").replace("_", "-"): value for key, value in (slurm or {}).items()}
    taken = {key: given.pop(key, None) for key in ("jobs", "time")}
    own = {key: value for key, value in taken.items() if value is not None}
    if "time" in own:
        own["time"] = _minutes(own["time"])
    try:
        options = validate(_Options, own)
    except InputError as error:
        raise InputError(
            f"Slurm option {error}. Jobs are counted, and time is in minutes, or M:S, H:M:S, D-H, "
            "D-H:M or D-H:M:S."
        ) from None

    flags = {name: _flag(name, value) for name, value in given.items()}
    if flags.get("requeue") and flags.get("no-requeue"):
        raise InputError("Slurm's requeue and no-requeue contradict each other. Drop one.")
    # Most clusters requeue by default, so leaving `requeue` out would not turn it off.
    requeues = flags.pop("requeue", True)
    is_refused = flags.pop("no-requeue", False) or not requeues
    flags["no-requeue" if is_refused else "requeue"] = True
    # Among the flags, the name would be written beside submitit's own, and lose to it.
    job_name = str(flags.pop("job-name", None) or "jaxattn")
    kept = {name: value for name, value in flags.items() if value is not False}
    return SlurmOptions(options.jobs, options.time, job_name, kept)


def _minutes(limit: Any) -> Any:
    """Convert sbatch's forms of time to the minutes that submitit needs, rounding up like Slurm."""
    if not isinstance(limit, str):
        return limit
    clock = _CLOCK.fullmatch(limit.strip())
    if not clock:
        return limit
    days = clock[1]
    parts = [int(part) for part in clock[2].split(":")]
    if days is None and len(parts) < 3:
        parts.insert(0, 0)  # These forms begin with the minutes, and the rest with the hours.
    hours, minutes, seconds = [*parts, 0, 0][:3]
    return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def _flag(name: str, value: Any) -> str | bool:
    """Check one option of sbatch, and return its text, or whether to write it as a bare flag."""
    text = str(value)
    is_one_line = text.isprintable() and not isinstance(value, list | tuple | set | Mapping)
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name) or not is_one_line:
        raise InputError(
            f"{name!r} needs to be a long option of sbatch, with a one-line value, as in "
            "partition=gpu,spare."
        )
    if name in _RESERVED:
        raise InputError(f"jaxattn sets Slurm's {name} itself. For more machines, raise jobs.")
    # sbatch takes the start of a name for the whole, which would then be in the script twice.
    for whole in ("job-name", "time", "requeue", "no-requeue", *_RESERVED):
        if whole != name and whole.startswith(name):
            raise InputError(f"Slurm would read {name} as {whole}. Write the option's full name.")

    if value is None or value is False:
        return False
    if name in _NEED_A_VALUE:
        if value is True:
            raise InputError(f"Slurm's {name} needs a value. Write it as {name}=VALUE.")
        return text
    flag = {"true": True, "false": False}.get(text.lower(), text)
    if flag and name in _UNUSABLE:
        raise InputError(f"With {name}, sbatch would not report a queued job to jaxattn. Drop it.")
    if name in ("requeue", "no-requeue") and not isinstance(flag, bool):
        raise InputError(f"Slurm's {name} is true or false, not {text!r}.")
    return flag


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
