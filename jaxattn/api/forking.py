"""A fork: a new run whose members start from another run's state."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxattn.analysis.caveats import warn_of_corrections
from jaxattn.analysis.replay import Replayer
from jaxattn.api.launch import Request
from jaxattn.errors import InputError
from jaxattn.settings.components import CodePolicy, users_classes
from jaxattn.settings.keys import agree, look_up
from jaxattn.settings.sweep import MAX_MEMBERS, expand
from jaxattn.settings.tracing import with_numbers
from jaxattn.store.blocks import State
from jaxattn.store.manifest import Member, Origin
from jaxattn.training import audit
from jaxattn.training.config import Config
from jaxattn.training.overrides import fork_uses, inherited_lengths, keys_in, warn_of_no_effect
from jaxattn.training.planning import Wanted
from jaxattn.training.workers import in_parallel


def fork_request(
    parent: Replayer,
    step: int,
    overrides: Mapping[str, Any],
    members: Sequence[int],
    exact: bool,
    begun: Sequence[Member] = (),
) -> Request:
    """Apply `overrides`, which may hold a sweep, to each of the parent's `members`.

    `begun` are the members that the fork's folder holds already.
    """
    manifest, given = parent.records.manifest, keys_in(overrides)
    children: list[tuple[int, Config]] = []
    sweeps = []
    for member in members:
        trained = parent.config(member)
        sweeps.append(expand(Config, trained.written(), overrides, CodePolicy(), strict=False))
        siblings = [one for one in begun if one.parent == member]
        children += [(member, _heir(trained, one, given, siblings)) for one in sweeps[-1].members]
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
    wanted = []
    for member, config in children:
        _require_continuable(parent, member, config, step)
        history = {key: value for key, value in manifest.swept(member).items() if key in replaced}
        size = manifest.groups[manifest.place(member)[0]].size
        wanted.append(Wanted(config, member, history, size))
    _check_parents(parent, members, step, exact)
    warn_of_corrections(parent.records)  # A fork inherits how its parent was trained.
    _warn_of_idle_overrides(parent, children, given, step)

    def forked_state(child: Wanted, fresh: State, device: Any) -> State:
        assert child.parent is not None
        state = parent.state(device, child.parent, step, exact)
        fits = _keeps_optimizer_state(parent, child.parent, child.config)
        return state if fits else State(state.params, fresh.optimizer)

    newly_swept = [key for sweep in sweeps for key in sweep.swept_keys]
    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *newly_swept]))
    listed = [
        {key: [value] for key in swept_keys if (value := look_up(settings, key)) is not None}
        for settings in each
    ]
    settings = each[0] | {"sweep": listed}
    return Request(wanted, settings, swept_keys, Origin(run=manifest.id, step=step), forked_state)


def _heir(trained: Config, child: Config, given: set[str], begun: Sequence[Member]) -> Config:
    """`child`, with what would otherwise move unasked held as it was in the parent."""
    held = inherited_lengths(trained, child, given)
    decay_end = trained.filled().train.decay_steps or 0
    follows_steps = child.train.decay_steps is None and "train.decay_steps" not in given
    if follows_steps and child.train.schedule != "constant" and child.train.steps != decay_end:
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
    """But for its length, if the schedule does not depend on that."""
    if config.train.schedule == "constant":
        config = with_numbers(config, {"train.steps": member.last_step})
    return agree(member.settings, config.to_dict())


def _require_continuable(parent: Replayer, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    trained = parent.config(member)
    parent.programs.family(config).require_weights_of(parent.programs.family(trained))
    is_same_kind = config.train.optimizer.name == trained.train.optimizer.name
    if is_same_kind and not _keeps_optimizer_state(parent, member, config):
        warnings.warn(
            "The optimiser's stored state does not fit the changed train.optimizer, so it starts "
            "afresh.",
            stacklevel=2,
        )


def _keeps_optimizer_state(parent: Replayer, member: int, config: Config) -> bool:
    old, new = (
        (one.train.optimizer.name, jax.tree.map(np.shape, parent.programs.family(one).state))
        for one in (parent.config(member), config)
    )
    return old == new


def _check_parents(parent: Replayer, members: Sequence[int], step: int, exact: bool) -> None:
    """Done now, so that a step that cannot be had here leaves no folder behind."""

    def check(group: int, device: Any) -> None:
        cohort = parent.audited(group, device)
        if any(map(users_classes, (cohort.config.task, cohort.config.model, cohort.config.train))):
            audit.check_update(cohort, device)
        parent.state(device, cohort.members[lanes[group][0]], step, exact)

    lanes = parent.records.by_group(members)
    in_parallel(check, list(lanes))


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
            uses = fork_uses(step, child.evaluate.probes)
            warn_of_no_effect(trained, child, untried, uses, parent.programs.outcomes)
