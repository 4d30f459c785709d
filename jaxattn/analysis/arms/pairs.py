"""Matching each member with its control, and finding which matches are independent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxattn.analysis.seeds import SEED_KEYS
from jaxattn.analysis.setting_names import describe_settings, describe_value
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError, suggest
from jaxattn.store.manifest import ARM, CONTROL, FORK_STEP, REPEAT

Control = str | Mapping[str, Any]  # An arm's name, or the swept settings of the control.


class Match(NamedTuple):
    """A member and its control.

    Attributes:
        varied: The member's settings that, with its arm's name, say what its treatment is.
        pair: Matches with the same one are not independent of each other.
    """

    member: Timeline
    control: Timeline
    varied: dict[str, Any]
    fork_step: Any
    pair: Any

    @property
    def arm(self) -> str:
        parts = [self.member.settings.get(ARM), describe_settings(self.varied)]
        return ", ".join(part for part in parts if part) or CONTROL


def match_up(timelines: Sequence[Timeline], control: Control) -> tuple[list[Match], str]:
    """A match for each member, the controls' first, and a sentence on what the pairs are."""
    for timeline in timelines:
        if timeline.last_step is None:
            raise InputError(f"Member {timeline.member} has no step saved yet. Train it first.")
    controls = defaultdict(list)
    for timeline in _controls(timelines, control):
        controls[_lineage(timeline)].append(timeline)
    arm_keys = _keys_that_part_arms(timelines)
    pair_key, about = _what_pairs_are(timelines)

    matches = []
    for timeline in timelines:
        match = Match(
            member=timeline,
            control=_nearest(timeline, controls[_lineage(timeline)]),
            varied={key: value for key, value in timeline.settings.items() if key in arm_keys},
            fork_step=timeline.settings.get(FORK_STEP, 0),
            pair=timeline.settings.get(pair_key, 0),
        )
        matches.append(match)
    return sorted(matches, key=lambda match: match.member is not match.control), about


def _controls(timelines: Sequence[Timeline], control: Control) -> list[Timeline]:
    keys = list(dict.fromkeys(key for timeline in timelines for key in timeline.settings))
    if isinstance(control, str) and ARM not in keys:
        raise InputError(
            "This run has no arms. Fork it with some, or name the control of its sweep by its "
            "settings, as in control={'train.learning_rate': 0.001}, which on the command line is "
            "--control train.learning_rate=0.001."
        )
    wanted = {ARM: control} if isinstance(control, str) else control
    if not isinstance(wanted, Mapping) or not wanted:
        raise InputError(f"control must be an arm's name or swept settings, not {control!r:.80}.")
    found = list(timelines)
    for key, value in wanted.items():
        if key not in keys:
            raise InputError(f"The control's '{key}' is not swept. {suggest(key, keys)}")
        values = dict.fromkeys(describe_value(one.settings.get(key)) for one in found)
        found = [one for one in found if _is_same(one.settings.get(key), value)]
        if not found:
            raise InputError(f"No member has {key}={value}. {suggest(str(value), values)}")
    return found


def _is_same(stored: Any, written: Any) -> bool:
    """The command line gives numbers as text."""
    try:
        return float(stored) == float(written)
    except (TypeError, ValueError):
        return describe_value(stored).lower() == describe_value(written).lower()


def _lineage(timeline: Timeline) -> tuple[Any, ...]:
    """What a member must share with its control."""
    is_fork = "parent" in timeline.settings
    keys = ("parent", FORK_STEP, REPEAT) if is_fork else ("seed", "data_seed")
    return tuple(timeline.settings.get(key) for key in keys)


def _nearest(timeline: Timeline, candidates: Sequence[Timeline]) -> Timeline:
    """The control that differs in the fewest settings."""

    def distance(other: Timeline) -> int:
        keys = timeline.settings.keys() | other.settings.keys()
        return sum(timeline.settings.get(key) != other.settings.get(key) for key in keys)

    who = f"Member {timeline.member} ({describe_settings(timeline.settings)})"
    if not candidates:
        raise InputError(f"{who} has no control with its parent or seed. Leave it out, or add one.")
    least = min(map(distance, candidates))
    nearest = [one for one in candidates if distance(one) == least]
    if len(nearest) > 1:
        raise InputError(
            f"{who} fits the controls {[one.member for one in nearest]} equally. Name more of the "
            "control's settings."
        )
    return nearest[0]


def _keys_that_part_arms(timelines: Sequence[Timeline]) -> set[str]:
    """Those that vary within one parent's arm. So parents are pooled, and treatments never."""
    siblings = defaultdict(list)
    for timeline in timelines:
        siblings[timeline.settings.get("parent"), timeline.settings.get(ARM)].append(timeline)
    keys = {key for timeline in timelines for key in timeline.settings}
    keys = {key for key in keys if key != FORK_STEP and not SEED_KEYS.fullmatch(key)}
    return {key for key in keys if any(_varies(key, alike) for alike in siblings.values())}


def _varies(key: str, timelines: Sequence[Timeline]) -> bool:
    return len({repr(timeline.settings.get(key)) for timeline in timelines}) > 1


def _what_pairs_are(timelines: Sequence[Timeline]) -> tuple[str, str]:
    """The setting in which independent pairs differ, and a sentence on that."""
    keys = {key for timeline in timelines for key in timeline.settings if SEED_KEYS.fullmatch(key)}
    varying = sorted((key for key in keys if _varies(key, timelines)), key=lambda key: -len(key))
    parents = {timeline.settings.get("parent") for timeline in timelines}
    is_one_model = len(parents) == 1 and None not in parents
    by_kind = {key.rpartition(".")[2]: key for key in reversed(varying)}  # The oldest of each.

    if "seed" in by_kind and not is_one_model:
        return by_kind["seed"], "Each pair is a seed, so the finding is about models of this kind."
    scope = "that one model" if len(parents) == 1 else "these models alone, which share one seed"
    for kind in ("data_seed", "seed", REPEAT):
        if kind in by_kind:
            about = f"The pairs differ only in their batches, so the finding is about {scope}."
            return by_kind[kind], about
    return "", "One seed gives one pair, and so no interval. Use several seeds, or repeats."
