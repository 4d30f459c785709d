"""A fork: a new run whose members start from another run's state."""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import jax

from jaxattn.errors import InputError
from jaxattn.runs.caveats import warn_of_corrections
from jaxattn.runs.run_history import Replayer
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings import (
    MAX_MEMBERS,
    CodePolicy,
    expand,
    look_up,
    users_classes,
    with_numbers,
)
from jaxattn.store import GroupFolder, Manifest, Origin, RunFolder, State
from jaxattn.training import code_changes
from jaxattn.training.config import Config
from jaxattn.training.group import Parent
from jaxattn.training.plans.members import Requested
from jaxattn.training.plans.overrides import (
    fork_uses,
    inherited_lengths,
    keys_in,
    warn_of_no_effect,
    warn_of_trained_examples,
)
from jaxattn.training.plans.plan import Plan, make_plan
from jaxattn.training.recomputing import measured_state

_NOT_NEEDED = State(params={}, opt_state={})  # For a child that has stored a state of its own.


class _Fetched(NamedTuple):
    """A parent's state at the fork's step, and its distance from training's if it is a copy."""

    state: State
    distance: float | None


def plan_fork(
    parent: Replayer,
    step: int,
    overrides: Mapping[str, Any],
    members: Sequence[int],
    exact: bool | None,
    folder: RunFolder,
) -> Plan:
    """Apply `overrides`, which may hold a sweep, to each of the parent's `members`."""
    for group in parent.records.by_group(members):
        (step,) = parent.records.steps([step], [group])
    manifest = parent.records.manifest
    given = keys_in(overrides)
    children: list[tuple[int, Config]] = []
    sweeps = []
    for member in members:
        trained = parent.config(member)
        sweeps.append(expand(Config, trained.written(), overrides, CodePolicy(), strict=False))
        children += [(member, _inherit(trained, one, given)) for one in sweeps[-1].members]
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
    needed = _parents_to_fetch(folder, [member for member, _ in children])
    fetched = _parents_states(parent, needed, step, exact)
    requested = []
    for member, config in children:
        history = {key: value for key, value in manifest.swept(member).items() if key in replaced}
        state = fetched[member].state if member in fetched else _NOT_NEEDED
        requested.append(Requested(config, Parent(member, parent.group_of(member), history, state)))
    warn_of_corrections(parent.records)  # A fork inherits how its parent was trained.
    _warn_of_unused_overrides(parent, children, given, step)

    newly_swept = [key for sweep in sweeps for key in sweep.swept_keys]
    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *newly_swept]))
    listed = []
    for written in each:
        values = {key: look_up(written, key) for key in swept_keys}
        listed.append({key: [value] for key, value in values.items() if value is not None})
    settings = each[0] | {"sweep": listed}
    origin = Origin(run=manifest.id, step=step)
    heading = Manifest(settings=settings, swept_keys=swept_keys, origin=origin)
    try:
        plan = make_plan(requested, heading, folder, parent.families)
    except InputError as refusal:
        raise InputError(f"{refusal}{_how_to_resume(folder, origin, children)}") from None
    return _with_distances(plan, fetched)


def _inherit(trained: Config, child: Config, given: set[str]) -> Config:
    """Pin `decay_steps` and `trained_lengths` to the parent's, lest an override move them too."""
    held = inherited_lengths(trained, child, given)
    decay_end = trained.filled().train.decay_steps or 0
    follows_steps = child.train.decay_steps is None and "train.decay_steps" not in given
    if follows_steps and trained.train.decays and child.train.decays:
        if child.train.steps > decay_end:
            raise InputError(
                f"The parent's learning rate decays until step {decay_end}, and a fork to step "
                f"{child.train.steps} must say where its own decay ends. "
                f"train.decay_steps={decay_end} keeps the parent's rates. "
                f"train.decay_steps={child.train.steps} stretches the decay, so the rate jumps up "
                "at the fork. A longer fork that was begun without this setting has the latter."
            )
        if child.train.steps < decay_end:
            held["train.decay_steps"] = decay_end
    return with_numbers(child, held)


