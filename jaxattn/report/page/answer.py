"""The words with which a page opens: what was found, what the task is, and what its phases mean."""

import inspect
import re
from collections import Counter
from collections.abc import Sequence

import xarray as xr

from jaxattn.analysis.heads import clear_as
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import JaxattnError
from jaxattn.report.page.contents import Link, shortened
from jaxattn.runs.run import Run

_MOST_NAMED = 5
_MOST_LINKED_HEADS = 3
Words = list[str | Link]


def of_members(timelines: Sequence[Timeline], names: Sequence[str]) -> Words:
    """Say who learnt the rule and when, who has not, and which shortcuts came first.

    Args:
        timelines: Those of every member, in their order on the page.
        names: What to call each of them in a sentence.
    """
    words = _of_transitions(timelines, names)
    links_by_state: dict[str, list[Words]] = {}
    for place, timeline in enumerate(timelines):
        if timeline.transition_step is None or timeline.was_forked_systematic:
            link = Link(names[place], {"member": place})
            links_by_state.setdefault(_state(timeline), []).append([link])
    for state, links in links_by_state.items():
        if len(links) <= _MOST_NAMED:
            words += _listed(links)
        else:
            words.append(f"{len(links)} members")
        predicate = state.format(has="has" if len(links) == 1 else "have")
        words.append(f" {predicate}. ")
    reasons = list(dict.fromkeys(timeline.reason for timeline in timelines))
    if len(reasons) == 1 and reasons[0]:
        words.append(f"{shortened(reasons[0], 400)} ")
    words += _of_shortcuts(timelines)
    return _capitalised(words)


def _of_transitions(timelines: Sequence[Timeline], names: Sequence[str]) -> Words:
    steps = {
        place: timeline.transition_step
        for place, timeline in enumerate(timelines)
        if timeline.transition_step is not None and not timeline.was_forked_systematic
    }
    if not steps:
        return []
    criteria = {timelines[place].criterion for place in steps}
    goal = "learnt the rule"
    if len(criteria) == 1 and all(criteria):
        goal = f"reached {criteria.pop()}"
    clauses: list[Words] = []
    for place in sorted(steps, key=lambda place: steps[place]):
        link = Link(names[place], {"member": place, "step": steps[place]})
        clauses.append([link, _when(timelines[place])])
    if len(clauses) <= _MOST_NAMED:
        clauses[0].insert(1, f" {goal}")
        return [*_listed(clauses), ". "]
    opening = f"{len(clauses)} of {len(timelines)} members {goal}. The first was "
    return [opening, *clauses[0], ", and the last ", *clauses[-1], ". "]


def _when(timeline: Timeline) -> str:
    is_exact = timeline.located and len(timeline.phases) != 1
    when = f" {'at' if is_exact else 'by'} step {timeline.transition_step:,}"
    if not timeline.finished:
        when += " (still training)"
    return when


def _of_shortcuts(timelines: Sequence[Timeline]) -> Words:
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
        words.append(f"{who} followed the shortcut {shortened(name, 40)} for a time. ")
    return words


def _state(timeline: Timeline) -> str:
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


def _capitalised(words: Words) -> Words:
    capitalised = []
    begins_sentence = True
    for word in words:
        if begins_sentence and isinstance(word, Link):
            word = word._replace(text=re.sub("^member", "Member", word.text))
        capitalised.append(word)
        begins_sentence = isinstance(word, str) and word.endswith(". ")
    return capitalised


def of_task(run: Run, member: int) -> str:
    """Say how a member's task describes itself. Without its code, give only its name."""
    try:
        task = run.member_task(member)
    except JaxattnError:
        return f"The task is `{run.member_settings(member)['task']['name']}`."
    docstring = inspect.cleandoc(type(task).__doc__ or "")
    prose = re.split("Attributes:|Example:", docstring)[0]
    paragraphs = prose.split("\n\n")[:2]
    text = run.member_examples(member).describe_data() or " ".join(paragraphs)
    if text and not text.startswith(paragraphs[0]):
        text = f"{paragraphs[0]} {text}"
    return shortened(f"The task is `{task.name}`. {text}", 900)


def of_phases(timelines: Sequence[Timeline]) -> dict[str, str]:
    """Say what each phase that occurs means, under the first member's thresholds."""
    judged = [timeline for timeline in timelines if timeline.phases]
    if not judged:
        return {}
    rules = judged[0].rules
    goals = list(dict.fromkeys(timeline.describe_rule() for timeline in judged))
    meanings = {
        "chance": "It does hardly better than guessing.",
        "heuristic": f"It follows a shortcut: where that is wrong, it still gives the shortcut's "
        f"answer at least {rules.heuristic:.0%} of the time.",
        "memorised": "It gets its training examples right, but not fresh ones like them.",
        "narrow": "It gets fresh examples like the training ones right, but not some other set or "
        "level.",
        "undecided": "The examples cannot tell whether it has learnt the rule.",
        "transition": "It is between two of the other phases.",
        "systematic": "It has learnt the rule. " + shortened(" ".join(goals[:3]), 600),
    }
    if any(name.startswith("weight of ") for name in judged[0].last_results):
        meanings["heuristic"] = "A simpler strategy has over half of the weight in its answers."
    seen = {"systematic", *(phase.name for timeline in judged for phase in timeline.phases)}
    return {name: meaning for name, meaning in meanings.items() if name in seen}


def of_heads(scores: xr.Dataset) -> Words:
    """Say which heads of a pretrained model stand clear of their control at its last checkpoint."""
    count = scores.sizes["layer"] * scores.sizes["head"]
    if "clearance" not in scores:
        return [f"These are the scores of {count} heads, without a shuffled control to judge by."]
    clearance = scores.clearance.transpose("step", "layer", "head")
    last = clearance.isel(step=-1)
    is_series = scores.sizes["step"] > 1
    when = f"At step {int(scores.step[-1]):,}, of" if is_series else "Of"
    words: Words = [f"{when} this model's {count} heads, "]
    words += [*_clear_heads(last, "positional"), ", and "]
    words += [*_clear_heads(last, "symbolic"), ". "]
    if is_series:
        before = sum(clear_as(value) is not None for value in clearance[0].values.flat)
        words.append(f"At step {int(scores.step[0]):,}, {before or 'none'} stood clear.")
    return words


def _clear_heads(clearance: xr.DataArray, kind: str) -> Words:
    heads = clearance.to_series().sort_values(key=abs, ascending=False)
    names = [
        f"L{layer}H{head}" for (layer, head), value in heads.items() if clear_as(value) == kind
    ]
    verb = "is" if len(names) < 2 else "are"
    words: Words = [f"{len(names) or 'none'} {verb} clearly more {kind} than with shuffled weights"]
    if names:
        opening = " (above all " if len(names) > _MOST_LINKED_HEADS else " ("
        links: list[Words] = [[Link(name, {"head": name})] for name in names[:_MOST_LINKED_HEADS]]
        words += [opening, *_listed(links), ")"]
    return words
