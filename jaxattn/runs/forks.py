"""A fork: a new run whose members start from another run's state."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.timelines import timelines_of
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings import MAX_MEMBERS, CodePolicy, expand, look_up, users_classes, with_numbers
from jaxattn.store import GroupFolder, Manifest, Origin, RunFolder, State
from jaxattn.store.migrations import upgraded_state
from jaxattn.training.code_changes import check_update
from jaxattn.training.config import Config
from jaxattn.training.group import unstack
from jaxattn.training.plans.members import Requested
from jaxattn.training.plans.overrides import (
    fork_uses,
    inherited_lengths,
    keys_in,
    require_untrained_examples,
    warn_of_no_effect,
)
from jaxattn.training.plans.plan import Plan, make_plan
from jaxattn.training.programs import Programs
from jaxattn.training.recomputing import measured_state

Children = Sequence[tuple[int, Config]]  # Each with its parent member.


def plan_fork(
    parent: RunHistory, steps: Mapping[int, int], overrides: Mapping[str, Any], folder: RunFolder
) -> Plan:
    """Apply `overrides`, which may hold a sweep, to each parent member at its own step."""
    manifest = parent.records.manifest
    steps = {member: _checked_step(parent, member, step) for member, step in steps.items()}
    children, newly_swept = _children(parent, list(steps), overrides)
    for member, config in children:
        _require_continuable(parent, member, config, steps[member])
    needed = _parents_to_fetch(folder, [member for member, _ in children])
    states, distances = _parents_states(parent, {member: steps[member] for member in needed})

    replaced = _replaced_keys(manifest, children)
    heirs = [
        member for member, config in children if _is_judged_alike(parent.config(member), config)
    ]
    timelines = timelines_of(parent.records, {}, lambda: parent, True, heirs) if heirs else []
    timeline_of = {timeline.member: timeline for timeline in timelines}
    requested = []
    for member, config in children:
        group = parent.group(member)
        swept = manifest.swept(member)
        origin = Origin(
            run=manifest.id,
            member=member,
            step=steps[member],
            swept={key: value for key, value in swept.items() if key in replaced},
            distance=distances.get(member),
        )
        if _is_judged_alike(parent.config(member), config):
            origin = _with_phases(origin, timeline_of[member])
        state = states.get(member)
        if state and not Programs.of(config, parent.memo).takes_opt_state_of(group.programs):
            state = State(state.params, opt_state={})
        requested.append(Requested(config, origin, state, parent_width=group.size))
    parent.records.warn_of_corrections()  # A fork inherits how its parent was trained.
    _warn_of_unused_overrides(parent, children, keys_in(overrides), steps)

    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *newly_swept]))
    settings = _as_one_sweep(children, swept_keys)
    try:
        plan = make_plan(requested, settings, swept_keys, folder, parent.memo)
    except InputError as refusal:
        raise InputError(f"{refusal}{_how_to_resume(folder, requested)}") from None
    return _with_stored_origins(plan)


def _is_judged_alike(trained: Config, child: Config) -> bool:
    """Under another task or other rules, the parent's phases say nothing of the fork."""
    return trained.evaluation_key() == child.evaluation_key() and trained.phases == child.phases


def _with_phases(origin: Origin, parent: Timeline) -> Origin:
    phases = []
    for phase in parent.phases:
        if phase.start < origin.step:
            cut = phase.model_copy(update={"end": min(phase.end, origin.step)})
            phases.append(cut.model_dump(mode="json"))
    return origin.model_copy(update={"phases": phases, "rules": parent.rules.to_dict()})


def _checked_step(parent: RunHistory, member: int, step: int) -> int:
    group, _ = parent.records.manifest.place(member)
    (checked,) = parent.records.steps([step], [group])
    return checked


def _children(
    parent: RunHistory, members: Sequence[int], overrides: Mapping[str, Any]
) -> tuple[Children, list[str]]:
    """The children of these members, and the keys that the overrides sweep."""
    given = keys_in(overrides)
    children = []
    sweeps = []
    for member in members:
        trained = parent.config(member)
        sweep = expand(Config, trained.written(), overrides, CodePolicy(), strict=False)
        sweeps.append(sweep)
        children += [(member, _inherit(trained, child, given)) for child in sweep.members]
        if len(children) > MAX_MEMBERS:
            raise InputError(f"The fork has over {MAX_MEMBERS:,} members. Choose fewer parents.")
    for key, message in sweeps[0].unused.items():
        if all(key in sweep.unused for sweep in sweeps):
            raise InputError(message)
    return children, [key for sweep in sweeps for key in sweep.swept_keys]


