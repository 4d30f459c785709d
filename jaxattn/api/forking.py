"""A fork: a new run whose members start from another run's state."""

import warnings
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import jax

from jaxattn.analysis.caveats import warn_of_corrections
from jaxattn.analysis.replay import Replayer
from jaxattn.errors import InputError
from jaxattn.settings import (
    MAX_MEMBERS,
    CodePolicy,
    agree,
    expand,
    look_up,
    users_classes,
    with_numbers,
)
from jaxattn.store import Manifest, Member, Origin, RunFolder, State
from jaxattn.training import audit
from jaxattn.training.config import Config
from jaxattn.training.group import Parent
from jaxattn.training.grouping import Requested
from jaxattn.training.overrides import (
    fork_uses,
    inherited_lengths,
    keys_in,
    warn_of_no_effect,
    warn_of_trained_examples,
)
from jaxattn.training.plan import Plan, make_plan
from jaxattn.training.recomputing import state_at
from jaxattn.training.workers import in_parallel


def plan_fork(
    parent: Replayer,
    step: int,
    overrides: Mapping[str, Any],
    members: Sequence[int],
    exact: bool,
    folder: RunFolder,
) -> Plan:
    """Apply `overrides`, which may hold a sweep, to each of the parent's `members`."""
    for group in parent.records.by_group(members):
        (step,) = parent.records.steps([step], [group])
    begun = stored.members if (stored := folder.existing_manifest()) else []
    manifest, given = parent.records.manifest, keys_in(overrides)
    children: list[tuple[int, Config]] = []
    sweeps = []
    for member in members:
        trained = parent.config(member)
        sweeps.append(expand(Config, trained.written(), overrides, CodePolicy(), strict=False))
        siblings = [one for one in begun if one.parent == member]
        children += [
            (member, _inherit(trained, one, given, siblings)) for one in sweeps[-1].members
        ]
        if len(children) > MAX_MEMBERS:
            raise InputError(f"The fork has over {MAX_MEMBERS:,} members. Choose fewer parents.")
    for key, message in sweeps[0].unused.items():
        if all(key in sweep.unused for sweep in sweeps):
            raise InputError(message)

    each = [config.to_dict() for _, config in children]
    # Children of parents that differed in such a key are not replicates of one another.
    replaced = {
        key
        for (member, _), settings in zip(children, each, strict=True)
        for key, value in manifest.swept(member).items()
        if look_up(settings, key) != value
    }
    for member, config in children:
        _require_continuable(parent, member, config, step)
    requested, states = [], _parents_states(parent, members, step, exact)
    for member, config in children:
        history = {key: value for key, value in manifest.swept(member).items() if key in replaced}
        requested.append(
            Requested(config, Parent(member, parent.group_of(member), history, states[member]))
        )
    warn_of_corrections(parent.records)  # A fork inherits how its parent was trained.
    _warn_of_idle_overrides(parent, children, given, step)

    newly_swept = [key for sweep in sweeps for key in sweep.swept_keys]
    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *newly_swept]))
    listed = [
        {key: [value] for key in swept_keys if (value := look_up(settings, key)) is not None}
        for settings in each
    ]
    settings, origin = each[0] | {"sweep": listed}, Origin(run=manifest.id, step=step)
    heading = Manifest(settings=settings, swept_keys=swept_keys, origin=origin)
    return make_plan(requested, heading, folder, parent.families)


def _inherit(trained: Config, child: Config, given: set[str], begun: Sequence[Member]) -> Config:
    """Pin `decay_steps` and `trained_lengths` to the parent's, lest an override move them too."""
    held = inherited_lengths(trained, child, given)
    decay_end = trained.filled().train.decay_steps or 0
    follows_steps = child.train.decay_steps is None and "train.decay_steps" not in given
    if follows_steps and child.train.decays and child.train.steps != decay_end:
        if child.train.steps < decay_end:
            held["train.decay_steps"] = decay_end
        else:
            warnings.warn(
                f"In this fork the learning rate decays until step {child.train.steps}, so it is "
                "not the parent's. Set train.decay_steps to choose that step.",
                stacklevel=2,
            )
    if held and any(_was_begun_as(member, child) for member in begun):
        warnings.warn(
            f"This fork was begun without its parent's {' and '.join(held)}, and goes on so. To "
            "keep the parent's, fork into a new folder.",
            stacklevel=2,
        )
        return child
    return with_numbers(child, held)


def _was_begun_as(member: Member, config: Config) -> bool:
    """Whether a stored member has these settings. Its length counts only if the rate decays."""
    if not config.train.decays:
        config = with_numbers(config, {"train.steps": member.last_step})
    return agree(member.settings, config.to_dict())


def _require_continuable(parent: Replayer, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    trained = parent.config(member)
    old, new = parent.families.of(trained), parent.families.of(config)
    new.require_weights_of(old)
    warn_of_trained_examples(trained, config)
    for key in ("steering", "curriculum"):
        for at, one in enumerate(getattr(config.train, key)):
            if one not in getattr(trained.train, key) and (one.stop or step + 1) <= step:
                raise InputError(
                    f"train.{key}.{at} stops at step {one.stop}, and the fork begins at {step}, so "
                    "it would never act. A fork's steps keep their numbers, so stop it later."
                )
    is_same_kind = config.train.optimizer.name == trained.train.optimizer.name
    if is_same_kind and not new.takes_opt_state_of(old):
        warnings.warn(
            "The optimiser's stored state does not fit the changed train.optimizer, so it starts "
            "afresh.",
            stacklevel=2,
        )


def _parents_states(
    parent: Replayer, members: Sequence[int], step: int, exact: bool
) -> dict[int, State]:
    """Fetched now, so that a step that cannot be had here leaves no folder behind."""

    def fetch(job: tuple[int, list[int]], device: Any) -> dict[int, State]:
        index, lanes = job
        group = parent.audited(parent.records.manifest.groups[index].members[0], device)
        if any(map(users_classes, (group.config.task, group.config.model, group.config.train))):
            audit.check_update(group, device)
        state = state_at(group, device, step, lanes, exact)
        return {group.members[lane]: jax.tree.map(itemgetter(lane), state) for lane in lanes}

    found = in_parallel(fetch, list(parent.records.by_group(members).items()))
    return {member: state for states in found for member, state in states.items()}


def _warn_of_idle_overrides(
    parent: Replayer, children: Sequence[tuple[int, Config]], given: set[str], step: int
) -> None:
    """Each key is tried once for each family, on the first child in which it differs."""
    tried: set[tuple[str, str]] = set()
    for member, child in children:
        trained, family = parent.config(member), child.family()
        old, new = trained.to_dict(), child.to_dict()
        keys = {key for key in given if look_up(old, key) != look_up(new, key)}
        if untried := [key for key in keys if (family, key) not in tried]:
            tried.update((family, key) for key in untried)
            uses = fork_uses(step, child)
            warn_of_no_effect(trained, child, untried, uses, parent.families.outcomes)
