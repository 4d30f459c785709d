"""A run's finding in a few sentences: who learnt the rule, when, and how sure that is."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxattn.analysis.accounts.wording import counted, interval, whole
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Timeline

_MOST_NAMED = 5
_LONGEST_REASON = 400


class Link(NamedTuple):
    """Words that lead to a view of the report, such as `{"member": 2, "step": 900}`."""

    text: str
    view: dict[str, Any]


Words = list[str | Link]


def as_text(words: Words) -> str:
    return "".join(word if isinstance(word, str) else word.text for word in words).strip()


def headline(
    timelines: Sequence[Timeline], shortcuts: dict[str, str] | None = None, first: int = 0
) -> Words:
    """Say what became of one run's members.

    Args:
        timelines: Those of all its members.
        shortcuts: The words for each shortcut's name.
        first: The place of its first member on the page.
    """
    conditions = by_condition(timelines)
    has_seeds = len(conditions) < len(timelines)
    learners = [timeline for timeline in timelines if has_learnt(timeline)]
    words: Words = []
    if learners and has_seeds:
        words = _of_conditions(conditions, goal_of(learners), first)
    elif learners:
        words = _of_learners(learners, len(timelines), first)
    words += _of_the_others(timelines, first)
    return words + _of_shortcuts(timelines, shortcuts or {})


def has_learnt(timeline: Timeline) -> bool:
    return timeline.transition_step is not None and not timeline.was_forked_systematic


def goal_of(timelines: Sequence[Timeline]) -> str:
    criteria = {timeline.criterion for timeline in timelines}
    if len(criteria) == 1 and all(criteria):
        return f"reached {criteria.pop()}"
    return "learnt the rule"


def when(timeline: Timeline) -> str:
    """Say when a member made its transition, with the interval if there is one."""
    is_exact = timeline.located and len(timeline.phases) != 1
    text = f"{'at' if is_exact else 'by'} step {timeline.transition_step:,}"
    bounds = timeline.phases[-1].start_interval
    return f"{text} ({interval(*bounds)})" if bounds else text


def over_seeds(seeds: Sequence[Timeline], goal: str) -> str:
    """Say how many seeds made the transition, and give the median of all with its interval."""
    summary = summarise(seeds)
    count = sum(timeline.transition_step is not None for timeline in seeds)
    noun = "seeds" if summary["members"] == len(seeds) else "forks"
    text = f"{count} of {len(seeds)} {noun} {goal}"
    if math.isnan(summary["median"]):
        return f"{text} so far"
    if math.isinf(summary["median"]):
        return f"{text}, too few for a median"
    bounds = f"{summary['coverage']:.0%} interval {interval(summary['low'], summary['high'])}"
    return f"{text}, at a median step of {whole(summary['median'])} ({bounds})"


def member_link(timeline: Timeline, first: int, opens_sentence: bool = False) -> Link:
    name = f"{'Member' if opens_sentence else 'member'} {timeline.member}"
    if timeline.settings:
        name += f" ({describe_settings(timeline.settings)})"
    view = {"member": first + timeline.member}
    if timeline.transition_step is not None:
        view["step"] = timeline.transition_step
    return Link(name, view)


def _of_learners(learners: Sequence[Timeline], members: int, first: int) -> Words:
    """They stand in their own order, since single seeds give no ranking."""
    goal = goal_of(learners)
    has_intervals = any(timeline.phases[-1].start_interval for timeline in learners)
    if len(learners) > _MOST_NAMED:
        steps = [timeline.transition_step or 0 for timeline in learners]
        return [
            f"{len(learners)} of {members} members {goal}, at a median step of {whole(*steps)} "
            "among them. Each is one seed, so their order may be chance. "
        ]
    clauses: list[Words] = [
        [member_link(timeline, first, index == 0), f" {when(timeline)}"]
        for index, timeline in enumerate(learners)
    ]
    clauses[0].insert(1, f" {goal}")
    words = [*_listed(clauses), ". "]
    if has_intervals:
        words.append("In brackets is the 95% interval over the evaluation examples. ")
    if members > 1:
        return [*words, "Each member is one seed, so their order may be chance. "]
    return [*words, "That is one seed. "]


def _of_conditions(
    conditions: Sequence[tuple[dict[str, Any], list[Timeline]]], goal: str, first: int
) -> Words:
    if len(conditions) > _MOST_NAMED:
        return _of_many_conditions([seeds for _, seeds in conditions], goal)
    words: Words = []
    for settings, seeds in conditions:
        if settings:
            view = {"member": first + seeds[0].member}
            words += ["With ", Link(describe_settings(settings), view), ", "]
        if len(seeds) > 1:
            words.append(f"{over_seeds(seeds, goal)}. ")
        elif has_learnt(seeds[0]):
            words.append(f"the one seed {goal} {when(seeds[0])}. ")
        else:
            words.append("the one seed did not. ")
    if len(conditions) > 1:
        words.append("Where intervals overlap, the order may be chance. ")
    return words


def _of_many_conditions(conditions: Sequence[Sequence[Timeline]], goal: str) -> Words:
    members = [timeline for seeds in conditions for timeline in seeds]
    count = sum(map(has_learnt, members))
    sizes = sorted({len(seeds) for seeds in conditions})
    size = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    text = f"{count} of {len(members)} members {goal}, in {len(conditions)} conditions of {size} "
    medians = [summarise(seeds)["median"] for seeds in conditions]
    medians = [median for median in medians if math.isfinite(median)]
    if not medians:
        return [f"{text}seeds. In none is that enough for a median. "]
    span = interval(min(medians), max(medians))
    return [
        f"{text}seeds. The medians of {counted(len(medians), 'condition')} run from step {span}. "
    ]


def _of_the_others(timelines: Sequence[Timeline], first: int) -> Words:
    by_state = defaultdict(list)
    for timeline in timelines:
        if not has_learnt(timeline):
            by_state[state_of(timeline)].append(timeline)
    words: Words = []
    for state, alike in by_state.items():
        if len(alike) <= _MOST_NAMED:
            links = [member_link(one, first, index == 0) for index, one in enumerate(alike)]
            words += _listed([[link] for link in links])
        else:
            words.append(f"{len(alike)} members")
        words.append(f" {state.format(has='has' if len(alike) == 1 else 'have')}. ")
    reasons = {timeline.reason for timeline in timelines}
    if len(reasons) == 1 and 0 < len(timelines[0].reason) <= _LONGEST_REASON:
        words.append(f"{timelines[0].reason} ")
    return words


def _of_shortcuts(timelines: Sequence[Timeline], in_words: dict[str, str]) -> Words:
    followers: Counter[str] = Counter()
    for timeline in timelines:
        followers.update({phase.heuristic for phase in timeline.phases if phase.heuristic})
    words: Words = []
    for name, count in followers.most_common(2):
        if len(timelines) == 1:
            who = "It"
        elif count == len(timelines):
            who = "All"
        else:
            who = f"{count} of them"
        words.append(f"{who} took a shortcut for a time: {in_words.get(name, name)}. ")
    return words


def state_of(timeline: Timeline) -> str:
    """What became of a member that has no transition. `{has}` is left for the verb's number."""
    if timeline.diverged_step is not None:
        return "diverged"
    if timeline.last_step is None:
        return "{has} not begun"
    if timeline.was_forked_systematic:
        return "had learnt the rule before the fork, and kept it"
    if timeline.lost_step is not None:
        return "lost the rule after learning it"
    if timeline.outcome == "undecided":
        return "cannot be judged"
    if timeline.outcome == "heuristic" and timeline.reason:
        return "ended on a strategy that is not known to be the best"
    if timeline.outcome == "narrow":
        return "learnt a rule that does not carry to every set or level"
    if not timeline.finished:
        return "{has} not learnt the rule so far"
    if timeline.outcome == "memorised":
        return f"had only memorised the training examples by step {timeline.last_step:,}"
    return f"had not learnt the rule by step {timeline.last_step:,}"


def _listed(items: Sequence[Words]) -> Words:
    """Join the items as in `a, b and c`."""
    words: Words = []
    for index, item in enumerate(items):
        if index:
            words.append(" and " if index == len(items) - 1 else ", ")
        words += item
    return words
