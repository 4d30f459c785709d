"""A fork: a new run whose members start from another run's state."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn.analysis.replay import Replayer
from jaxattn.api.launch import Request
from jaxattn.errors import InputError
from jaxattn.settings.components import CodePolicy
from jaxattn.settings.keys import look_up
from jaxattn.settings.sweep import MAX_MEMBERS, expand
from jaxattn.store.blocks import State
from jaxattn.store.manifest import Origin
from jaxattn.training.config import Config
from jaxattn.training.devices import seats
from jaxattn.training.planning import Wanted


def fork_request(
    parent: Replayer, step: int, overrides: Mapping[str, Any], members: Sequence[int], exact: bool
) -> Request:
    """Apply `overrides`, which may hold a sweep, to each of the parent's `members`."""
    manifest = parent.records.manifest
    children: list[tuple[int, Config]] = []
    sweeps = []
    for member in members:
        written = parent.config(member).written()
        sweeps.append(expand(Config, written, overrides, CodePolicy(), strict=False))
        children += [(member, config) for config in sweeps[-1].members]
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
    # Fetched now, so that a step that cannot be recomputed here leaves no folder behind.
    parent.state(seats()[0], members[0], step, exact)

    def forked_state(child: Wanted, fresh: State, device: Any) -> State:
        assert child.parent is not None
        state = parent.state(device, child.parent, step, exact)
        old, new = parent.config(child.parent).train.optimizer, child.config.train.optimizer
        return state if old.name == new.name else State(state.params, fresh.optimizer)

    newly_swept = [key for sweep in sweeps for key in sweep.swept_keys]
    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *newly_swept]))
    listed = [
        {key: [value] for key in swept_keys if (value := look_up(settings, key)) is not None}
        for settings in each
    ]
    settings = each[0] | {"sweep": listed}
    return Request(wanted, settings, swept_keys, Origin(run=manifest.id, step=step), forked_state)


def _require_continuable(parent: Replayer, member: int, config: Config, step: int) -> None:
    if config.train.steps <= step:
        raise InputError(
            f"train.steps ({config.train.steps}) counts from step 0, so a fork at step {step} "
            "needs more than that."
        )
    parent.programs.family(config).require_weights_of(parent.programs.family(parent.config(member)))
