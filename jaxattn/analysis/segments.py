"""From a label at each evaluation to segments that noise at a threshold cannot break up."""

from collections.abc import Sequence


def held_segments(
    labels: Sequence[int], hold: int, between: int, opening: int | None = None
) -> list[tuple[int, int]]:
    """Each segment's label and first index.

    A label starts a segment when it holds `hold` times running. A segment ends when it fails that
    many times running, and if nothing else holds by then, what follows is `between`. The `opening`
    label needs no holding, but counts only at the start. Any segment but `between` has its own
    label at both of its ends.
    """
    if not len(labels):
        return []

    def held_at(index: int) -> int | None:
        window = list(labels[index : index + hold])
        return window[0] if window == window[:1] * hold and window else None

    held = (label for label in map(held_at, range(len(labels))) if label is not None)
    first_held = next(held, labels[0])
    if opening is not None and opening in (labels[0], first_held):
        segments = [(opening, 0)]
        start = list(labels).index(opening)
    else:
        segments = [(first_held if labels[0] == first_held else between, 0)]
        start = 0
    for index in range(start + 1, len(labels) - hold + 1):
        if segments[-1][0] in labels[index : index + hold]:
            continue
        label = held_at(index)
        coming = {held_at(at) for at in range(index, index + hold)} - {None, between, opening}
        if label is None and coming:
            continue  # The gap before the next segment is too short to be one itself.
        label = between if label in (None, opening) else label
        if label != segments[-1][0]:
            segments.append((label, index))
    return _trimmed(segments, labels, between)


def _trimmed(
    segments: list[tuple[int, int]], labels: Sequence[int], between: int
) -> list[tuple[int, int]]:
    """Give to `between` whatever lies before a segment's first own label, or after its last."""
    assigned = [between] * len(labels)
    ends = [*(start for _, start in segments[1:]), len(labels)]
    for (label, start), end in zip(segments, ends, strict=True):
        own = [index for index in range(start, end) if labels[index] == label]
        if own:
            assigned[own[0] : own[-1] + 1] = [label] * (own[-1] + 1 - own[0])
    return [(label, at) for at, label in enumerate(assigned) if not at or label != assigned[at - 1]]
