"""What one member's recorded scores say of its heads: which are pure, and which stand clear."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxattn.analysis.spans import segment
from jaxattn.analysis.timeline import HeadScores, PureHead
from jaxattn.settings.phases import CLEARANCE, PhaseRules

if TYPE_CHECKING:
    import xarray as xr

_COMPARED = ("positional", "symbolic", "positional_shuffled", "symbolic_shuffled")


def clear_as(clearance: float) -> Literal["positional", "symbolic"] | None:
    """The kind toward which a head stands clear of its shuffled control, if it does."""
    if clearance >= CLEARANCE:
        return "positional"
    if clearance <= -CLEARANCE:
        return "symbolic"
    return None


def last_scores(results: "xr.Dataset") -> list[HeadScores]:
    if "clearance" not in results or not results.sizes["step"]:
        return []
    last = {name: results[name].values[-1] for name in (*_COMPARED, "clearance")}
    heads = []
    for layer, head in np.argwhere(np.isfinite(last["clearance"])).tolist():
        scores = {name: float(last[name][layer, head]) for name in _COMPARED}
        kind = clear_as(last["clearance"][layer, head])
        heads.append(HeadScores(layer=layer, head=head, clear_as=kind, **scores))
    return heads


def pure_heads(
    results: "xr.Dataset", rules: PhaseRules, end: int, transition: int | None
) -> list[PureHead]:
    if not {"positional", "symbolic", "swappable_attention"} <= set(results):
        return []
    positional = results.positional.values
    symbolic = results.symbolic.values
    gap = rules.purity
    is_scored = results.swappable_attention.values >= gap
    is_positional = is_scored & (positional >= 1 - gap) & (symbolic <= gap)
    is_symbolic = is_scored & (symbolic >= 1 - gap) & (positional <= gap)
    labels = np.select([is_positional, is_symbolic], ["positional", "symbolic"], "mixed")
    edges = [*results.step.values.tolist(), end]

    heads = []
    for layer, head in np.ndindex(labels.shape[1:]):
        for span in segment(labels[:, layer, head].tolist(), rules.hold, between="mixed"):
            if span.label == "mixed":
                continue
            is_clear = None
            if "clearance" in results:
                clearance = np.median(results.clearance.values[span.first : span.stop, layer, head])
                is_clear = None if np.isnan(clearance) else clear_as(clearance) == span.label
            start = edges[span.first]
            pure = PureHead(
                layer=layer,
                head=head,
                kind=span.label,
                start=start,
                end=edges[span.stop],
                lead=None if transition is None else transition - start,
                is_clear=is_clear,
            )
            heads.append(pure)
    return heads
