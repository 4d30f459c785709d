"""A rule that was found, as a phrase of a sentence."""

from jaxattn.analysis.timeline import Shortcut


def in_words(shortcut: Shortcut) -> str:
    """Return the rule as a phrase for a stranger, as in `answering with the first token`."""
    if shortcut.rule == "constant":
        return f"always answering {shortcut.answer}"
    if shortcut.rule == "commonest":
        return "answering with the input's commonest token"
    position = shortcut.position or 0
    if shortcut.rule == "neighbour":
        side = "after" if position > 0 else "before"
        return f"going by the {_ordinal(abs(position))} token {side} {shortcut.marker}"
    token = _token_at(position)
    if shortcut.rule == "pair":
        return f"going only by {token} and {_token_at(shortcut.second_position or 0)}"
    if shortcut.part is not None:
        token = f"the {_ordinal(shortcut.part + 1)} part of {token}"
    return f"answering with {token}" if shortcut.rule == "copy" else f"going only by {token}"


def _token_at(position: int) -> str:
    if position >= 0:
        return f"the {_ordinal(position + 1)} token"
    return "the last token" if position == -1 else f"the {_ordinal(-position)} token from the end"


def _ordinal(number: int) -> str:
    if number <= 5:
        return ("first", "second", "third", "fourth", "fifth")[number - 1]
    is_teen = number % 100 in (11, 12, 13)
    return f"{number}{'th' if is_teen else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
