"""Weights & Biases: a run for each member, grouped under the folder's name."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxattn.errors import extra
from jaxattn.runtime.files import remove
from jaxattn.store import Manifest, RunFolder
from jaxattn.training.loggers.contract import Logger, Scalars

# It would else take over the console, sample the machine once for each member, and leave links
# that lead out of the folder.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "symlink": False,
    "x_disable_stats": True,
    "x_disable_meta": True,
}
_NEXT_STEP = "jaxattn-next-step"  # A file that says how far an offline run got before it ended.


class WeightsAndBiases(Logger):
    """Its rate limits are by project, so a sweep sends few rows, from few runs at a time."""

    most_live = 16
    takes_every_step = False

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._wandb = extra("wandb", "wandb")
        self._runs: dict[int, Any] = {}
        self._next_step: dict[int, int] = {}

    def begin(self, member: int) -> None:
        path = self.folder.path.resolve()
        root = Path(os.environ.get("WANDB_DIR", path))
        run_id = f"{self._manifest.id}-{member}"
        record = self._manifest.members[member]
        mode = self._wandb.setup().settings.mode
        if mode == "disabled":
            return
        is_offline = mode in ("offline", "dryrun")
        if is_offline:
            # An offline run cannot be resumed, so an unfinished one is replaced by a whole one.
            earlier = list(root.glob(f"*wandb/offline-run-*-{run_id}"))
            if any(_has_reached(folder, record.last_step) for folder in earlier):
                return
            for folder in earlier:
                remove(folder)

        name = f"{path.name}, member {member}"
        swept = [f"{key}={value}" for key, value in self._manifest.swept(member).items()]
        if swept:
            name += f": {', '.join(swept)}"
        run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", "jaxattn"),
            group=os.environ.get("WANDB_RUN_GROUP", path.name),
            dir=root,
            id=run_id,
            name=name,
            config=record.settings | {"member": member},
            resume=None if is_offline else "allow",
            reinit="create_new",
            settings=self._wandb.Settings(**_SETTINGS),
        )
        self._runs[member] = run
        self._next_step[member] = run.step

    def log(self, member: int, scalars: Scalars) -> None:
        if member not in self._runs:
            return
        for step, values in scalars.items():
            if step >= self._next_step[member]:
                self._runs[member].log(dict(values), step=step, commit=True)
                self._next_step[member] = step + 1

    def end(self, member: int) -> None:
        if member not in self._runs:
            return
        run = self._runs.pop(member)
        settings = run.settings
        run.finish()
        remove(Path(settings.log_dir))  # Its debugging logs name this machine's paths.
        Path(settings.sync_dir, _NEXT_STEP).write_text(str(self._next_step[member]))

    @cached_property
    def _manifest(self) -> Manifest:
        return self.folder.read_manifest()


def _has_reached(folder: Path, step: int) -> bool:
    marker = folder / _NEXT_STEP
    return marker.is_file() and marker.read_text() == str(step + 1)
