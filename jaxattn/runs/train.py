"""`train` and `estimate`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxattn.runs.execute import execute
from jaxattn.runs.prepare import Estimate, prepare
from jaxattn.runs.run import Run, open_planned
from jaxattn.runs.sources import SettingsSource, Source, read_source
from jaxattn.runtime.compiling import Memo
from jaxattn.settings import CodePolicy, expand
from jaxattn.store import WHOLE, RunFolder, Shard, keep_cpu_threads
from jaxattn.training.config import Config
from jaxattn.training.plans.members import Requested
from jaxattn.training.plans.overrides import keys_in
from jaxattn.training.plans.plan import Plan, make_plan


def train(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    *,
    progress: bool = True,
    tensorboard: bool = False,
    wandb: bool = False,
    shard: str | None = None,
) -> Run:
    """Train a sweep and store every step. On a folder that holds it already, resume or extend it.

    Args:
        settings: A preset's name, a YAML or JSON file, a dict, or a `Config`. A table, an .npz
            file or a text file is trained on, with a default recipe.
        overrides: Values by dotted key, as in `{"train.steps": 500, "sweep.seed": [0, 1]}`.
        out: The run folder. By default `checkpoints/<name of the preset or file>`.
        progress: Whether to report on standard error.
        tensorboard: Whether to log each member under `<out>/tensorboard`.
        wandb: Whether to log each member as a run of Weights & Biases.
        shard: As in `"0/4"`: train only a share of the groups, beside processes with the others.

    Returns:
        The trained run.

    Example:
        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> changes = {"train.steps": 20, "evaluate.examples": 32, "sweep.seed": [0, 1]}
        >>> run = jaxattn.train(settings, changes, "checkpoints/first", progress=False)
        >>> run.members, run.steps
        ([{'seed': 0}, {'seed': 1}], range(0, 21))
        >>> run.metrics.accuracy.dims
        ('member', 'step')
        >>> jaxattn.open_run("checkpoints/first").model(step=7, member=1)
        Model(transformer, 5,312 parameters)
    """
    planned = plan(settings, overrides, out, Shard.read(shard), progress=progress)
    execute(planned, progress, tensorboard, wandb)
    return open_planned(planned)


def estimate(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
) -> Estimate:
    """Check and compile what `train` would run, and say what it would take. Nothing is written.

    Args:
        settings: A preset's name, a YAML or JSON file, a dict, or a `Config`.
        overrides: Values by dotted key, as for `train`.
        out: The run folder. What it holds already is checked against the settings.

    Returns:
        The numbers of members and compilations, and the disk and memory that they need.

    Example:
        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> found = jaxattn.estimate(settings, {"sweep.model.position.base": [10, 100]})
        >>> found.members, found.compilations
        (2, 1)
    """
    return prepare(plan(settings, overrides, out), progress=False).estimate


def plan(
    settings: SettingsSource | Source,
    overrides: Mapping[str, Any] | None,
    out: str | os.PathLike | None,
    shard: Shard = WHOLE,
    memo: Memo | None = None,
    progress: bool = False,
) -> Plan:
    """Read the settings, expand their sweep into members, and plan those for the folder `out`."""
    source = read_source(settings, overrides)
    folder = RunFolder(Path("checkpoints", source.name) if out is None else out)
    stored = folder.existing_manifest()
    keep_cpu_threads(stored.environments if stored else [])
    policy = CodePolicy(folder=source.folder, progress=progress)
    overrides = overrides or {}
    if stored and stored.kept_settings:
        given = keys_in(source.written) | keys_in(overrides)
        kept = {key: value for key, value in stored.kept_settings.items() if key not in given}
        overrides = {**overrides, **kept}
        policy = replace(policy, stored_data=folder.read_data)
    sweep = expand(Config, source.written, overrides, policy)
    requested = [Requested(config) for config in sweep.members]
    return make_plan(requested, sweep.settings, sweep.swept_keys, folder, memo or Memo(), shard)
