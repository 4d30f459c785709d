"""What one member's recorded scores say of its heads: which are pure, and which stand clear."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxattn.analysis.segments import held_segments
from jaxattn.analysis.timeline import HeadScores, PureHead
from jaxattn.settings.phases import CLEARANCE, PhaseRules

if TYPE_CHECKING:
    from jaxattn.store import Table

_MIXED, _POSITIONAL, _SYMBOLIC = range(3)
_COMPARED = ("positional", "symbolic", "positional_shuffled", "symbolic_shuffled")


def clear_as(clearance: float) -> Literal["positional", "symbolic"] | None:
    """The kind toward which a head stands clear of its shuffled control, if it does."""
    return (
        "positional" if clearance >= CLEARANCE else "symbolic" if clearance <= -CLEARANCE else None
    )


def last_scores(evaluations: "Table") -> Iterator[HeadScores]:
    if "clearance" not in evaluations.values or not len(evaluations.steps):
        return
    last = {name: evaluations.values[name][-1, 0] for name in (*_COMPARED, "clearance")}
    for layer, head in np.argwhere(np.isfinite(last["clearance"])).tolist():
        scores = {name: float(last[name][layer, head]) for name in _COMPARED}
        kind = clear_as(last["clearance"][layer, head])
        yield HeadScores(layer=layer, head=head, **scores, clear_as=kind)


def pure_heads(
    evaluations: "Table", rules: PhaseRules, end: int, transition: int | None
) -> Iterator[PureHead]:
    names = ("positional", "symbolic", "swappable_attention")
    if not all(name in evaluations.values for name in names):
        return
    positional, symbolic, swappable = (evaluations.values[name][:, 0] for name in names)
    gap = rules.purity
    steps = evaluations.steps.tolist()

    def pure(high: np.ndarray, low: np.ndarray) -> np.ndarray:
        return (high >= 1 - gap) & (low <= gap) & (swappable >= gap)

    kinds = [pure(positional, symbolic), pure(symbolic, positional)]
    labels = np.select(kinds, [_POSITIONAL, _SYMBOLIC], _MIXED)
    clearances = evaluations.values.get("clearance", np.nan * positional[:, None])[:, 0]
    for layer, head in np.ndindex(labels.shape[1:]):
        segments = held_segments(labels[:, layer, head].tolist(), rules.hold, between=_MIXED)
        edges = [*(index for _, index in segments), len(steps)]
        for (label, _), first, stop in zip(segments, edges, edges[1:], strict=False):
            if label != _MIXED:
                kind: Literal["positional", "symbolic"]
                kind = "positional" if label == _POSITIONAL else "symbolic"
                clearance = float(np.median(clearances[first:stop, layer, head]))
                yield PureHead(
                    layer=layer,
                    head=head,
                    kind=kind,
                    start=steps[first],
                    end=[*steps, end][stop],
                    lead=None if transition is None else transition - steps[first],
                    is_clear=None if np.isnan(clearance) else clear_as(clearance) == kind,
                )
