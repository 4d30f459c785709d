"""Training one group: stretches go into blocks, and blocks are written in the background."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxattn.errors import MismatchError
from jaxattn.examples import Example
from jaxattn.store.blocks import Contents, State
from jaxattn.store.tables import Table
from jaxattn.training.cohort import Cohort
from jaxattn.training.program import Stretch


@dataclass
class GroupTrainer:
    """Fills in whatever blocks a group lacks: all of them, the last few, or a deleted one."""

    cohort: Cohort
    device: Any
    examples: Example
    first_state: Callable[[Cohort, Any], State]
    writer: Executor
    stop: threading.Event
    on_steps: Callable[[int], None]
    on_block: Callable[[Cohort, Table, Table], None]
    _pending: Future | None = None
    _parts: list[tuple[Table, Table, Table]] = field(default_factory=list)

    def train(self) -> None:
        cohort = self.cohort
        self._evaluated = cohort.config.evaluate.steps(cohort.first_step, cohort.config.train.steps)
        try:
            for first, last in cohort.gaps():
                if not self.stop.is_set():
                    self._fill(first, last)
        finally:
            self._wait_for_writer()

    def _fill(self, first: int, last: int) -> None:
        cohort, program = self.cohort, self.cohort.program
        if first == cohort.first_step:
            at, state = first, self.first_state(cohort, self.device)
            if first == last:
                self._require_continuity(state, last)
            self._add(program.first_stretch(self.device, cohort.numbers, state, at), ends=True)
        else:
            at, state = first - 1, cohort.folder.block_at(first - 1).state()

        length = cohort.block_length()
        while at < last:
            end = min(last, (at // length + 1) * length)
            for stretch in program.unroll(self.device, cohort.numbers, state, at, end):
                stopping, at = self.stop.is_set(), int(stretch.log.steps[-1])
                if at == last:
                    self._require_continuity(stretch.padded_state, last)
                self._add(stretch, ends=stopping or at == end)
                self.on_steps(len(stretch.log.steps) * len(cohort.members))
                if stopping:
                    return
            state = stretch.padded_state

    def _require_continuity(self, state: State, at: int) -> None:
        """A rebuilt block must lead to the stored one after it, or two histories would join."""
        cohort = self.cohort
        for block in cohort.folder.blocks():
            if block.first == at + 1:
                (after,) = cohort.program.unroll(self.device, cohort.numbers, state, at, at + 1)
                differs = (after.log.values["checksum"] != block.checksums([at + 1])).any()
                if differs and not cohort.accepts_close_copy(self.device, state, block):
                    raise MismatchError(
                        f"The rebuilt steps do not lead to {block.path}: the device, a library "
                        "version or your own code differs. Rebuild them where the run was "
                        "trained, or delete that group's later blocks too."
                    )

    def _add(self, stretch: Stretch, ends: bool) -> None:
        cohort, program, steps = self.cohort, self.cohort.program, stretch.log.steps
        stored = steps % cohort.config.checkpoint.every == 0
        stored[-1] |= ends
        evaluated = stretch.params.select(np.isin(steps, self._evaluated))
        evaluations = program.measure(
            self.device, program.recorded_probes, cohort.numbers, evaluated, self.examples
        )
        params = stretch.params if stored.all() else stretch.params.select(stored)  # Spares a copy.
        self._parts.append((params, stretch.log, evaluations))
        if ends:
            params, log, evaluations = map(Table.join, zip(*self._parts, strict=True))
            self._parts.clear()
            optimizer = program.unpadded(stretch.padded_state.optimizer, cohort.numbers)
            self._wait_for_writer()  # At most one block waits, so memory stays flat.
            contents = Contents(params, log, evaluations, optimizer)
            self._pending = self.writer.submit(self._write, contents)

    def _write(self, contents: Contents) -> None:
        self.cohort.folder.write(contents)
        self.on_block(self.cohort, contents.log, contents.evaluations)

    def _wait_for_writer(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