def _replaced_keys(manifest: Manifest, children: Children) -> set[str]:
    """Children of parents that differed in such a key are not replicates of one another."""
    replaced = set()
    for member, config in children:
        settings = config.to_dict()
        for key, value in manifest.swept(member).items():
            if look_up(settings, key) != value:
                replaced.add(key)
    return replaced


def _as_one_sweep(children: Children, swept_keys: Sequence[str]) -> dict[str, Any]:
    listed = []
    for _, config in children:
        settings = config.to_dict()
        values = {key: look_up(settings, key) for key in swept_keys}
        listed.append({key: [value] for key, value in values.items() if value is not None})
    _, first = children[0]
    return first.to_dict() | {"sweep": listed}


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


def _how_to_resume(folder: RunFolder, requested: Sequence[Requested]) -> str:
    """Name the values that a stored fork has for the settings that a new one would inherit."""
    stored = folder.existing_manifest()
    if stored is None or not stored.members or stored.members[0].origin is None:
        return ""
    first = stored.members[0]
    asked = [child.config for child in requested if _is_same_place(child.origin, first.origin)]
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


def _is_same_place(one: Origin | None, other: Origin | None) -> bool:
    if one is None or other is None:
        return False
    return (one.run, one.member, one.step) == (other.run, other.member, other.step)


def _require_continuable(parent: RunHistory, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    trained = parent.config(member)
    old = Programs.of(trained, parent.memo)
    new = Programs.of(config, parent.memo)
    new.require_weights_of(old)
    require_untrained_examples(trained, config)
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
        for number, group in enumerate(stored.groups):
            if _has_first_step(folder.group(number), stored.first_step(number)):
                origins = [stored.members[member].origin for member in group.members]
                lacking.subtract(origin.member for origin in origins if origin)
    return sorted(member for member, count in lacking.items() if count > 0)


def _has_first_step(folder: GroupFolder, first_step: int) -> bool:
    return any(block.first == first_step for block in folder.blocks())


def _parents_states(
    parent: RunHistory, steps: Mapping[int, int]
) -> tuple[dict[int, State], dict[int, float]]:
    """Each member's state at its step, and for those that are copies, their distance.

    They are fetched now, so that a step that cannot be had here leaves no folder behind.
    """
    states = {}
    distances = {}

    def fetch(members: list[int], device: Any) -> None:
        group = parent.group(members[0], device)
        if any(map(users_classes, (group.config.task, group.config.model, group.config.train))):
            check_update(group, device)
        indices_at = defaultdict(list)
        for member in members:
            indices_at[steps[member]].append(group.members.index(member))
        for step, indices in indices_at.items():
            state, of_copies = measured_state(group, device, step, indices, parent.exact)
            state = upgraded_state(state, group.programs.state.opt_state)
            for index in indices:
                states[group.members[index]] = unstack(state, index)
            for index, distance in of_copies.items():
                distances[group.members[index]] = distance

    in_parallel(fetch, list(parent.records.by_group(list(steps)).values()))
    return states, distances


def _with_stored_origins(plan: Plan) -> Plan:
    """A member that has begun keeps the record of the state that it began from."""
    members = list(plan.manifest.members)
    for group in plan.groups:
        if plan.stored and _has_first_step(group.folder, group.first_step):
            for member in group.members:
                origin = plan.stored.members[member].origin
                members[member] = members[member].model_copy(update={"origin": origin})
    return replace(plan, manifest=plan.manifest.model_copy(update={"members": members}))


def _warn_of_unused_overrides(
    parent: RunHistory, children: Children, given: set[str], steps: Mapping[int, int]
) -> None:
    """Each key is tried once for each compile key, on the first child in which it differs."""
    tried: set[tuple[str, str]] = set()
    for member, child in children:
        trained = parent.config(member)
        compile_key = child.compile_key()
        old = trained.to_dict()
        new = child.to_dict()
        keys = {key for key in given if look_up(old, key) != look_up(new, key)}
        untried = [key for key in keys if (compile_key, key) not in tried]
        if untried:
            tried.update((compile_key, key) for key in untried)
            uses = fork_uses(steps[member], child)
            warn_of_no_effect(trained, child, untried, uses, parent.memo)
