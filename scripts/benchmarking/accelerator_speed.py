"""How fast one device is: the demo's whole job in ever wider sweeps, and the papers' models."""

import importlib.util
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from benchmarking.timing import seconds
from jaxattn.errors import JaxattnError
from jaxattn.runs import execute
from jaxattn.runs.train import plan
from jaxattn.training.group import Group
from jaxattn.training.plans.disk_speed import seconds_of
from jaxattn.training.plans.resources import every_within

PAPER_PRESETS = ("binding-paper", "number-paper", "letter-paper", "grokking-paper")
_TINY = {"model.layers": 1, "train.batch": 4, "evaluate.examples": 8, "evaluate.probes": []}
_STEPS = 100  # Timed at once, so that the cost of a call hardly counts.
_MOST_DISK = 20 * 10**9
_PARTS = {"prepare": "preparing", "_train": "training_and_saving", "store_timelines": "locating"}


def whole_jobs(is_small: bool, deadline: float, out: Path) -> dict[str, Any]:
    """The demo's model over so many seeds, storing as many steps as fit in 20 GB."""
    if is_small:
        return {"2": whole_job(2, _TINY | {"train.steps": 8}, out)}
    return {
        str(members): _in_time(partial(whole_job, members, {}, out), deadline)
        for members in (4, 64, 1024)
    }


def whole_job(members: int, changes: dict[str, Any], out: Path) -> dict[str, Any]:
    changes = changes | {"model.position.base": 100, "sweep.seed": range(members)}
    every = every_within(plan("binding", changes, out).groups, _MOST_DISK)
    taken: dict[str, float] = defaultdict(float)

    def timed(name: str) -> Callable:
        original = getattr(execute, name)

        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = original(*arguments)
            taken[f"{_PARTS[name]}_seconds"] += time.perf_counter() - began
            return result

        return call

    began = time.perf_counter()
    with mock.patch.multiple(execute, **{name: timed(name) for name in _PARTS}):
        planned = plan("binding", changes | {"checkpoint.every": every}, out)
        estimate = execute.execute(planned, progress=True)
    found = {"seconds": time.perf_counter() - began, **taken}
    shutil.rmtree(out)
    group = planned.groups[0]
    step, evaluation = seconds_of(group, jax.local_devices()[0], _STEPS)
    return found | {
        "checkpoint_every": every,
        "disk_bytes": estimate.disk_bytes,
        "step_seconds": step,
        "evaluation_seconds": evaluation,
        "pytorch_step_seconds": _peer_step_seconds(group),
    }


def paper_presets(is_small: bool, deadline: float, out: Path) -> dict[str, Any]:
    """The time to finish on one device is worked out from some steps and one evaluation."""

    def measure(preset: str) -> dict[str, float]:
        groups = plan(preset, _TINY if is_small else {}, out).groups
        config = groups[0].config
        step, evaluation = seconds_of(groups[0], jax.local_devices()[0], _STEPS)
        evaluations = len(config.evaluate.steps(0, config.train.steps))
        each = config.train.steps * step + evaluations * evaluation
        return {
            "members": sum(len(group.members) for group in groups),
            "step_seconds": step,
            "evaluation_seconds": evaluation,
            "hours": len(groups) * each / 3600,
        }

    presets = PAPER_PRESETS[1:2] if is_small else PAPER_PRESETS
    return {preset: _in_time(partial(measure, preset), deadline) for preset in presets}


def _peer_step_seconds(group: Group) -> float | None:
    """The peer is `torch.func.vmap`, not compiled. It is handed one batch for all its members."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    from benchmarking import jobs, peer_training

    device = {"cpu": "cpu", "gpu": torch.cuda.is_available() and "cuda"}.get(jax.default_backend())
    if not device:
        return None
    torch.set_default_device(device)
    train = peer_training.as_ensemble(jobs.job_of([group], _STEPS), compiled=False)

    def work() -> None:
        next(iter(train()[0].values())).sum().item()  # Reading a weight waits for it.

    work()
    return seconds(work) / _STEPS


def _in_time(measure: Callable[[], Any], deadline: float) -> Any:
    if time.monotonic() > deadline:
        return {"skipped": "The time was up."}
    try:
        found = measure()
    except (JaxattnError, RuntimeError) as error:  # Mostly a device with too little memory.
        found = {"failed": str(error)[:400]}
    print(found, flush=True)  # A job that is ended early still shows what it had measured.
    return found
