"""Which kinds of training example pushed a member toward the rule, and which held it back."""

from typing import TYPE_CHECKING, Literal

import numpy as np
import xarray as xr
from jaxtyping import Bool
from scipy import special

from jaxattn.analysis.accounts.facts import Kind
from jaxattn.analysis.timeline import Timeline
from jaxattn.heuristics import DESCRIPTIONS
from jaxattn.runs.attribution.attribute import Attribution
from jaxattn.runs.attribution.examples import ANSWERED_BY
from jaxattn.runs.attribution.sums import z_score
from jaxattn.runs.explaining.parts import Undecided, require_transition

if TYPE_CHECKING:
    from jaxattn.runs.run import Run

WINDOW = 100
_CLEAR = 3.0  # In standard deviations. It rises with the number of kinds that are tried.
_RISK = 0.05
_MOST_LEVELS = 32
_FEWEST_ROWS = 30
_SAME_KIND = 0.8  # The share of their rows that two kinds have in common.


def kinds_of(run: "Run", timeline: Timeline) -> list[Kind]:
    """Over the steps after its shortcut, or else over the last ones before its transition."""
    results = _attributed(run, timeline)
    influence = results.influence.values
    kinds = _kinds(results, run.member_task(timeline.member).descriptions)
    if not kinds:
        raise Undecided(
            "Its training examples fall into no kinds, such as strata or a table's other columns. "
            "`jaxattn attribute` ranks single examples."
        )
    clear = max(_CLEAR, -special.ndtri(_RISK / 2 / len(kinds)))
    found = []
    for name, rows in kinds.items():
        total = float(influence[rows].sum())
        score = z_score(influence, rows)
        effect: Literal["pushed", "held back"] | None = None
        if abs(score) > clear and score * total > 0:
            effect = "held back" if total > 0 else "pushed"
        kind = Kind(
            kind=name,
            rows=int(rows.sum()),
            influence=total,
            z_score=score,
            effect=effect,
            start=results.start,
            stop=results.stop,
            correlation=float(results.retraining_correlation),
        )
        found.append(kind)
    return found


def _attributed(run: "Run", timeline: Timeline) -> xr.Dataset:
    turn = require_transition(timeline)
    start = max(timeline.first_step, min(timeline.heuristic_end or turn, turn - WINDOW))
    target = "hard_loss" if run.member_examples(timeline.member).heuristics else None
    attribution = Attribution(run._history(), timeline.member, target, where={})
    results = attribution.results(start, min(start + WINDOW, turn))
    if "shorter_window" in results.attrs:
        results = attribution.results(*results.shorter_window)
    if "withheld" in results.attrs:
        raise Undecided(f"The evidence does not decide. {results.withheld}")
    return results


def _kinds(
    results: xr.Dataset, descriptions: dict[str, str]
) -> dict[str, Bool[np.ndarray, " row"]]:
    """Rows by the shortcut that solves them, and by each column that has few values."""
    words = DESCRIPTIONS | descriptions
    kinds = {}
    by_column: dict[str, np.ndarray] = {}
    solved = []
    for key, column in results.coords.items():
        name = str(key)
        if column.dims != ("row",) or name in ("row", "step", "text"):
            continue
        if name.startswith(ANSWERED_BY):
            shortcut = name.removeprefix(ANSWERED_BY)
            way = words.get(shortcut, f"following {shortcut}")
            solved.append(np.equal(column.values, True))
            kinds[f"examples that can be solved by {way}"] = solved[-1]
            continue
        cells = column.values.astype(str)
        levels = np.unique(cells)
        if len(levels) <= _MOST_LEVELS:
            label = name.removeprefix("row_").replace("_", " ")
            by_column |= {f"examples with {label} {level}": cells == level for level in levels}
    if solved:
        kinds["examples that no shortcut solves"] = ~np.any(solved, axis=0)
    for name, rows in by_column.items():
        overlaps = [(rows & other).sum() / (rows | other).sum() for other in kinds.values()]
        if max(overlaps, default=0) < _SAME_KIND:
            kinds[name] = rows
    return {
        name: rows for name, rows in kinds.items() if min(rows.sum(), (~rows).sum()) >= _FEWEST_ROWS
    }
