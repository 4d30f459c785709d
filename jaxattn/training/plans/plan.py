"""A plan: what a folder is to hold, and which of its groups are still to be trained.

Making one reads the folder, and writes nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxattn.errors import InputError
from jaxattn.runtime.compiling import Memo
from jaxattn.store import WHOLE, Manifest, Origin, RunFolder, Shard
from jaxattn.store.task_data import TaskData
from jaxattn.tasks.own_data import OwnData
from jaxattn.training.config import Config
from jaxattn.training.group import Group
from jaxattn.training.plans.hosts import own_share
from jaxattn.training.plans.intervention_checks import require_possible
from jaxattn.training.plans.members import Requested, extend, without_untrained
from jaxattn.training.plans.unused_settings import check_settings
from jaxattn.training.programs import Programs


@dataclass(frozen=True)
class Plan:
    """All that `execute` needs to start, resume or extend a run.

    Attributes:
        manifest: What the folder will hold.
        stored: What it held when the plan was made.
        configs: Each member's settings.
        memo: Keeps the compiled programs, for the `Run` to go on with.
        groups: All groups of the run.
        unfinished: Those of this process's `shard` that lack steps.
        begun: The numbers of the groups that had blocks.
    """

    folder: RunFolder
    manifest: Manifest
    stored: Manifest | None
    configs: list[Config]
    memo: Memo
    shard: Shard
    groups: list[Group]
    unfinished: list[Group]
    begun: list[int]

    @property
    def own(self) -> list[Group]:
        """The groups of this process's shard."""
        return [group for number, group in enumerate(self.groups) if self.shard.owns(number)]

    @property
    def lacks_manifest(self) -> bool:
        """Blocks without a run.json are used only if `check_origin` can reproduce them."""
        return bool(self.begun) and self.stored is None

    @cached_property
    def stored_sets(self) -> set[int]:
        """The evaluation sets that are stored, and that stored blocks depend on."""
        listed = len(self.stored.groups) if self.stored else 0
        in_use = {self.groups[number].examples_index for number in self.begun if number < listed}
        return {index for index in in_use if self.folder.examples_path(index).exists()}

    @property
    def data(self) -> set[TaskData]:
        """The user's data that the members train on, of which the folder keeps a copy."""
        return {config.task.data for config in self.configs if isinstance(config.task, OwnData)}


def make_plan(
    requested: Sequence[Requested],
    settings: dict[str, Any],
    swept_keys: Sequence[str],
    folder: RunFolder,
    memo: Memo,
    shard: Shard = WHOLE,
) -> Plan:
    """Place the `requested` members in a new run, or match them with those that `folder` holds.

    `settings` and `swept_keys` are what the manifest is to say of the whole sweep.
    """
    shard = own_share(shard)
    stored = folder.existing_manifest()
    begun = folder.groups_with_blocks()
    if stored:
        _require_same_origin(stored, requested, folder)
    manifest, members = _extended(stored or Manifest(), requested, folder, memo, shard)
    check_settings([member.config for member in requested], is_fork=bool(requested[0].origin))
    if not stored and begun and begun[-1] >= len(manifest.groups):
        raise InputError(
            f"{folder.path} has no run.json, and more members than this command asks for. "
            "Repeat the command that made it."
        )
    all_keys = list(dict.fromkeys([*manifest.swept_keys, *swept_keys]))
    manifest = manifest.model_copy(update={"settings": settings, "swept_keys": all_keys})

    configs = [member.config for member in members]
    groups = []
    for number, record in enumerate(manifest.groups):
        group = Group.of(folder, manifest, number, configs.__getitem__, memo)
        states = [members[member].parent_state for member in record.members]
        groups.append(replace(group, parent_states=[state for state in states if state]))
    by_programs: dict[Programs, list[Config]] = defaultdict(list)
    for group in groups:
        by_programs[group.programs] += group.configs
    for programs, alike in by_programs.items():
        require_possible(programs, alike)

    own = [group for number, group in enumerate(groups) if shard.owns(number)]
    return Plan(
        folder=folder,
        manifest=manifest,
        stored=stored,
        configs=configs,
        memo=memo,
        shard=shard,
        groups=groups,
        unfinished=[group for group in own if group.gaps()],
        begun=begun,
    )


def _extended(
    stored: Manifest, requested: Sequence[Requested], folder: RunFolder, memo: Memo, shard: Shard
) -> tuple[Manifest, list[Requested]]:
    try:
        return extend(stored, requested, memo, shard.of)
    except InputError as refusal:
        # The manifest may list members or steps that were never trained. Match without those.
        folders = [folder.group(number) for number in range(len(stored.groups))]
        try:
            return extend(without_untrained(stored, folders), requested, memo, shard.of)
        except InputError:
            raise refusal from None


def _require_same_origin(
    stored: Manifest, requested: Sequence[Requested], folder: RunFolder
) -> None:
    def starts(origins: Iterable[Origin | None]) -> set[tuple[str, int] | None]:
        return {(origin.run, origin.step) if origin else None for origin in origins}

    stored_starts = starts(member.origin for member in stored.members)
    if not stored_starts <= starts(member.origin for member in requested):
        kind = "a run" if None in stored_starts else "a fork"
        raise InputError(
            f"{folder.path} holds {kind} with another origin. Repeat the command that made it, or "
            "choose another folder."
        )
