"""From a label at each evaluation to spans that noise at a threshold cannot break up.

Phases, shortcuts, pure heads and learnt levels are all cut here.
"""

from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

_NOTHING = object()  # None may be a label.


class Span(NamedTuple):
    """The evaluations from index `first` up to, but not at, index `stop`."""

    label: Any
    first: int
    stop: int


def segment(
    labels: Sequence[Hashable], hold: int, between: Hashable = None, opening: Hashable = _NOTHING
) -> list[Span]:
    """Cut the labels into spans that cover them all.

    A label starts a span when it holds `hold` times running. A span ends when its label fails that
    many times running, and if nothing else holds by then, what follows is `between`. The `opening`
    label needs no holding, but counts only at the start. Any span but `between` has its own label
    at both of its ends.
    """
    if not labels:
        return []
    starts = _starts(list(labels), hold, between, opening)
    stops = [*(first for _, first in starts[1:]), len(labels)]
    assigned = [between] * len(labels)
    for (label, first), stop in zip(starts, stops, strict=True):
        matching = [index for index in range(first, stop) if labels[index] == label]
        if matching:
            for index in range(matching[0], matching[-1] + 1):
                assigned[index] = label

    spans: list[Span] = []
    for label, run in groupby(assigned):
        first = spans[-1].stop if spans else 0
        spans.append(Span(label, first, first + len(list(run))))
    return spans


def _starts(
    labels: list[Hashable], hold: int, between: Hashable, opening: Hashable
) -> list[tuple[Hashable, int]]:
    def held_at(index: int) -> Hashable:
        window = labels[index : index + hold]
        if len(window) == hold and len(set(window)) == 1:
            return window[0]
        return _NOTHING

    held = [held_at(index) for index in range(len(labels) + hold)]
    first_held = next((label for label in held if label is not _NOTHING), labels[0])
    begin = 0
    if opening in (labels[0], first_held):
        starts = [(opening, 0)]
        begin = labels.index(opening)
    elif labels[0] == first_held:
        starts = [(first_held, 0)]
    else:
        starts = [(between, 0)]

    for index in range(begin + 1, len(labels) - hold + 1):
        current, _ = starts[-1]
        if current in labels[index : index + hold]:
            continue
        label = held[index]
        coming = set(held[index : index + hold]) - {_NOTHING, between, opening}
        if label is _NOTHING and coming:
            continue  # The gap before the next span is too short to be one itself.
        if label in (_NOTHING, opening):
            label = between
        if label != current:
            starts.append((label, index))
    return starts
