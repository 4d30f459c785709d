"""A plan: what a folder is to hold, and which of its groups are still to be trained.

Making one reads the folder, and writes nothing.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxattn.errors import InputError
from jaxattn.store import WHOLE, Manifest, RunFolder, Shard
from jaxattn.store.task_data import TaskData
from jaxattn.tasks.own_data import OwnData
from jaxattn.training.config import Config
from jaxattn.training.group import Group
from jaxattn.training.plans.hosts import own_share
from jaxattn.training.plans.intervention_checks import require_possible
from jaxattn.training.plans.members import Requested, extend, without_untrained
from jaxattn.training.plans.unused_settings import check_settings
from jaxattn.training.programs import Families, Programs


@dataclass(frozen=True)
class Plan:
    """All that `execute` needs to start, resume or extend a run.

    Attributes:
        manifest: What the folder will hold.
        stored: What it held when the plan was made.
        configs: Each member's settings.
        groups: All groups of the run.
        own: Those of this process's `shard`.
        unfinished: Those of its own that lack steps.
        stored_sets: The evaluation sets that are stored, and that stored blocks depend on.
        lacks_manifest: Whether the folder has blocks but no run.json. They are used only if
            `audit.check_origin` can reproduce them.
    """

    folder: RunFolder
    manifest: Manifest
    stored: Manifest | None
    configs: list[Config]
    families: Families
    shard: Shard
    groups: list[Group]
    own: list[Group]
    unfinished: list[Group]
    stored_sets: set[int]
    lacks_manifest: bool

    @property
    def data(self) -> set[TaskData]:
        """The user's data that the members train on, of which the folder keeps a copy."""
        return {config.task.data for config in self.configs if isinstance(config.task, OwnData)}


def make_plan(
    requested: Sequence[Requested],
    heading: Manifest,
    folder: RunFolder,
    families: Families,
    shard: Shard = WHOLE,
) -> Plan:
    """Place the `requested` members in a new run, or match them with those that `folder` holds.

    `heading` has the settings, swept keys and origin that the manifest is to state.
    """
    shard = own_share(shard)
    stored = folder.existing_manifest()
    begun = folder.groups_with_blocks()
    if stored and stored.origin != heading.origin:
        raise InputError(
            f"{folder.path} holds {'a fork' if stored.origin else 'a run'} with another origin. "
            "Repeat the command that made it, or choose another folder."
        )
    before = stored or Manifest(origin=heading.origin)
    try:
        manifest, members = extend(before, requested, families, shard.of)
    except InputError as refusal:
        # The manifest may list members or steps that were never trained. Match without those.
        before = without_untrained(before, list(map(folder.group, range(len(before.groups)))))
        try:
            manifest, members = extend(before, requested, families, shard.of)
        except InputError:
            raise refusal from None
    check_settings([member.config for member in requested], is_fork=bool(heading.origin))
    if not stored and begun and begun[-1] >= len(manifest.groups):
        raise InputError(
            f"{folder.path} has no run.json, and more members than this command asks for. "
            "Repeat the command that made it."
        )
    swept_keys = list(dict.fromkeys([*before.swept_keys, *heading.swept_keys]))
    manifest = manifest.model_copy(update={"settings": heading.settings, "swept_keys": swept_keys})

    configs = [member.config for member in members]
    groups = []
    for index, record in enumerate(manifest.groups):
        grouped = [members[member] for member in record.members]
        parents = [member.parent for member in grouped if member.parent]
        group = Group.of(folder, manifest, index, configs.__getitem__, families)
        groups.append(replace(group, parents=parents))
    by_family: dict[Programs, list[Config]] = defaultdict(list)
    for group in groups:
        by_family[group.programs] += group.configs
    for programs, alike in by_family.items():
        require_possible(programs, alike)
    own = [group for index, group in enumerate(groups) if shard.owns(index)]
    in_use = {groups[index].examples_index for index in begun if index < len(before.groups)}
    stored_sets = {index for index in in_use if folder.examples_path(index).exists()}
    unfinished = list(filter(Group.gaps, own))
    lacks_manifest = bool(begun and not stored)
    return Plan(
        *(folder, manifest, stored, configs, families, shard),
        *(groups, own, unfinished, stored_sets, lacks_manifest),
    )
