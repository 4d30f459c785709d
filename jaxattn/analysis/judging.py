"""Each member's timeline: the stored one where it still holds, or else a new one."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.caveats import has_false_outcome, warn_of_corrections
from jaxattn.analysis.records import Records
from jaxattn.analysis.timeline import Timeline, Timelines
from jaxattn.settings import validate
from jaxattn.settings.phases import PhaseRules

if TYPE_CHECKING:
    from jaxattn.analysis.replay import Replayer


def timelines(
    records: Records, thresholds: Mapping[str, Any], make_replayer: Callable[[], "Replayer"] | None
) -> Timelines:
    """JAX is loaded only if a member has to be tracked. A replayer locates its boundaries."""
    members = records.members(None)
    rules = [validate(PhaseRules, records.rules(m).to_dict() | dict(thresholds)) for m in members]
    stored = {member: records.stored_timeline(member) for member in members}
    found = {m: got for m, got in stored.items() if got and got.rules == rules[m]}
    warn_of_corrections(records)
    if false := [member for member, got in found.items() if has_false_outcome(records, got)]:
        warnings.warn(
            f"The stored timelines of members {false} end in a phase whose rule fails at their "
            "last step. Repeat the command that made the run to judge them again.",
            stacklevel=3,
        )
    if missing := [member for member in members if member not in found]:
        from jaxattn.analysis.tracker import track
        from jaxattn.training.workers import in_parallel

        replayer = make_replayer() if make_replayer else None

        def work(member: int, device: Any) -> Timeline:
            usable = replayer if replayer and replayer.can_build(member) else None
            return track(records, member, rules[member], usable, device)

        found |= zip(missing, in_parallel(work, missing), strict=True)
    return Timelines(found[member] for member in members)
