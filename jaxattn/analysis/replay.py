"""Bringing a stored run back to life: any step's weights, and any probe over them."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxattn.analysis.records import Records, sources
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.settings import Settings
from jaxattn.settings.base import validate
from jaxattn.settings.components import CodePolicy, users_classes
from jaxattn.settings.sweep import expand
from jaxattn.store.blocks import Arrays, Contents, State
from jaxattn.store.tables import Table
from jaxattn.training import audit
from jaxattn.training.budget import plan_replay
from jaxattn.training.cohort import Cohort
from jaxattn.training.config import Config
from jaxattn.training.devices import worker_devices
from jaxattn.training.family import Family, as_examples
from jaxattn.training.overrides import (
    inherited_lengths,
    keys_in,
    replay_uses,
    require_replayable,
    warn_of_no_effect,
)
from jaxattn.training.program import Program, Programs, stack
from jaxattn.training.workers import in_parallel

_STEPS_PER_JOB = 256


class _Replay(Settings):
    probes: tuple[Probe, ...]


def read_probes(written: Any) -> tuple[Probe, ...]:
    """One probe or several, each as an instance, a name or its settings."""
    listed = written if isinstance(written, list | tuple) else [written]
    if not listed:
        raise InputError("No probe was given. Name one, such as scores.")
    return validate(_Replay, {"probes": listed}).probes


class Setup(NamedTuple):
    """Whose weights to measure, and the program, numbers and examples to measure them under."""

    cohort: Cohort
    lanes: list[int]
    program: Program
    numbers: Arrays
    examples: Example


class Replayer:
    def __init__(
        self, records: Records, policy: CodePolicy, programs: Programs, configs: dict[int, Config]
    ) -> None:
        """`configs` has the members whose settings are built already. The rest are added to it."""
        self.records, self.policy, self.programs, self.configs = records, policy, programs, configs
        self._lock = threading.Lock()  # Importing the user's file is not safe from two threads.

    def config(self, member: int) -> Config:
        with self._lock:
            if member not in self.configs:
                settings = self.records.manifest.members[member].settings
                self.configs[member] = validate(Config, settings, self.policy)
            return self.configs[member]

    def can_build(self, member: int) -> bool:
        """False if the member's group needs the user's code, and that is not to be had."""
        try:
            self.cohort(self.records.manifest.place(member)[0])
        except InputError:
            return False
        return True

    def cohort(self, index: int) -> Cohort:
        manifest = self.records.manifest
        group = manifest.groups[index]
        configs = [self.config(member) for member in group.members]
        program = self.programs.program(self.programs.family(configs[0]), group.size)
        folder = self.records.folder.group(index)
        history = manifest.first_step, manifest.earlier_releases
        return Cohort(group.members, configs, program, folder, *history)

    def audited(self, index: int, device: Any = None) -> Cohort:
        """The group, once any code of the user's is known to compute what it did in training."""
        cohort = self.cohort(index)
        family, config = cohort.program.family, cohort.config
        is_own = users_classes(config.task) or users_classes(config.model)
        key = cohort.folder.path, cohort.program
        if is_own and key not in self.programs.audited and cohort.folder.blocks():
            device = device or worker_devices()[0]
            examples = family.checked(self.records.examples(cohort.members[0]), device)
            audit.check_network(cohort, as_examples(examples), device)
            self.programs.audited.add(key)
        return cohort

    def params(
        self, device: Any, cohort: Cohort, steps: Sequence[int], lanes: list[int], exact: bool
    ) -> Iterator[Table]:
        """The parameters at `steps`, at most a block at a time, in no set order."""
        for block, chosen, is_stored in sources(cohort.folder, steps):
            if is_stored:
                yield block.params(chosen, lanes)
            else:
                yield from (
                    table for table, _ in cohort.recompute(device, block, chosen, lanes, exact)
                )

    def recomputed(self, group: int, step: int, lane: int, exact: bool) -> Table:
        device = worker_devices()[0]
        return next(self.params(device, self.audited(group, device), [step], [lane], exact))

    def state(self, device: Any, member: int, step: int, exact: bool) -> State:
        """One member's parameters and optimiser state."""
        group, lane = self.records.manifest.place(member)
        cohort = self.audited(group, device)
        block = cohort.folder.block_at(step)
        if step == block.last:
            state = block.state()
        else:
            ((_, state),) = cohort.recompute(device, block, [step], [lane], exact)
        return State(*({k: np.asarray(v)[lane] for k, v in part.items()} for part in state))

    def changed(self, member: int, overrides: Mapping[str, Any]) -> tuple[Config, Family]:
        """A member's settings with overrides that its trained weights can be run under."""
        trained = self.config(member)
        if not overrides:
            return trained, self.programs.family(trained)
        require_replayable(overrides)
        (config,) = expand(Config, trained.written(), overrides, CodePolicy()).members
        config = config.model_copy(update=inherited_lengths(trained, config, keys_in(overrides)))
        family = self.programs.family(config)
        family.require_weights_of(self.programs.family(trained))
        return config, family

    def warn_of_idle_overrides(
        self, members: Sequence[int], overrides: Mapping[str, Any], probes: Sequence[Probe]
    ) -> None:
        """Tried on one member of each family."""
        keys = keys_in(overrides)
        for member in {self.config(one).family(): one for one in members if keys}.values():
            changed, _ = self.changed(member, overrides)
            uses, known = replay_uses(probes), self.programs.outcomes
            warn_of_no_effect(self.config(member), changed, keys, uses, known)

    def setup(
        self, device: Any, group: int, lanes: list[int], overrides: Mapping[str, Any]
    ) -> Setup:
        cohort = self.audited(group, device)
        configs, families = zip(
            *(self.changed(cohort.members[lane], overrides) for lane in lanes), strict=True
        )
        if all(getattr(configs[0], k) == getattr(cohort.config, k) for k in ("task", "evaluate")):
            examples = families[0].usable(self.records.examples(cohort.members[0]), device)
        else:
            examples = families[0].evaluation_set(device)
        program = self.programs.program(families[0], cohort.program.size)
        numbers = stack([config.numbers() for config in configs])
        return Setup(cohort, lanes, program, numbers, as_examples(examples))

    def measure(
        self,
        device: Any,
        probes: tuple[Probe, ...],
        setup: Setup,
        steps: Sequence[int],
        exact: bool,
    ) -> Table:
        joined = Table.join(
            [
                setup.program.measure(device, probes, setup.numbers, params, setup.examples)
                for params in self.params(device, setup.cohort, steps, setup.lanes, exact)
            ]
        )
        return joined.select(np.argsort(joined.steps))

    def replay(
        self,
        probes: tuple[Probe, ...],
        steps: dict[int, list[int]],
        lanes: dict[int, list[int]],
        overrides: Mapping[str, Any],
        exact: bool,
        on_steps: Callable[[int], None],
    ) -> dict[int, Table]:
        """The probes at each group's steps and lanes, with the work shared among the devices."""
        fair_share = -(-sum(len(steps[group]) for group in lanes) // len(worker_devices()))
        size = max(1, min(_STEPS_PER_JOB, fair_share))
        jobs = [
            (group, steps[group][start : start + size])
            for group in lanes
            for start in range(0, len(steps[group]), size)
        ]
        prepared = in_parallel(lambda g, at: self.setup(at, g, lanes[g], overrides), list(lanes))
        setups = dict(zip(lanes, prepared, strict=True))
        measurers = [setup.program.measurer(probes) for setup in prepared]
        counts = [len(steps[group]) * len(lanes[group]) for group in lanes]
        devices = plan_replay(measurers, counts, worker_devices())

        def work(job: tuple[int, list[int]], device: Any) -> Table:
            group, chosen = job
            table = self.measure(device, probes, setups[group], chosen, exact)
            on_steps(len(chosen) * len(lanes[group]))
            return table

        tables: dict[int, list[Table]] = {group: [] for group in lanes}
        for (group, _), table in zip(jobs, in_parallel(work, jobs, devices), strict=True):
            tables[group].append(table)
        return {group: Table.join(parts) for group, parts in tables.items()}

    def keep(self, device: Any, group: int, steps: Sequence[int]) -> None:
        """Recompute the steps that are not stored, and store them."""
        # A close copy is no step of the run, so it is never stored.
        cohort = replace(self.audited(group, device), earlier_releases=())
        lanes = list(range(len(cohort.members)))
        for block, chosen, is_stored in sources(cohort.folder, steps):
            if not is_stored:
                log = block.table("log")
                for params, _ in cohort.recompute(device, block, chosen, lanes, exact=True):
                    rows = log.select(params.steps - block.first)
                    cohort.folder.write(Contents(params, rows, Table.join([]), {}), kept=True)
