"""Where a fork begins: a step for each parent, which may be relative to one of its phases."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.timelines import timelines_of

Point = int | str | Mapping[Any, Any] | Callable[[int], Any]

_RELATIVE = re.compile(
    r"(transition_step|(?:chance|heuristic|transition|systematic|memorised|narrow)_(?:start|end))"
    r"\s*(?:([+-])\s*(\d{1,9}))?"
)


def steps_by_point(
    parent: RunHistory, points: Point | Iterable[Point], members: Sequence[int]
) -> dict[int | str, dict[int, int]]:
    """Each member's step at each point, by the point's name."""
    is_several = isinstance(points, Iterable) and not isinstance(points, str | Mapping)
    listed: list[Any] = list(points) if is_several else [points]  # type: ignore[arg-type]
    if not listed:
        raise InputError("No step was chosen. Give at least one.")
    found: dict[int | str, dict[int, int]] = {}
    for number, point in enumerate(listed):
        steps = {member: step_of(parent, point, member) for member in members}
        if isinstance(point, Mapping) or callable(point):
            found[f"point {number}"] = steps
        elif isinstance(point, str) and _RELATIVE.fullmatch(point.strip()):
            found[point.replace(" ", "")] = steps
        else:
            found[steps[members[0]]] = steps
    if any(isinstance(name, str) for name in found):  # An axis holds numbers or text, not both.
        return {str(name): steps for name, steps in found.items()}
    return found


def step_of(parent: RunHistory, point: Point, member: int) -> int:
    """A step that the member has reached."""
    step: Any = point
    if callable(step):
        step = step(member)
    if isinstance(step, Mapping):
        by_member = {str(key): value for key, value in step.items()}
        if str(member) not in by_member:
            raise InputError(f"The steps leave out member {member}. Add it, or choose members.")
        step = by_member[str(member)]
    if isinstance(step, str):
        step = _read(parent, step.strip(), member)
    group, _ = parent.records.manifest.place(member)
    (checked,) = parent.records.steps([step], [group])
    return checked


def _read(parent: RunHistory, text: str, member: int) -> int:
    if re.fullmatch(r"-?\d{1,9}", text):
        return int(text)
    relative = _RELATIVE.fullmatch(text)
    if not relative:
        raise InputError(
            f"'{text}' is no step. Give a number, or a phase's boundary, as in heuristic_start, "
            "heuristic_end+20 or transition_step-100."
        )
    name, sign, distance = relative.groups()
    (timeline,) = timelines_of(parent.records, {}, lambda: parent, True, [member])
    boundary = _boundary(timeline, name)
    if boundary is None:
        raise InputError(
            f"Member {member} has no {name}: {timeline!r}. Leave it out of the members, or give "
            "another step."
        )
    step = boundary + int(f"{sign}{distance}" if sign else 0)
    if not timeline.first_step <= step <= (timeline.last_step or 0):
        raise InputError(
            f"For member {member}, {text} is step {step}, and its steps run from "
            f"{timeline.first_step} to {timeline.last_step}. Give a nearer one."
        )
    return step


def _boundary(timeline: Timeline, name: str) -> int | None:
    """The start of the first phase of a kind, or the end of the last, if that has ended."""
    if name == "transition_step":
        return timeline.transition_step
    kind, _, side = name.partition("_")
    phases = [phase for phase in timeline.phases if phase.name == kind]
    if not phases:
        return None
    if side == "start":
        return phases[0].start
    return None if phases[-1] is timeline.phases[-1] else phases[-1].end
