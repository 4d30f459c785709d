"""A group of members, with all that is needed to train it or to recompute its steps."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxattn.errors import MismatchError
from jaxattn.store.blocks import Arrays, Block, GroupFolder, State
from jaxattn.store.tables import Table
from jaxattn.training.config import Config
from jaxattn.training.program import Program, stack

_BLOCK_BYTES = 32 * 2**20
_BLOCK_STEPS = 256  # Bounds the work that a kill loses, and the work of recomputing a step.


@dataclass(frozen=True)
class Cohort:
    members: Sequence[int]
    configs: Sequence[Config]
    program: Program
    folder: GroupFolder
    first_step: int
    earlier_releases: Sequence[str] = ()

    @property
    def config(self) -> Config:
        """For the settings that a group has in common: its shapes, length and schedules."""
        return self.configs[0]

    @cached_property
    def numbers(self) -> Arrays:
        return stack([config.numbers() for config in self.configs])

    def block_length(self, every: int | None = None) -> int:
        """Blocks end at multiples of this, which is a multiple of `checkpoint.every`."""
        every = every or self.config.checkpoint.every
        step_bytes = self.program.size * self.program.family.param_bytes
        return every * max(1, min(_BLOCK_STEPS // every, _BLOCK_BYTES // step_bytes))

    def gaps(self) -> list[tuple[int, int]]:
        return list(self.folder.gaps(self.first_step, self.config.train.steps))

    def recompute(
        self, device: Any, block: Block, steps: Sequence[int], lanes: Sequence[int], exact: bool
    ) -> Iterator[tuple[Table, Any]]:
        """The parameters at some steps of a block, a stretch at a time, and the state after it."""
        state = self.folder.block_at(block.first - 1).state()
        for stretch in self.program.unroll(device, self.numbers, state, block.first - 1, steps[-1]):
            wanted = np.isin(stretch.log.steps, steps)
            log = stretch.log.select(wanted, lanes)
            differs = log.values["checksum"] != block.checksums(log.steps)[:, lanes]
            exact = exact and not (differs.any() and self.accepts_close_copy(device, state, block))
            if exact and differs.any():
                row, lane = np.argwhere(differs)[0]
                raise MismatchError(
                    f"Step {log.steps[row]} of member {self.members[lanes[lane]]} has to be "
                    "recomputed, and here that gives other bits than training did: the device, a "
                    "library version or your own code differs. Accept a close copy with "
                    f"exact=False (--inexact), or use a step that is stored whole: {block.last}."
                )
            if wanted.any():
                yield stretch.params.select(wanted, lanes), stretch.padded_state

    def accepts_close_copy(self, device: Any, state: State, block: Block) -> bool:
        """Another release may round otherwise, so its runs get close copies, with a warning."""
        if not (self.earlier_releases and self.opens_alike(device, state, block)):
            return False
        warnings.warn(
            f"jaxattn {' and '.join(self.earlier_releases)} trained this run, and its last bits "
            "cannot be repeated here. Recomputed steps are close copies of the original ones.",
            stacklevel=1,
        )
        return True

    def opens_alike(self, device: Any, state: State, block: Block) -> bool:
        """Whether training from `state` repeats the start of a block, but for rounding.

        The second step's loss shows what the optimiser did in the first. Later steps may drift.
        """
        steps = block.first - 1, min(block.first + 1, block.last)
        stretches = self.program.unroll(device, self.numbers, state, *steps)
        log = Table.join([stretch.log for stretch in stretches])
        recorded = block.table("log").select(slice(len(log.steps)))
        return all(
            np.allclose(log.values[name], recorded.values[name], 1e-3, 1e-5, equal_nan=True)
            for name in ("train_loss", "gradient_norm")
        )
