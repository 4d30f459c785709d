"""What one member's recorded scores say of its heads: which are pure, and which stand clear."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxattn.analysis.spans import segment
from jaxattn.analysis.timeline import ClearHead, HeadScores, PureHead
from jaxattn.settings.phases import CLEARANCE, PhaseRules

if TYPE_CHECKING:
    import xarray as xr

COMPARED = ("positional", "symbolic", "positional_shuffled", "symbolic_shuffled")
# With 8 shuffles a clearance is uncertain by a fifth. So one that has stood clear may sink to this.
_STAYS_CLEAR = 2.0
_HOLD = 3  # Evaluations in a row.
NO_ENTROPY = "The attention weights are not known to be a distribution, so they have no entropy."


def clear_as(clearance: float) -> Literal["positional", "symbolic"] | None:
    """The kind toward which a head stands clear of its shuffled control, if it does."""
    if clearance >= CLEARANCE:
        return "positional"
    if clearance <= -CLEARANCE:
        return "symbolic"
    return None


def clear_heads(results: "xr.Dataset", end: int) -> list[ClearHead]:
    """The spans in which a head stands clear. Every table, figure and page goes by these."""
    if "clearance" not in results or not results.sizes["step"]:
        return []
    clearances = results.clearance.transpose("step", "layer", "head").values
    edges = [*results.step.values.tolist(), end]
    hold = min(_HOLD, len(clearances))
    heads = []
    for layer, head in np.ndindex(clearances.shape[1:]):
        for kind, sign in (("positional", 1), ("symbolic", -1)):
            leaning = sign * clearances[:, layer, head]
            for near in segment((leaning >= _STAYS_CLEAR).tolist(), hold, between=False):
                is_clear = (leaning[near.first : near.stop] >= CLEARANCE).tolist()
                held = [span for span in segment(is_clear, hold, between=False) if span.label]
                if near.label and held and len(is_clear) >= hold:
                    start = edges[near.first + held[0].first]
                    span: Any = {"kind": kind, "start": start, "end": edges[near.stop]}
                    place = results.clearance.isel(layer=layer, head=head)
                    heads.append(ClearHead(layer=int(place.layer), head=int(place["head"]), **span))
    return sorted(heads, key=lambda head: head.start)


def kind_at(heads: Sequence[ClearHead], layer: int, head: int, step: int) -> Any:
    """The kind toward which a head stands clear at a step, or None."""
    for span in heads:
        if (span.layer, span.head) == (layer, head) and span.start <= step < span.end:
            return span.kind
    return None


def last_scores(results: "xr.Dataset", clear: Sequence[ClearHead]) -> list[HeadScores]:
    if "clearance" not in results or not results.sizes["step"]:
        return []
    last = {name: results[name].values[-1] for name in (*COMPARED, "clearance")}
    heads = []
    for layer, head in np.argwhere(np.isfinite(last["clearance"])).tolist():
        scores = {name: float(last[name][layer, head]) for name in COMPARED}
        kind = kind_at(clear, layer, head, int(results.step[-1]))
        heads.append(HeadScores(layer=layer, head=head, clear_as=kind, **scores))
    return heads


def pure_heads(
    results: "xr.Dataset",
    rules: PhaseRules,
    end: int,
    transition: int | None,
    clear: Sequence[ClearHead] = (),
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
                steps = edges[span.first : span.stop]
                kinds = [kind_at(clear, layer, head, step) for step in steps]
                is_clear = 2 * kinds.count(span.label) > len(kinds)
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
