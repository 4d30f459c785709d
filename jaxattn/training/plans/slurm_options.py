"""The options that a user gives for Slurm, checked before anything is queued."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.runtime.machine import cache_folder
from jaxattn.settings.base import Settings, validate
from jaxattn.store.shards import MAX_SHARDS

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
