"""A fork: a new run whose members start from another run's state."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxattn.analysis.replay import Replayer
from jaxattn.api.launch import Request
from jaxattn.errors import InputError
from jaxattn.settings.components import CodePolicy
from jaxattn.settings.keys import differences, look_up
from jaxattn.settings.sweep import MAX_MEMBERS, expand
from jaxattn.store.blocks import State
from jaxattn.store.manifest import Origin
from jaxattn.training.config import Config
from jaxattn.training.planning import Wanted
from jaxattn.training.workers import seats


def fork_request(
    parent: Replayer, step: int, overrides: Mapping[str, Any], members: Sequence[int], exact: bool
) -> Request:
    """Apply `overrides`, which may hold a sweep, to each of the parent's `members`."""
    manifest = parent.records.manifest
    wanted: list[Wanted] = []
    for member in members:
        group = manifest.groups[manifest.place(member)[0]]
        sweep = expand(Config, parent.config(member).written(), overrides, CodePolicy())
        for config in sweep.members:
            _require_continuable(parent, member, config, step)
            wanted.append(Wanted(config, member, manifest.swept(member), group.size))
        if len(wanted) > MAX_MEMBERS:
            raise InputError(f"The fork has over {MAX_MEMBERS:,} members. Choose fewer parents.")
    # Fetched now, so that a step that cannot be recomputed here leaves no folder behind.
    parent.state(seats()[0], members[0], step, exact)

    def forked_state(child: Wanted, fresh: State, device: Any) -> State:
        assert child.parent is not None
        state = parent.state(device, child.parent, step, exact)
        old, new = parent.config(child.parent).train.optimizer, child.config.train.optimizer
        return state if old.name == new.name else State(state.params, fresh.optimizer)

    swept_keys = list(dict.fromkeys([*manifest.swept_keys, *sweep.swept_keys]))
    each = [member.config.to_dict() for member in wanted]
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
    old, new = (
        {name: leaf.shape for name, leaf in parent.programs.family(one).state.params.items()}
        for one in (parent.config(member), config)
    )
    for name, shapes in differences(old, new).items():
        before, after = (shape or "absent" for shape in shapes)
        raise InputError(
            f"A fork keeps its parent's weights, but these settings change {name} from {before} to "
            f"{after}. Start a new run for them."
        )
