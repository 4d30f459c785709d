"""A run's timelines, and what follows from them. JAX and xarray load only where they are needed."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.timeline import Shortcut, Timeline, Timelines
from jaxattn.errors import InputError
from jaxattn.runs.caveats import warn_of_corrections, warn_of_small_levels, warn_of_twins
from jaxattn.runs.records import Records
from jaxattn.settings import validate
from jaxattn.settings.phases import AUTO, PhaseRules

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.runs.run_history import Replayer


def timelines(
    records: Records,
    thresholds: Mapping[str, Any],
    make_replayer: Callable[[], "Replayer"],
    locate: bool,
) -> Timelines:
    """Stored timelines where they still hold, and else new ones, which a replayer may locate."""

    def rules_of(member: int) -> PhaseRules:
        # A stored threshold belongs to the stored metric.
        is_new = thresholds.keys() & {"metric", "above", "below"}
        stored = records.rules(member).to_dict() | dict.fromkeys(
            ("above", "below") if is_new else ()
        )
        rules = validate(PhaseRules, stored | dict(thresholds))
        if rules.by != AUTO:
            return rules
        task = make_replayer().config(member).task
        return rules.model_copy(update={"by": task.difficulty_stratum})

    members = records.members(None)
    rules = list(map(rules_of, members))
    stored = {member: records.stored_timeline(member) for member in members}
    found = {m: got for m, got in stored.items() if got and got.rules == rules[m]}
    warn_of_corrections(records)
    missing = [member for member in members if member not in found]
    if missing:
        from jaxattn.runs.tracking import track

        replayer = make_replayer() if locate else None
        tracked: list[Timeline] = []
        track(records, {member: rules[member] for member in missing}, replayer, tracked.append)
        found |= {timeline.member: timeline for timeline in tracked}
    warn_of_small_levels(found.values())
    return Timelines(found[member] for member in members)


def shortcuts(
    replayer: "Replayer", members: Sequence[int], thresholds: Mapping[str, Any], exact: bool | None
) -> list[Shortcut]:
    from jaxattn.runs.shortcuts import find_shortcuts
    from jaxattn.runtime.workers import in_parallel

    unused = thresholds.keys() - {"heuristic", "hold"}
    if unused:
        raise InputError(f"{min(unused)} has no bearing on shortcuts. Only heuristic and hold do.")

    def work(member: int, device: Any) -> list[Shortcut]:
        rules = validate(PhaseRules, replayer.records.rules(member).to_dict() | dict(thresholds))
        return find_shortcuts(replayer, member, rules, device, exact).shortcuts

    return [shortcut for own in in_parallel(work, members) for shortcut in own]


def transitions(records: Records, found: Sequence[Timeline], confidence: float) -> "xr.Dataset":
    from jaxattn.analysis.seeds import transition_statistics

    warn_of_twins(records)
    return transition_statistics(found, confidence)


def aligned(
    records: Records, found: Sequence[Timeline], results: Any, offsets: Sequence[int]
) -> "xr.Dataset":
    import xarray as xr

    from jaxattn.analysis.seeds import align

    if not isinstance(results, xr.Dataset) or not {"member", "step"} <= set(results.dims):
        raise InputError("results must be a dataset over member and step, as `replay` gives.")
    members = map(records.member, results.member.values)
    return align(results, [found[member].transition_step for member in members], offsets)
