"""Weights & Biases: a run for each member, grouped under the folder's name."""

import os
from typing import Any

from jaxattn.errors import extra
from jaxattn.store import RunFolder
from jaxattn.training.loggers.contract import Logger, Scalars

# It would else take over the console, and sample the machine once for each member.
_QUIET = {"console": "off", "silent": True, "x_disable_stats": True, "x_disable_meta": True}


class WeightsAndBiases(Logger):
    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._wandb = extra("wandb", "wandb")
        self._runs: dict[int, tuple[Any, int]] = {}

    def begin(self, member: int) -> None:
        manifest, path = self.folder.read_manifest(), self.folder.path.resolve()
        swept = ", ".join(f"{key}={value}" for key, value in manifest.swept(member).items())
        is_offline = self._wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "jaxattn"),
            group=os.environ.get("WANDB_RUN_GROUP", path.name),
            dir=os.environ.get("WANDB_DIR", path),
            id=f"{manifest.id}-{member}",
            name=f"{path.name}, member {member}" + f": {swept}" * bool(swept),
            config=manifest.members[member].settings | {"member": member},
            resume=None if is_offline else "allow",
            reinit="create_new",
            settings=self._wandb.Settings(**_QUIET),
        )
        self._runs[member] = run, run.step

    def log(self, member: int, scalars: Scalars) -> None:
        run, first_new_step = self._runs[member]
        for step in (step for step in scalars if step >= first_new_step):
            run.log(dict(scalars[step]), step=step, commit=True)

    def end(self, member: int) -> None:
        self._runs.pop(member)[0].finish()
