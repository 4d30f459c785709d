"""Bringing a stored run back to life: its settings, its groups, and any step's weights."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from jaxattn.errors import InputError
from jaxattn.model import Model, Params
from jaxattn.runs.records import Records
from jaxattn.runs.step_weights import params_at, store_steps
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.settings import CodePolicy, users_classes, validate
from jaxattn.store import keep_cpu_threads, writing
from jaxattn.training import code_changes
from jaxattn.training.config import Config
from jaxattn.training.group import Group
from jaxattn.training.plans import overrides as changes
from jaxattn.training.programs import Families
from jaxattn.training.steering import steered

if TYPE_CHECKING:
    from jaxattn.probes import Probe
    from jaxattn.store import Table
    from jaxattn.training.plans.plan import Plan


class Replayer:
    """A stored run, with the code that trained it. It keeps what it builds and compiles."""

    def __init__(
        self,
        records: Records,
        policy: CodePolicy,
        families: Families | None = None,
        configs: Sequence[Config] = (),
    ) -> None:
        keep_cpu_threads(records.manifest.environments)
        self.records = records
        self.families = families or Families()
        self.policy = replace(policy, stored_data=cache(records.folder.read_data))
        self._configs = dict(enumerate(configs))
        self._lock = threading.Lock()  # Importing the user's file is not safe from two threads.

    @classmethod
    def of_plan(cls, plan: "Plan") -> "Replayer":
        return cls(Records(plan.folder, plan.manifest), CodePolicy(), plan.families, plan.configs)

    def config(self, member: int) -> Config:
        with self._lock:
            if member not in self._configs:
                settings = self.records.manifest.members[member].settings
                self._configs[member] = validate(Config, settings, self.policy)
            return self._configs[member]

    def group_of(self, member: int) -> Group:
        folder = self.records.folder
        manifest = self.records.manifest
        return Group.of(folder, manifest, manifest.place(member)[0], self.config, self.families)

    def can_build(self, member: int) -> bool:
        """False if the member's group needs the user's code, and that is not to be had."""
        try:
            self.group_of(member)
        except InputError:
            return False
        return True

    def audited(self, member: int, device: Any = None) -> Group:
        """The member's group, once the user's code is known to compute what it did in training."""
        group = self.group_of(member)
        config = group.config
        is_own = any(map(users_classes, (config.task, config.model, *config.train.steering)))
        key = group.folder.path, group.programs
        if is_own and key not in self.families.audited and group.folder.blocks():
            device = device or worker_devices()[0]
            code_changes.check_network(group, self.records.examples(member), device)
            self.families.audited.add(key)
        return group

    def recomputed(self, member: int, step: int, exact: bool | None) -> "Table":
        group = self.audited(member)
        device = worker_devices()[0]
        ((params, _),) = params_at(group, device, [step], [group.members.index(member)], exact)
        return params

    def changed(self, member: int, overrides: Mapping[str, Any]) -> Config:
        """A member's settings with overrides that its trained weights can be run under."""
        trained = self.config(member)
        return changes.for_replay(trained, overrides, self.families) if overrides else trained

    def model(self, member: int, params: Params, step: int, overrides: Mapping[str, Any]) -> Model:
        self.audited(member)
        config = self.changed(member, overrides)
        self.warn_of_unused_overrides([member], overrides, ())
        model = Model(config.model, self.families.of(config).signature, params)
        acting = [one for one in config.train.steering if one.acts_at(step + 1)]
        return steered(model, acting, config.task, step)

    def warn_of_unused_overrides(
        self, members: Sequence[int], overrides: Mapping[str, Any], probes: Sequence["Probe"]
    ) -> None:
        """Warn of overrides that change nothing. They are tried on one member of each family."""
        keys = changes.keys_in(overrides)
        uses = changes.replay_uses(probes)
        for member in {self.config(one).compile_key(): one for one in members if keys}.values():
            trained = self.config(member)
            changed = self.changed(member, overrides)
            changes.warn_of_trained_examples(trained, changed)
            changes.warn_of_no_effect(trained, changed, keys, uses, self.families.outcomes)

    def store(self, steps: Mapping[int, Sequence[int]]) -> None:
        """Keep each group's `steps` for good. Those that are not stored are recomputed."""

        def store_group(index: int, device: Any) -> None:
            members = self.records.manifest.groups[index].members
            store_steps(self.audited(members[0], device), device, steps[index])

        with writing(self.records.folder.path):
            in_parallel(store_group, list(steps))
