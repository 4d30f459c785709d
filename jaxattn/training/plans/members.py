"""Placing members in groups, and deciding whether new settings extend a stored run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.runtime.compiling import Memo
from jaxattn.settings import CodePolicy, Flat, differences, flatten, validate, with_numbers
from jaxattn.store import GroupFolder, GroupRecord, Manifest, Member, Origin, State
from jaxattn.store.manifest import SET_KEYS, without_paths
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs
from jaxattn.training.sizes import group_sizes, in_groups_of, is_worth_keeping


class Requested(NamedTuple):
    """A member that the user asks for.

    Attributes:
        origin: In a fork, the member that it continues.
        parent_state: That member's state there, unless this one has stored its own.
        parent_width: The size of that member's group.
    """

    config: Config
    origin: Origin | None = None
    parent_state: State | None = None
    parent_width: int | None = None


def extend(
    stored: Manifest, requested: Sequence[Requested], memo: Memo, shards: int = 1
) -> tuple[Manifest, list[Requested]]:
    """The manifest with all of `requested` in it, and those by member id. Ids are append-only."""
    continued = _match(stored, requested)
    taken = set(map(id, continued))
    everyone = [*continued, *(member for member in requested if id(member) not in taken)]
    everyone = [_with_rule(member) for member in everyone]

    sets: dict[str, int] = {}
    members = [
        Member(
            settings=member.config.to_dict(),
            examples=sets.setdefault(member.config.evaluation_key(), len(sets)),
            origin=member.origin,
        )
        for member in everyone
    ]
    for group in stored.groups:
        if len({members[member].last_step for member in group.members}) > 1:
            raise InputError(
                f"Members {group.members} train together. Give them equal train.steps."
            )
    groups = [*stored.groups, *_new_groups(stored, everyone, memo, shards)]
    return stored.model_copy(update={"members": members, "groups": groups}), everyone


def _with_rule(member: Requested) -> Requested:
    """Name the stratum that decides its phases."""
    named = with_numbers(member.config, {"phases.by": member.config.judged_by()})
    return member._replace(config=named)


def without_untrained(stored: Manifest, folders: Sequence[GroupFolder]) -> Manifest:
    """What must be kept of a run, given its groups' folders, if an extension is taken back."""
    groups = list(stored.groups)
    for count in reversed(range(len(groups))):
        if folders[count].blocks():
            break
        earlier = [member for group in stored.groups[:count] for member in group.members]
        if sorted(earlier) == list(range(len(earlier))):  # Ids must stay consecutive.
            groups = stored.groups[:count]
    members = [member.model_copy(deep=True) for member in stored.members]
    for group, folder in zip(groups, folders, strict=False):
        earliest = _earliest_end(folder)
        for number in group.members:
            train = members[number].settings["train"]
            decay_steps = train["steps"] if train["decay_steps"] is None else train["decay_steps"]
            train |= {"decay_steps": decay_steps, "steps": min(train["steps"], earliest)}
    members = members[: sum(len(group.members) for group in groups)]
    return stored.model_copy(update={"members": members, "groups": groups})


def _earliest_end(folder: GroupFolder) -> int:
    """A run's last step must be evaluated, so it can end at its last saved step only if that is."""
    blocks = folder.blocks()
    if not blocks:
        return 0
    block = blocks[-1]
    is_evaluated = block.last in block.table("evaluations").steps
    return block.last if is_evaluated else block.last + 1


def _new_groups(
    stored: Manifest, everyone: Sequence[Requested], memo: Memo, shards: int
) -> list[GroupRecord]:
    sizes = {everyone[group.members[0]].config.compile_key(): group.size for group in stored.groups}
    alike: dict[Any, list[int]] = defaultdict(list)
    for number in range(len(stored.members), len(everyone)):
        member = everyone[number]
        config = member.config
        first_step = member.origin.step if member.origin else 0
        schedules = (first_step, config.train.steps, config.checkpoint, config.evaluate)
        alike[config.compile_key(), member.parent_width, schedules].append(number)
    groups = []
    for (key, inherited, _), numbers in alike.items():
        config = everyone[numbers[0]].config
        earlier = inherited or sizes.get(key)
        size, counts = _division(len(numbers), config, Programs.of(config, memo), earlier, shards)
        sizes[key] = size
        left = iter(numbers)
        groups += [GroupRecord(members=list(islice(left, count)), size=size) for count in counts]
    return groups


