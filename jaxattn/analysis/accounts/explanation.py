"""The accounts of several members, and their text."""

import textwrap
from collections import defaultdict
from typing import NamedTuple

from jaxattn.analysis.accounts.facts import Account, Part
from jaxattn.analysis.accounts.sentences import Statement, statements
from jaxattn.analysis.seeds import by_condition
from jaxattn.analysis.setting_names import describe_settings

TITLES: dict[Part, str] = {
    "shortcuts": "Shortcut",
    "transition": "Rule",
    "heads": "Heads",
    "causes": "Cause",
    "data": "Data",
}
_WIDTH = 100
_MARGIN = 12


class Section(NamedTuple):
    """What is said of one member, or of one condition over its seeds, by each part's title."""

    heading: str
    members: list[int]
    parts: dict[str, list[Statement]]


class Explanation(list[Account]):
    """A list with an `Account` of each member. Printed, it is a short text in plain sentences."""

    def sections(self) -> list[Section]:
        """Return the text: a section for each member, or for each condition with several seeds."""
        groups = defaultdict(list)
        for account in self:
            groups[tuple(account.seeds)].append(account)
        return [
            Section(
                heading=_heading(seeds),
                members=[account.member for account in seeds],
                parts={TITLES[part]: said for part, said in statements(seeds).items()},
            )
            for seeds in groups.values()
        ]

    def __repr__(self) -> str:
        blocks = []
        for section in self.sections():
            lines = [section.heading]
            for title, said in section.parts.items():
                lines += _as_lines(title, said)
            blocks.append("\n".join(lines))
        return "\n\n".join(blocks)


def _as_lines(title: str, said: list[Statement]) -> list[str]:
    text = "".join(("\n" if one.starts_line else " ") + one.text for one in said).strip()
    lines = []
    for paragraph in text.splitlines():
        lines += textwrap.wrap(paragraph, _WIDTH - _MARGIN, break_on_hyphens=False)
    margins = [f"  {title}", *[""] * (len(lines) - 1)]
    return [margin.ljust(_MARGIN) + line for margin, line in zip(margins, lines, strict=False)]


def _heading(seeds: list[Account]) -> str:
    timelines = [account.timeline for account in seeds if account.timeline]
    if not timelines:
        return "This series of checkpoints"
    if len(seeds) == 1:
        settings = describe_settings(timelines[0].settings)
        return f"Member {seeds[0].member} ({settings})" if settings else f"Member {seeds[0].member}"
    ((shared, _),) = by_condition(timelines)
    counted = f"{len(seeds)} seeds, in medians"
    return f"With {describe_settings(shared)}: {counted}" if shared else counted