def _how_to_resume(
    folder: RunFolder, origin: Origin, children: Sequence[tuple[int, Config]]
) -> str:
    """Name the values that a stored fork has for the settings that a new one would inherit."""
    stored = folder.existing_manifest()
    if stored is None or stored.origin != origin or not stored.members:
        return ""
    first = stored.members[0]
    asked = [config for member, config in children if member == first.parent]
    assignments = []
    decay_end = first.settings["train"]["decay_steps"]
    if decay_end is None:
        decay_end = first.last_step
    ends = [config.filled().train.decay_steps for config in asked if config.train.decays]
    if ends and decay_end not in ends:
        assignments.append(f"train.decay_steps={decay_end}")
    if not first.settings.get("trained_lengths") and any(one.trained_lengths for one in asked):
        assignments.append("trained_lengths=null")
    if not assignments:
        return ""
    return f" To go on with the stored fork, add: {' '.join(assignments)}"


def _require_continuable(parent: Replayer, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    trained = parent.config(member)
    old = parent.families.of(trained)
    new = parent.families.of(config)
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


def _parents_to_fetch(folder: RunFolder, parents: Sequence[int]) -> list[int]:
    """Of each child's parent, those that have a child whose first step is not stored yet."""
    lacking = Counter(parents)
    stored = folder.existing_manifest()
    if stored is not None:
        for index, group in enumerate(stored.groups):
            if _has_first_step(folder.group(index), stored.first_step):
                lacking.subtract(stored.members[member].parent or 0 for member in group.members)
    return sorted(member for member, count in lacking.items() if count > 0)


def _has_first_step(folder: GroupFolder, first_step: int) -> bool:
    return any(block.first == first_step for block in folder.blocks())


def _parents_states(
    parent: Replayer, members: Sequence[int], step: int, exact: bool | None
) -> dict[int, _Fetched]:
    """Fetched now, so that a step that cannot be had here leaves no folder behind."""

    def fetch(job: tuple[int, list[int]], device: Any) -> dict[int, _Fetched]:
        index, lanes = job
        group = parent.audited(parent.records.manifest.groups[index].members[0], device)
        if any(map(users_classes, (group.config.task, group.config.model, group.config.train))):
            code_changes.check_update(group, device)
        state, distances = measured_state(group, device, step, lanes, exact)
        fetched = {}
        for lane in lanes:
            own = jax.tree.map(itemgetter(lane), state)
            fetched[group.members[lane]] = _Fetched(own, distances.get(lane))
        return fetched

    found = in_parallel(fetch, list(parent.records.by_group(members).items()))
    return {member: one for of_group in found for member, one in of_group.items()}


def _with_distances(plan: Plan, fetched: Mapping[int, _Fetched]) -> Plan:
    """Record in the manifest which members begin from a copy of their parent's state."""
    distances = {}
    for group in plan.groups:
        is_begun = _has_first_step(group.folder, group.first_step)
        for member, parent in zip(group.members, group.parents, strict=True):
            if plan.stored and is_begun:
                distance = plan.stored.origin_distances.get(member)
            else:
                distance = fetched[parent.member].distance
            if distance is not None:
                distances[member] = distance
    return replace(plan, manifest=plan.manifest.model_copy(update={"origin_distances": distances}))


def _warn_of_unused_overrides(
    parent: Replayer, children: Sequence[tuple[int, Config]], given: set[str], step: int
) -> None:
    """Each key is tried once for each family, on the first child in which it differs."""
    tried: set[tuple[str, str]] = set()
    for member, child in children:
        trained = parent.config(member)
        programs = child.compile_key()
        old = trained.to_dict()
        new = child.to_dict()
        keys = {key for key in given if look_up(old, key) != look_up(new, key)}
        untried = [key for key in keys if (programs, key) not in tried]
        if untried:
            tried.update((programs, key) for key in untried)
            uses = fork_uses(step, child)
            warn_of_no_effect(trained, child, untried, uses, parent.families.outcomes)
