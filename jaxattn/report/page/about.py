"""What a page tells a stranger of its task, its phases and a pretrained model's heads."""

import inspect
import re
from collections.abc import Sequence

import xarray as xr

from jaxattn.analysis.accounts.headline import Link, Words
from jaxattn.analysis.heads import clear_as
from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import JaxattnError
from jaxattn.report.page.contents import shortened
from jaxattn.runs.run import Run

ROPE_BASE = (
    "RoPE tells a model where each token stands, by turning its queries and keys. Its base says "
    "how slowly the slowest of them turn: a small base marks places sharply, and a large one "
    "leaves more room for matching by content."
)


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
    is_series = scores.sizes["step"] > 1
    when = f"At step {int(scores.step[-1]):,}, of" if is_series else "Of"
    words: Words = [f"{when} this model's {count} heads, "]
    words += [*_clear_heads(scores.isel(step=-1), "positional"), ", and "]
    words += [*_clear_heads(scores.isel(step=-1), "symbolic"), ". "]
    if is_series:
        before = sum(clear_as(value) is not None for value in clearance[0].values.flat)
        words.append(f"At step {int(scores.step[0]):,}, {before or 'none'} stood clear.")
    return words


def _clear_heads(scores: xr.Dataset, kind: str) -> Words:
    """Count them, and name the one whose score leads its other score by the most."""
    other = "symbolic" if kind == "positional" else "positional"
    heads = scores[["clearance", kind, other, f"{kind}_shuffled"]].to_dataframe(["layer", "head"])
    heads = heads[heads.clearance.map(clear_as) == kind]
    verb = "is" if len(heads) < 2 else "are"
    words: Words = [f"{len(heads) or 'none'} {verb} clearly more {kind} than with shuffled weights"]
    if len(heads):
        heads = heads.reset_index()
        best = heads.loc[(heads[kind] - heads[other]).idxmax()]
        name = f"L{int(best['layer'])}H{int(best['head'])}"
        figures = f"{best[kind]:.2f}, against {best[f'{kind}_shuffled']:.2f} shuffled"
        words += [
            f" (the most {kind} of them, ",
            Link(name, {"head": name}),
            f", scores {figures})",
        ]
    return words
