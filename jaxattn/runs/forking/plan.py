"""The plan of a fork: each member's origin, and its first state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jaxattn.analysis.accounts.forks import changes_between
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.runs.forking.branches import Branch
from jaxattn.runs.forking.children import Child, children_of
from jaxattn.runs.forking.grafts import grafted
from jaxattn.runs.run_history import Place, RunHistory
from jaxattn.runs.timelines import timelines_of
from jaxattn.settings import look_up
from jaxattn.store import WHOLE, GroupFolder, Manifest, Origin, RunFolder, Shard, State
from jaxattn.training.config import Config
from jaxattn.training.plans.members import Requested
from jaxattn.training.plans.plan import Plan, make_plan
from jaxattn.training.programs import Programs


def plan_fork(
    parent: RunHistory,
    branches: Sequence[Branch],
    folder: RunFolder,
    shard: Shard = WHOLE,
    with_states: bool = True,
) -> Plan:
    """Place the branches' members in `folder`. Without states, the plan can only be looked at."""
    children, newly_swept = children_of(parent, branches)
    origins = _origins(parent, children)
    needed = _places_to_fetch(folder, origins) if with_states else set()
    # They are fetched now, so that a step that cannot be had here leaves no folder behind.
    states, distances = parent.states(needed)

    requested = []
    for child, origin in zip(children, origins, strict=True):
        copies = [distances[place] for place in _places_of(origin) if place in distances]
        request = Requested(
            config=child.config,
            origin=origin.model_copy(update={"distance": max(copies, default=None)}),
            parent_state=_first_state(parent, child, origin, states),
            parent_width=parent.group(origin.member).size,
        )
        requested.append(request)
    parent.records.warn_of_corrections()  # A fork inherits how its parent was trained.

    swept_keys = list(dict.fromkeys([*parent.records.manifest.swept_keys, *newly_swept]))
    settings = _as_one_sweep(children, swept_keys)
    try:
        plan = make_plan(requested, settings, swept_keys, folder, parent.memo, shard)
    except InputError as refusal:
        raise InputError(f"{refusal}{_how_to_resume(folder, requested)}") from None
    return _with_stored_origins(plan)


def _origins(parent: RunHistory, children: Sequence[Child]) -> list[Origin]:
    manifest = parent.records.manifest
    replaced = _replaced_keys(manifest, children)
    inherits = [_is_judged_alike(parent.config(one.parent), config) for one, config in children]
    heirs = [child.branch.parent for child, does in zip(children, inherits, strict=True) if does]
    timelines = timelines_of(parent.records, {}, lambda: parent, True, heirs) if heirs else []
    timeline_of = {timeline.member: timeline for timeline in timelines}
    origins = []
    for (branch, config), has_phases in zip(children, inherits, strict=True):
        swept = manifest.swept(branch.parent)
        origin = Origin(
            run=manifest.id,
            member=branch.parent,
            step=branch.step,
            swept={key: value for key, value in swept.items() if key in replaced},
            labels=dict(branch.labels),
            graft=branch.graft.to_dict() if branch.graft else None,
            changed=changes_between(parent.config(branch.parent).to_dict(), config.to_dict()),
        )
        origins.append(_with_phases(origin, timeline_of[branch.parent]) if has_phases else origin)
    return origins


def _first_state(
    parent: RunHistory, child: Child, origin: Origin, states: Mapping[Place, State]
) -> State | None:
    places = _places_of(origin)
    if not all(place in states for place in places):
        return None
    programs = parent.group(origin.member).programs
    state = states[places[0]]
    if child.branch.graft:
        state = grafted(state, states[places[1]], child.branch.graft, programs)
    if Programs.of(child.config, parent.memo).takes_opt_state_of(programs):
        return state
    return State(state.params, opt_state={})


def _places_of(origin: Origin) -> list[Place]:
    """Where a member's first state comes from: its parent, and any donor."""
    places = [(origin.member, origin.step)]
    if origin.graft:
        places.append((origin.graft["member"], origin.graft["step"]))
    return places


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


def _replaced_keys(manifest: Manifest, children: Sequence[Child]) -> set[str]:
    """Children of parents that differed in such a key are not replicates of one another."""
    replaced = set()
    for branch, config in children:
        settings = config.to_dict()
        for key, value in manifest.swept(branch.parent).items():
            if look_up(settings, key) != value:
                replaced.add(key)
    return replaced


def _as_one_sweep(children: Sequence[Child], swept_keys: Sequence[str]) -> dict[str, Any]:
    listed = []
    for _, config in children:
        settings = config.to_dict()
        values = {key: look_up(settings, key) for key in swept_keys}
        listed.append({key: [value] for key, value in values.items() if value is not None})
    _, first = children[0]
    return first.to_dict() | {"sweep": listed}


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


def _places_to_fetch(folder: RunFolder, origins: Sequence[Origin]) -> set[Place]:
    """Those that some member needs whose first step is not stored yet."""
    lacking = Counter(place for origin in origins for place in _places_of(origin))
    stored = folder.existing_manifest()
    if stored is not None:
        for number, group in enumerate(stored.groups):
            if _has_first_step(folder.group(number), stored.first_step(number)):
                begun = [stored.members[member].origin for member in group.members]
                lacking.subtract(place for one in begun if one for place in _places_of(one))
    return {place for place, count in lacking.items() if count > 0}


def _has_first_step(folder: GroupFolder, first_step: int) -> bool:
    return any(block.first == first_step for block in folder.blocks())


def _with_stored_origins(plan: Plan) -> Plan:
    """A member that has begun keeps the record of the state that it began from."""
    members = list(plan.manifest.members)
    for group in plan.groups:
        if plan.stored and _has_first_step(group.folder, group.first_step):
            for member in group.members:
                origin = plan.stored.members[member].origin
                members[member] = members[member].model_copy(update={"origin": origin})
    return replace(plan, manifest=plan.manifest.model_copy(update={"members": members}))
