"""`train` and `estimate`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxattn.api.launch import Estimate, Launch, Request
from jaxattn.api.run import Run, trained_by
from jaxattn.api.sources import SettingsSource, Source, read_source
from jaxattn.settings.components import CodePolicy
from jaxattn.settings.sweep import expand
from jaxattn.store.folder import RunFolder
from jaxattn.store.shards import WHOLE, Shard
from jaxattn.training.config import Config
from jaxattn.training.planning import Wanted
from jaxattn.training.program import Programs


def train(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
    *,
    progress: bool = True,
    tensorboard: bool = False,
    shard: str | None = None,
) -> Run:
    """Train a sweep and store every step. On a folder that holds it already, resume or extend it.

    Args:
        settings: A preset's name, a YAML or JSON file, a dict, or a `Config`.
        overrides: Values by dotted key, as in `{"train.steps": 500, "sweep.seed": [0, 1]}`.
        out: The run folder. By default `checkpoints/<name of the preset or file>`.
        progress: Whether to report on standard error.
        tensorboard: Whether to log each member under `<out>/tensorboard`.
        shard: As in `"0/4"`: train only a share of the groups, beside processes with the others.
    """
    launch = plan(settings, overrides, out, progress, Shard.read(shard))
    launch.run(tensorboard)
    return trained_by(launch)


def estimate(
    settings: SettingsSource,
    overrides: Mapping[str, Any] | None = None,
    out: str | os.PathLike | None = None,
) -> Estimate:
    """Check and compile what `train` would run, and say what it would take. Nothing is written."""
    return plan(settings, overrides, out, progress=False).prepare()


def plan(
    settings: SettingsSource | Source,
    overrides: Mapping[str, Any] | None,
    out: str | os.PathLike | None,
    progress: bool,
    shard: Shard = WHOLE,
) -> Launch:
    source = read_source(settings)
    sweep = expand(Config, source.written, overrides or {}, CodePolicy(folder=source.folder))
    request = Request(list(map(Wanted, sweep.members)), sweep.settings, sweep.swept_keys)
    folder = RunFolder(Path("checkpoints", source.name) if out is None else out)
    return Launch(request, folder, Programs(), progress, shard)
