"""The figures behind an explanation or a fork's arms: labelled bars, with any intervals."""

import math
from collections.abc import Sequence
from typing import Any

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation, Section
from jaxattn.analysis.accounts.facts import Account
from jaxattn.analysis.accounts.forks import arm_rows
from jaxattn.analysis.accounts.wording import counted, listed

_MOST_BARS = 24
_CLEAR = ("later", "sooner")
Figure = dict[str, Any]


def add(explanation: Explanation, entries: Sequence[dict[str, Any]], first: int) -> list[Section]:
    """Give the entries of one run their figures, and return its text with the page's own links."""
    for account in explanation:
        figures = [
            draw(account) for draw in (_harder, _carriers, _attended, _types, _frozen, _kinds)
        ]
        entries[account.member]["evidence"] = [figure for figure in figures if figure["bars"]]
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


def _harder(account: Account) -> Figure:
    harder = account.transition.harder if account.transition else {}
    bar = account.timeline.rules.systematic if account.timeline else 1
    return {
        "id": "harder",
        "title": "How far the rule carries",
        "axis": "accuracy at the worst level",
        "caption": f"Only examples that no shortcut solves count. Blue bars reach {bar:.0%}.",
        "bars": [_bar(name, share, share >= bar) for name, share in harder.items()],
        "lines": [bar],
    }


def _carriers(account: Account) -> Figure:
    carriers = {(one.when, one.name) for one in account.heads}
    bars = [
        _bar(f"{when}: {name}", share, (when, name) in carriers)
        for when, shares in account.shares.items()
        for name, share in list(shares.items())[: _MOST_BARS // 2]
    ]
    return {
        "id": "carriers",
        "title": "Which heads carry the answer",
        "axis": "share of the answer",
        "caption": "The input is changed so that the answer changes. A head's share is how much of "
        "that change its output alone brings about. Heads that feed each other all count, so "
        "shares can add up to over 1. Blue heads are named in the text.",
        "bars": bars,
    }


def _attended(account: Account) -> Figure:
    bars = []
    for one in account.heads:
        if one.target:
            bars.append(_bar(f"{one.when}: {one.name}, on {one.target}", one.attention, True))
            bars.append(_bar("even attention", one.attention_uniform, False))
    return {
        "id": "attended",
        "title": "What those heads attend to",
        "axis": "share of attention",
        "caption": "Each position counts by how much the head's output there matters.",
        "bars": bars,
    }


def _types(account: Account) -> Figure:
    bars = []
    for one in account.heads:
        if one.scores:
            lean = one.scores.symbolic - one.scores.positional
            control = one.scores.symbolic_shuffled - one.scores.positional_shuffled
            bars.append(_bar(f"{one.when}: {one.name}", lean, bool(one.scores.clear_as)))
            bars.append(_bar("with shuffled weights", control, False))
    return {
        "id": "types",
        "title": "Whether those heads attend by position or by symbol",
        "axis": "← positional · symbolic →",
        "caption": "Each bar is the symbolic score minus the positional one. Blue heads stand "
        "clear of their shuffled control.",
        "bars": bars,
    }


def _frozen(account: Account) -> Figure:
    bars = []
    for one in account.causes:
        label = f"{one.arm}: {listed(one.heads)}, against the {one.against}"
        bars.append(_bar(label, one.delay, one.verdict in _CLEAR, one.low, one.high))
    pairs = account.causes[0].pairs if account.causes else 0
    return _delays("delays", "What freezing heads does", bars, pairs)


def _kinds(account: Account) -> Figure:
    strongest = sorted(account.data, key=lambda kind: -abs(kind.z_score))[:_MOST_BARS]
    kinds = sorted(strongest, key=lambda kind: kind.z_score)
    window = f", from step {kinds[0].start:,} to {kinds[0].stop:,}" if kinds else ""
    return {
        "id": "kinds",
        "title": f"What pushed it{window}",
        "axis": "← held it back · pushed it on →",
        "caption": "Each bar is a kind's summed influence, in standard deviations of that of as "
        "many random examples. Blue ones are clear.",
        "bars": [_bar(kind.kind, -kind.z_score, bool(kind.effect)) for kind in kinds],
        "lines": [-3, 3],
    }


def of_arms(comparison: xr.Dataset) -> Figure:
    rows = arm_rows(comparison)
    bars = [
        _bar(
            row["label"],
            row["delay"],
            row["verdict"] in _CLEAR,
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
