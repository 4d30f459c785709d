"""A stored run as a `History`: its members' settings, and their weights at any step."""

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Self

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model, Params
from jaxattn.probes import Probe
from jaxattn.runs.records import Records
from jaxattn.runtime.compiling import Memo
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.settings import CodePolicy, users_classes, validate
from jaxattn.store import COPY_DISTANCE, GroupFolder, State, keep_cpu_threads
from jaxattn.store.migrations import upgraded_state
from jaxattn.training.code_changes import check_network, check_update
from jaxattn.training.config import Config
from jaxattn.training.group import Group, unstack
from jaxattn.training.plans import overrides as changes
from jaxattn.training.plans.resources import plan_replay
from jaxattn.training.plans.unused_settings import warn_of_few_examples
from jaxattn.training.programs import Programs
from jaxattn.training.recomputing import measured_state, snapshots_at
from jaxattn.training.sets.held_out import (
    draw_unseen,
    require_no_leak,
    with_new_strata,
    with_shallow,
)
from jaxattn.training.snapshots import Snapshots
from jaxattn.training.steering import steered

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.runs.measure import Wanted

Place = tuple[int, int]  # A member, and a step.
_STEPS_PER_JOB = 256


class RunHistory:
    """A stored run with the code that trained it. It keeps what it builds and compiles.

    Attributes:
        overrides: Settings under which the weights are run, in place of the trained ones.
        exact: Which copies of a step will do, as in `Run.params`.
    """

    def __init__(
        self, records: Records, policy: CodePolicy, memo: Memo, configs: Sequence[Config] = ()
    ) -> None:
        keep_cpu_threads(records.manifest.environments)
        self.records = records
        self.memo = memo
        self.overrides: Mapping[str, Any] = {}
        self.exact: bool | None = None
        self._policy = replace(policy, stored_data=cache(records.folder.read_data))
        self._configs = dict(enumerate(configs))
        self._importing = threading.Lock()  # The user's file cannot be imported from two threads.
        self._once = Memo()

    def under(self, overrides: Mapping[str, Any] | None = None, exact: bool | None = None) -> Self:
        """The same run, under other settings or with another standard for copies."""
        if not overrides and not self.overrides and exact is self.exact:
            return self
        changed = copy(self)
        changed.overrides = overrides or {}
        changed.exact = exact
        changed._once = Memo()
        return changed

    def trained_config(self, member: int) -> Config:
        with self._importing:
            if member not in self._configs:
                settings = self.records.manifest.members[member].settings
                self._configs[member] = validate(Config, settings, self._policy)
            return self._configs[member]

    def config(self, member: int) -> Config:
        """A member's settings with the overrides."""
        trained = self.trained_config(member)
        if not self.overrides:
            return trained
        change = partial(changes.for_replay, trained, self.overrides, self.memo)
        return self._once(("config", member), change)

    def can_build(self, member: int) -> bool:
        """False if the member's group needs the user's code, and that is not to be had."""
        try:
            self._unchecked_group(member)
        except InputError:
            return False
        return True

    def group(self, member: int, device: Any = None) -> Group:
        """The member's group as it was trained, once the user's code is known to be unchanged."""
        group = self._unchecked_group(member)
        config = group.config
        is_own = any(map(users_classes, (config.task, config.model, *config.train.steering)))
        if is_own and group.folder.blocks():

            def check() -> None:
                check_network(group, self.records.examples(member), device or worker_devices()[0])

            self.memo(group.check_key, check)
        return group

    def measured_group(self, members: Sequence[int], device: Any) -> Group:
        """Some members of one group, with the overrides."""

        def make() -> Group:
            configs = [self.config(member) for member in members]
            programs = Programs.of(configs[0], self.memo)
            trained = self.group(members[0], device)
            return replace(trained, members=members, configs=configs, programs=programs)

        return self._once(("measured", *members), make)

    def examples(self, member: int, device: Any) -> Example:
        """The stored evaluation set, or under overrides that change it, a new one."""
        trained = self.trained_config(member)
        config = self.config(member)
        programs = Programs.of(config, self.memo)

        def make() -> Example:
            if config.evaluation_key() == trained.evaluation_key():
                examples = with_new_strata(programs, self.records.examples(member), device)
            else:
                # The shortcuts that the weights may have learnt are those of the trained task.
                on_trained_task = config.model_copy(update={"task": trained.task})
                shortcuts = Programs.of(on_trained_task, self.memo)
                examples = with_shallow(shortcuts, draw_unseen(programs, device), device)
            require_no_leak(programs, examples)
            return examples.as_batch()

        return self._once(("examples", programs), make)

    def model(self, member: int, params: Params, step: int) -> Model:
        self.group(member)
        self.warn_of_unused_overrides([member], ())
        config = self.config(member).as_trained()
        model = Model(config.model, Programs.of(self.config(member), self.memo).signature, params)
        acting = [steering for steering in config.train.steering if steering.acts_at(step + 1)]
        return steered(model, acting, config.task, step)

    def swept(self, member: int) -> Mapping[str, Any]:
        return self.records.manifest.swept(member)

    def select(self, steps: Iterable[int] | None, members: Iterable[int] | None) -> "Wanted":
        """By default, all members at their evaluation steps."""
        chosen = self.records.members(members)
        at = self.records.steps_by_group(steps, chosen)
        by_group = self.records.by_group(chosen)
        return {member: at[group] for group in by_group for member in by_group[group]}

    def jobs(
        self, probes: Sequence[Probe], wanted: "Wanted"
    ) -> tuple[list["Wanted"], Sequence[Any]]:
        by_group = self.records.by_group(list(wanted))
        available = min(self.config(member).evaluation_size for member in wanted)
        warn_of_few_examples(probes, available)

        def programs_of(members: list[int], device: Any) -> list:
            examples = self.examples(members[0], device)
            return self.measured_group(members, device).probe_programs(probes, examples)

        programs = in_parallel(programs_of, list(by_group.values()))
        counts = [len(members) * len(wanted[members[0]]) for members in by_group.values()]
        devices = plan_replay(programs, counts, worker_devices())

        total = sum(len(wanted[members[0]]) for members in by_group.values())
        size = max(1, min(_STEPS_PER_JOB, math.ceil(total / len(devices))))
        jobs: list[Wanted] = []
        for group, members in by_group.items():
            for steps in _split(self.records.folder.group(group), wanted[members[0]], size):
                jobs.append(dict.fromkeys(members, steps))
        return jobs, devices

    def weights(self, wanted: "Wanted", device: Any) -> Iterator[Snapshots]:
        """Of members of one group, which may each want other steps. Rows come step by step."""
        group = self.group(next(iter(wanted)), device)
        whose: dict[int, list[int]] = defaultdict(list)
        for index, member in enumerate(group.members):
            for step in set(wanted.get(member, ())):
                whose[step].append(index)
        for steps in group.folder.split_at_states(sorted(whose)):
            part = {step: whose[step] for step in steps}
            yield from snapshots_at(group, device, part, self.exact)

    def states(self, places: Collection[Place]) -> tuple[dict[Place, State], dict[Place, float]]:
        """The state of training at each place, and for those that are copies, their distance."""
        states = {}
        distances = {}

        def fetch(members: list[int], device: Any) -> None:
            group = self.group(members[0], device)
            if any(map(users_classes, (group.config.task, group.config.model, group.config.train))):
                check_update(group, device)
            indices_at = defaultdict(list)
            for member, step in sorted(places):
                if member in members:
                    indices_at[step].append(group.members.index(member))
            for step, indices in indices_at.items():
                state, of_copies = measured_state(group, device, step, indices, self.exact)
                state = upgraded_state(state, group.programs.state.opt_state)
                for index in indices:
                    states[group.members[index], step] = unstack(state, index)
                for index, distance in of_copies.items():
                    distances[group.members[index], step] = distance

        members = [member for member, _ in places]
        in_parallel(fetch, list(self.records.by_group(members).values()))
        return states, distances

    def apply(self, probe: Probe, weights: Snapshots, device: Any) -> "xr.Dataset":
        from jaxattn.analysis.datasets import from_table  # xarray is slow to import.

        members = list(dict.fromkeys(weights.members.tolist()))
        group = self.measured_group(members, device)
        rows = group.apply([probe], weights, self.examples(members[0], device), device)
        rows = replace(rows, values=rows.values | {COPY_DISTANCE: weights.distances[:, None]})
        return from_table(rows.by_step(len(members)), members)

    def warn_of_unused_overrides(self, members: Sequence[int], probes: Sequence[Probe]) -> None:
        """Warn of overrides that change nothing. They are tried once for each compile key."""
        if not self.overrides:
            return
        keys = changes.keys_in(self.overrides)
        uses = changes.replay_uses(probes)
        for member in {self.trained_config(one).compile_key(): one for one in members}.values():
            trained = self.trained_config(member)
            changes.warn_of_no_effect(trained, self.config(member), keys, uses, self.memo)

    def _unchecked_group(self, member: int) -> Group:
        manifest = self.records.manifest
        number, _ = manifest.place(member)
        folder = self.records.folder
        make = partial(Group.of, folder, manifest, number, self.trained_config, self.memo)
        return self._once(("group", number), make)


def _split(folder: GroupFolder, steps: Sequence[int], size: int) -> list[list[int]]:
    """Steps that are recomputed from one state make one job, or each job would train from there."""
    _, missing = folder.sources(steps)
    stored = sorted(set(steps) - set(missing))
    reads = [stored[start : start + size] for start in range(0, len(stored), size)]
    return [*folder.split_at_states(missing), *reads]
