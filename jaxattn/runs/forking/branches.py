"""From what a fork is asked for to its branches: one for each parent, step, arm and repeat."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple

from jaxattn.analysis.setting_names import describe_settings
from jaxattn.errors import InputError
from jaxattn.runs.forking.chosen_heads import HeadChooser
from jaxattn.runs.forking.grafts import Graft, read_graft
from jaxattn.runs.forking.points import Point, steps_by_point
from jaxattn.runs.run_history import RunHistory
from jaxattn.settings import MAX_MEMBERS, Overlay, flatten, nest
from jaxattn.store.manifest import ARM, CONTROL, FORK_STEP, REPEAT
from jaxattn.training.config import Config

Changes = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None


class Branch(NamedTuple):
    """One continuation of a parent. It has several members if its `overrides` hold a sweep.

    Attributes:
        labels: Its arm, repeat and fork step, where the fork has several of those.
    """

    parent: int
    step: int
    overrides: Mapping[str, Any]
    labels: Mapping[str, Any] = {}
    graft: Graft | None = None


def branches_of(
    parent: RunHistory,
    members: Sequence[int],
    points: Point | Iterable[Point],
    overrides: Changes = None,
    arms: Mapping[str, Changes] | None = None,
    repeats: int | None = None,
) -> list[Branch]:
    """Call each function, and apply each rule, so that what is left is plain data."""
    steps = steps_by_point(parent, points, members)
    is_experiment = arms is not None or repeats is not None or len(steps) > 1
    named = _with_control({} if arms is None else arms)
    repeat_labels = _repeat_labels(repeats)
    if len(members) * len(steps) * len(named) * len(repeat_labels) > MAX_MEMBERS:
        raise too_many_members()

    chooser = HeadChooser(parent)
    branches = []
    for point, member in product(steps, members):
        step = steps[point][member]
        shared = flatten(chooser.filled_in(_for_member(overrides, member), member))
        for arm, changes in _arms_for(named, shared, member, chooser).items():
            graft = _take_graft(parent, changes, member, step)
            labels: dict[str, Any] = {FORK_STEP: point} if len(steps) > 1 else {}
            if is_experiment:
                labels[ARM] = arm
            for repeat in repeat_labels:
                branches.append(Branch(member, step, changes, labels | repeat, graft))
    return branches


def too_many_members() -> InputError:
    return InputError(
        f"The fork has over {MAX_MEMBERS:,} members. Choose fewer parents, steps, arms or repeats."
    )


def _with_control(arms: Any) -> dict[str, Changes]:
    if not isinstance(arms, Mapping) or not all(isinstance(name, str) and name for name in arms):
        raise InputError(
            "arms needs a name for each arm's changes, as in "
            "{'slower': {'train.learning_rate': 1e-4}}."
        )
    if arms.get(CONTROL):
        raise InputError(
            f"The arm {CONTROL} is added for you, and changes nothing. Give yours another name. "
            "Changes for all arms go among the overrides."
        )
    return {CONTROL: None} | dict(arms)


def _repeat_labels(repeats: Any) -> list[dict[str, int]]:
    if repeats is None:
        return [{}]
    if not isinstance(repeats, Integral) or not 1 <= int(repeats) <= MAX_MEMBERS:
        raise InputError(f"repeats must be from 1 to {MAX_MEMBERS:,}, not {repeats!r}.")
    return [{REPEAT: repeat} for repeat in range(int(repeats))]


def _for_member(changes: Changes, member: int) -> Mapping[str, Any]:
    written = changes(member) if callable(changes) else changes
    if written is not None and not isinstance(written, Mapping):
        raise InputError(
            "Overrides must be settings by dotted key, as in {'train.learning_rate': 1e-4}, not "
            f"{written!r:.80}."
        )
    return written or {}


def _arms_for(
    arms: Mapping[str, Changes], shared: Mapping[str, Any], member: int, chooser: HeadChooser
) -> dict[str, dict[str, Any]]:
    """Each arm's changes with the `shared` ones. An arm with a sweep is an arm for each choice."""
    swept_by_all = set(Overlay.read(Config, shared).swept_keys)
    found = {}
    for name, changes in arms.items():
        try:
            written = _for_member(changes, member)
            own = Overlay.read(Config, chooser.filled_in(written, member))
        except InputError as error:
            raise InputError(f"Arm {name}: {error}") from None
        clashing = own.keys & swept_by_all
        if clashing:
            raise InputError(f"Arm {name} sets {min(clashing)}, which all arms sweep. Keep one.")
        # Named as they are written, since the heads that a rule picks differ by parent.
        as_written = Overlay.read(Config, written).choices()
        for choice, named in zip(own.choices(), as_written, strict=True):
            label = f"{name}, {describe_settings(named)}" if named else name
            found[label] = {**shared, **own.values, **flatten(choice)}
    return found


def _take_graft(
    parent: RunHistory, changes: dict[str, Any], member: int, step: int
) -> Graft | None:
    """A graft is no setting of the member, so its keys leave the `changes`."""
    keys = [key for key in changes if key.partition(".")[0] == "graft"]
    written = nest({key: changes.pop(key) for key in keys}).get("graft")
    return None if written is None else read_graft(parent, written, member, step)
