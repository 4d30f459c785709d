"""The words with which a page opens: what was found, what the task is, and what its phases mean."""

import inspect
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import xarray as xr

from jaxattn.analysis.heads import clear_as
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import JaxattnError
from jaxattn.report.page.contents import Link, shortened
from jaxattn.runs.run import Run

_MOST_NAMED = 5
Words = list[str | Link]


class Named(NamedTuple):
    """A member, by its place on the page and its name in a sentence."""

    place: int
    name: str
    timeline: Timeline


def of_members(members: Sequence[Named]) -> Words:
    """Who learnt the rule and when, who has not, and which shortcuts came first."""
    by_state: dict[str, list[Named]] = {}
    for member in members:
        by_state.setdefault(_state(member.timeline), []).append(member)
    words: Words = []
    turned = by_state.pop("turned", [])
    if turned:
        turned.sort(key=lambda member: member.timeline.transition_step or 0)
        criteria = {member.timeline.criterion for member in turned}
        goal = (
            f"reached {criteria.pop()}"
            if len(criteria) == 1 and all(criteria)
            else "learnt the rule"
        )
        if len(turned) <= _MOST_NAMED:
            each = [_turning(one) for one in turned]
            each[0].insert(1, f" {goal}")
            words += [*_listed(each), ". "]
        else:
            words += [f"{len(turned)} of {len(members)} members {goal}. The first was "]
            words += [*_turning(turned[0]), ", and the last ", *_turning(turned[-1]), ". "]
    for state, alike in by_state.items():
        links: list[Words] = [[Link(one.name, {"member": one.place})] for one in alike]
        words += _listed(links) if len(alike) <= _MOST_NAMED else [f"{len(alike)} members"]
        words.append(f" {state.format(has='has' if len(alike) == 1 else 'have')}. ")
    followed = Counter(
        name for one in members for name in {p.heuristic for p in one.timeline.phases} if name
    )
    for name, count in followed.most_common(2):
        who = "It" if len(members) == 1 else "All" if count == len(members) else f"{count} of them"
        words.append(f"{who} followed the shortcut {shortened(name, 40)} for a time. ")
    return _capitalised(words)


def _state(timeline: Timeline) -> str:
    if timeline.transition_step is not None:
        return "turned"
    if timeline.diverged_step is not None:
        return "diverged"
    if timeline.last_step is None:
        return "{has} not begun"
    if not timeline.finished:
        return "{has} not learnt the rule so far"
    if timeline.outcome == "memorised":
        return f"had only memorised the training examples by step {timeline.last_step:,}"
    return f"had not learnt the rule by step {timeline.last_step:,}"


def _turning(member: Named) -> Words:
    timeline = member.timeline
    step = timeline.transition_step
    is_first = len(timeline.phases) == 1
    when = f" {'by' if is_first or not timeline.located else 'at'} step {step:,}"
    link = Link(member.name, {"member": member.place, "step": step})
    if not timeline.finished:
        when += " (still training)"
    return [link, when]


def _listed(items: Sequence[Words]) -> Words:
    joints = [*[", "] * (len(items) - 2), " and ", ""][-len(items) :]
    return [word for item, joint in zip(items, joints, strict=True) for word in (*item, joint)]


def _capitalised(words: Words) -> Words:
    return [
        word._replace(text=re.sub("^member", "Member", word.text))
        if isinstance(word, Link) and (not at or str(words[at - 1]).endswith(". "))
        else word
        for at, word in enumerate(words)
    ]


def of_task(run: Run, member: int) -> str:
    """How a member's task describes itself, which needs its code. Without that, its name."""
    try:
        task = run.member_task(member)
    except JaxattnError:
        return f"The task is `{run.member_settings(member)['task']['name']}`."
    described = inspect.cleandoc(type(task).__doc__ or "").partition("Attributes:")[0]
    paragraphs = described.partition("Example:")[0].split("\n\n")[:2]
    text = run.member_examples(member).describe_data() or " ".join(paragraphs)
    first = paragraphs[0] + " " if text and not text.startswith(paragraphs[0]) else ""
    return shortened(f"The task is `{task.name}`. {first}{text}", 900)


def of_phases(timelines: Sequence[Timeline]) -> dict[str, str]:
    """What each phase that occurs means, under the first member's thresholds."""
    judged = [timeline for timeline in timelines if timeline.phases]
    if not judged:
        return {}
    rules = judged[0].rules
    goals = list(dict.fromkeys(one.describe_rule() for one in judged))
    meanings = {
        "chance": "It does hardly better than guessing.",
        "heuristic": f"It follows a shortcut: where that is wrong, it still gives the shortcut's "
        f"answer at least {rules.heuristic:.0%} of the time.",
        "memorised": "It gets its training examples right, but not new ones.",
        "transition": "It is between two of the other phases.",
        "systematic": "It has learnt the rule. " + shortened(" ".join(goals[:3]), 600),
    }
    seen = {"systematic", *(phase.name for timeline in judged for phase in timeline.phases)}
    return {name: meaning for name, meaning in meanings.items() if name in seen}


def of_heads(scores: xr.Dataset) -> Words:
    """Which heads of a pretrained model stand clear of their control, at its last checkpoint."""
    count = scores.sizes["layer"] * scores.sizes["head"]
    if "clearance" not in scores:
        return [f"These are the scores of {count} heads, without a shuffled control to judge by."]
    clearance = scores.clearance.transpose("step", "layer", "head")
    heads = clearance.isel(step=-1).to_series().sort_values(key=abs, ascending=False)
    is_series = scores.sizes["step"] > 1
    when = f"At step {int(scores.step[-1]):,}, of" if is_series else "Of"
    words: Words = [f"{when} this model's {count} heads, "]
    for kind, ending in (("positional", ", and "), ("symbolic", ". ")):
        names = [f"L{at[0]}H{at[1]}" for at, value in heads.items() if clear_as(value) == kind]
        verb = "is" if len(names) < 2 else "are"
        words.append(
            f"{len(names) or 'none'} {verb} clearly more {kind} than with shuffled weights"
        )
        if names:
            links: list[Words] = [[Link(name, {"head": name})] for name in names[:3]]
            words += [" (", "above all " if len(names) > 3 else "", *_listed(links), ")"]
        words.append(ending)
    if is_series:
        before = sum(clear_as(value) is not None for value in clearance[0].values.flat)
        words.append(f"At step {int(scores.step[0]):,}, {before or 'none'} stood clear.")
    return words