def _division(
    members: int, config: Config, programs: Programs, earlier_width: int | None, shards: int
) -> tuple[int, list[int]]:
    """The width of these members' groups, and how many members each has."""
    width = config.train.group_size
    if width:
        return width, in_groups_of(width, members)
    best = group_sizes(members, programs.param_bytes, programs.working_bytes, shards)
    if earlier_width and is_worth_keeping(earlier_width):
        return earlier_width, in_groups_of(earlier_width, members)
    return best[0], best


def _identity(settings: dict[str, Any], origin: Origin | None) -> Flat:
    """What must stay the same for a stored step to stay true."""
    identity = flatten(settings | {"task": without_paths(settings["task"])})
    derived = ("phases.by", "phases.adopt_shortcuts", *(f"evaluate.{key}" for key in SET_KEYS))
    identity = {key: value for key, value in identity.items() if not key.startswith(derived)}
    if origin:
        identity["parent"] = origin.member
        identity["parent.step"] = origin.step
        identity |= origin.labels
        identity["graft"] = origin.graft
    return identity


def _stored_identity(member: Member) -> Flat:
    try:
        policy = CodePolicy(may_import=False, stored_data=str)  # Only the data's digest matters.
        settings = validate(Config, member.settings, policy).filled().to_dict()
    except InputError:  # It names code that the new settings do not, so it will not match anyway.
        settings = member.settings
    return _identity(settings, member.origin)


def _match(stored: Manifest, requested: Sequence[Requested]) -> list[Requested]:
    """The requested member that continues each stored one."""

    def key(identity: Flat) -> str:
        return json.dumps(identity | {"train.steps": None}, sort_keys=True)

    identities = [_identity(one.config.filled().to_dict(), one.origin) for one in requested]
    candidates = defaultdict(list)
    for identity, one in zip(identities, requested, strict=True):
        candidates[key(identity)].append(one)

    matched: dict[int, Requested] = {}
    # Longest first, so that in a sweep over lengths each member finds its own.
    for number, member in sorted(enumerate(stored.members), key=lambda pair: -pair[1].last_step):
        identity = _stored_identity(member)
        rivals = candidates[key(identity)]
        long_enough = [one for one in rivals if one.config.train.steps >= member.last_step]
        if not long_enough:
            raise _refusal(stored, number, identity, identities)
        matched[number] = min(long_enough, key=lambda one: one.config.train.steps)
        rivals[:] = [one for one in rivals if one is not matched[number]]
    return [matched[number] for number in range(len(stored.members))]


def _refusal(stored: Manifest, number: int, identity: Flat, asked: Sequence[Flat]) -> InputError:
    changes = min((differences(identity, other) for other in asked), key=len)
    if {key for key in changes if key.startswith("task.")} == {"task.data"}:
        path = stored.members[number].settings["task"].get("path")
        return InputError(
            f"The data has changed since this run was stored from {path or 'arrays'}. Restore it, "
            "or train in another folder. The run has its own copy, so it still replays and forks."
        )
    if changes.get("data_seed") == changes.get("seed"):
        changes.pop("data_seed", None)
    if set(changes) == {"train.steps", "train.decay_steps"}:
        old, new = changes["train.steps"]
        if new > old:
            return InputError(
                f"Going from {old} to {new} steps would change the learning-rate schedule of the "
                "stored steps. Use `jaxattn fork` to go on under a new schedule, or keep this one "
                f"with train.decay_steps={identity['train.decay_steps']}."
            )
    if changes.get("train.decay_steps") == changes.get("train.steps"):
        changes.pop("train.decay_steps", None)
    shown = "; ".join(f"{key} was {old}, is now {new}" for key, (old, new) in changes.items())
    return InputError(
        f"This folder holds a run with other settings (member {number}: {shown or 'left out'}). "
        "A run can only gain members or steps, so list the stored values too. Otherwise choose "
        "another --out, or use `jaxattn fork`."
    )
