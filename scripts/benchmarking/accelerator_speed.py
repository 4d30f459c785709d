"""How fast one device trains: the demo's model in ever wider sweeps, and the papers' models."""

import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax

from benchmarking.timing import seconds
from jaxattn.api.training import plan
from jaxattn.errors import JaxattnError
from jaxattn.store import Table
from jaxattn.training.evaluation import draw_examples
from jaxattn.training.group import Group
from jaxattn.training.workers import in_parallel

PAPER_PRESETS = ("binding-paper", "number-paper", "letter-paper", "grokking-paper")
_TINY = {"model.layers": 1, "train.batch": 4, "evaluate.examples": 8, "evaluate.probes": []}


def sweeps(is_small: bool, deadline: float, out: Path) -> dict[str, Any]:
    """Every step's weights come to the host. The peer is `torch.func.vmap`, not compiled."""

    def measure(members: int) -> dict[str, float | None]:
        changes = {"model.position.base": 100, "sweep.seed": range(members), "data_seed": 0}
        changes |= {"train.group_size": members}
        (group,) = plan("binding", changes | (_TINY if is_small else {}), out).groups
        ways = {"jaxattn": _stepping(group, steps, keeps_all=True), "pytorch": _peer(group, steps)}
        return {name: way and members * steps / _warm_seconds(way) for name, way in ways.items()}

    steps, sizes = (8, [2]) if is_small else (64, [1, 16, 128, 1024])
    return {str(size): _in_time(partial(measure, size), deadline) for size in sizes}


def paper_presets(is_small: bool, deadline: float, out: Path) -> dict[str, Any]:
    """The time to finish on one device is worked out from a few steps and one evaluation."""

    def measure(preset: str) -> dict[str, float]:
        groups = plan(preset, _TINY if is_small else {}, out).groups
        group, device = groups[0], jax.local_devices()[0]
        programs = [group.family.advancer(group.size), *group.measurer().programs]
        compiling = seconds(lambda: in_parallel(_compile, programs, [device] * len(programs)))
        first: Table = group.first_stretch(group.initial_state(device)).params
        examples = draw_examples(group.family, device).as_batch()
        step = _warm_seconds(_stepping(group, steps, keeps_all=False)) / steps
        probes, length = group.family.recorded_probes, group.config.train.steps
        evaluation = _warm_seconds(partial(group.measure, device, probes, first, examples))
        each = length * step + len(group.config.evaluate.steps(0, length)) * evaluation
        timed = {"compiling_seconds": compiling, "step_seconds": step}
        return timed | {"evaluation_seconds": evaluation, "hours": len(groups) * each / 3600}

    steps, presets = (2, PAPER_PRESETS[1:2]) if is_small else (32, PAPER_PRESETS)
    return {preset: _in_time(partial(measure, preset), deadline) for preset in presets}


def _compile(program: Any, device: Any) -> None:
    program.executable(device)


def _stepping(group: Group, steps: int, keeps_all: bool) -> Callable[[], Any]:
    device = jax.local_devices()[0]
    state = jax.device_put(group.initial_state(device), device)
    return lambda: list(group.unroll(device, state, 0, steps, None if keeps_all else _none))


def _none(steps: Any) -> Any:
    return steps < 0


def _peer(group: Group, steps: int) -> Callable[[], Any] | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    from benchmarking import jobs, peer_training

    device = {"cpu": "cpu", "gpu": torch.cuda.is_available() and "cuda"}.get(jax.default_backend())
    if not device:
        return None
    torch.set_default_device(device)
    train = peer_training.as_ensemble(jobs.job_of([group], steps), compiled=False)
    return lambda: next(iter(train()[0].values())).sum().item()  # Reading a weight waits for it.


def _warm_seconds(work: Callable[[], Any]) -> float:
    work()
    return seconds(work)


def _in_time(measure: Callable[[], Any], deadline: float) -> Any:
    if time.monotonic() > deadline:
        return {"skipped": "The time was up."}
    try:
        return measure()
    except (JaxattnError, RuntimeError) as error:  # Mostly a device with too little memory.
        return {"failed": str(error)[:400]}
