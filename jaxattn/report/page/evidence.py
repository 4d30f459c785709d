"""The figures behind an explanation or a fork's arms: labelled bars, with any intervals."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation, Section
from jaxattn.analysis.accounts.facts import Account
from jaxattn.analysis.accounts.forks import arm_rows
from jaxattn.analysis.accounts.wording import counted, listed

_MOST_BARS = 24
Figure = dict[str, Any]


def add(explanation: Explanation, entries: Sequence[dict[str, Any]], first: int) -> list[Section]:
    """Give the entries of one run their figures, and return its text with the page's own links."""
    for account in explanation:
        entries[account.member].setdefault("evidence", []).extend(_of_account(account))
    sections = explanation.sections()
    for section in sections:
        for said in section.parts.values():
            for index, one in enumerate(said):
                link = {"member": first + one.view["member"], "figure": one.figure}
                said[index] = one._replace(view=one.view | link)
    return [one._replace(members=[first + member for member in one.members]) for one in sections]


def _bar(label: str, value: Any, is_marked: bool, low: Any = None, high: Any = None) -> list:
    figures = [
        one if one is not None and math.isfinite(one) else None for one in (value, low, high)
    ]
    return [label, *(None if one is None else round(one, 3) for one in figures), is_marked]


def _of_account(account: Account) -> Iterator[Figure]:
    transition = account.transition
    if transition and transition.harder and account.timeline:
        bar = account.timeline.rules.systematic
        yield {
            "id": "harder",
            "title": "How far the rule carries",
            "axis": "accuracy at the worst level",
            "caption": f"Only examples that no shortcut solves count. Blue bars reach {bar:.0%}.",
            "bars": [_bar(name, share, share >= bar) for name, share in transition.harder.items()],
            "lines": [bar],
        }
    if account.shares:
        carriers = {(one.when, one.name) for one in account.heads}
        bars = [
            _bar(f"{when}: {name}", share, (when, name) in carriers)
            for when, shares in account.shares.items()
            for name, share in list(shares.items())[: _MOST_BARS // 2]
        ]
        yield {
            "id": "carriers",
            "title": "Which heads carry the answer",
            "axis": "share of the answer",
            "caption": "The input is changed so that it has another answer. A head's share is how "
            "much of that change its output alone brings about. Heads that feed each other each "
            "count, so shares can add up to over 1. Blue heads are named in the text.",
            "bars": bars,
        }
    if account.causes:
        frozen, placebo, beyond = account.causes
        labels = [f"freeze {listed(frozen.heads)}", f"placebo: freeze {listed(placebo.heads)}"]
        causes = zip([*labels, "the first against the placebo"], account.causes, strict=True)
        bars = [
            _bar(label, one.delay, one.verdict in ("later", "sooner"), one.low, one.high)
            for label, one in causes
        ]
        yield _delays("delays", "What freezing heads does", bars, beyond.pairs)
    if account.data:
        strongest = sorted(account.data, key=lambda kind: -abs(kind.z_score))[:_MOST_BARS]
        kinds = sorted(strongest, key=lambda kind: kind.z_score)
        yield {
            "id": "kinds",
            "title": f"What pushed it, from step {kinds[0].start:,} to {kinds[0].stop:,}",
            "axis": "← held it back · pushed it on →",
            "caption": "Each bar is a kind's summed influence, in standard deviations of that of "
            "as many random examples. Blue ones are clear.",
            "bars": [_bar(kind.kind, -kind.z_score, bool(kind.effect)) for kind in kinds],
            "lines": [-3, 3],
        }


def of_arms(comparison: xr.Dataset) -> Figure:
    rows = arm_rows(comparison)
    bars = [
        _bar(
            row["label"],
            row["delay"],
            row["verdict"] in ("later", "sooner"),
            row["low"],
            row["high"],
        )
        for row in rows
    ]
    return _delays("arms", "Each arm against its control", bars, max(row["pairs"] for row in rows))


def _delays(name: str, title: str, bars: list[list], pairs: int) -> Figure:
    return {
        "id": name,
        "title": title,
        "axis": "delay of the rule, in steps",
        "caption": f"Means over {counted(pairs, 'pair')} of forks, with 95% intervals. Blue ones "
        "leave out 0. An interval is open, and has no line, on the side where a fork never learnt.",
        "bars": bars,
        "hasIntervals": True,
    }
