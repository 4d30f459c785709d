"""Influence by row, and its sums over each kind of example."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from jaxattn.runs.attribution.examples import ANSWERED_BY

# A file's column may have one of these names.
_TAKEN = ("row", "shortcut", "retraining", "influence", "target_value")


def by_kind(
    influence: Float[np.ndarray, " row"], examples: pd.DataFrame, strata: Sequence[str]
) -> xr.Dataset:
    """A row's own level of a stratum is `row_<stratum>`, since the sums' axis has that name."""
    results = xr.Dataset({"influence": ("row", influence)}, {"row": examples.index.to_numpy()})
    for name, cells in examples.items():
        label = f"row_{name}" if name in strata or name in _TAKEN else str(name)
        results.coords[label] = ("row", np.array(cells.tolist()))

    for stratum in strata:
        if stratum in examples:
            levels = sorted(examples[stratum].dropna().unique())
            kinds = {level: examples[stratum] == level for level in levels}
            results.update(_sums(influence, stratum, kinds))
    answered = examples.filter(regex=f"^{ANSWERED_BY}").eq(True)
    if len(answered.columns):
        kinds = {str(name).removeprefix(ANSWERED_BY): rows for name, rows in answered.items()}
        results.update(_sums(influence, "shortcut", kinds | {"none": ~answered.any(axis=1)}))
    return results


def z_score(influence: Float[np.ndarray, " row"], kind: Bool[np.ndarray, " row"]) -> float:
    """Of a kind's summed influence, among the sums of as many rows that are drawn at random."""
    spread = influence.std() * np.sqrt(kind.sum() * (1 - kind.mean()))
    return float((influence[kind].sum() - influence.mean() * kind.sum()) / spread)


def _sums(influence: np.ndarray, dim: str, kinds: dict[object, pd.Series]) -> xr.Dataset:
    masks = np.array(list(kinds.values()), float)
    sums = {
        f"influence_by_{dim}": (dim, masks @ influence),
        f"rows_by_{dim}": (dim, masks.sum(axis=1).astype(int)),
    }
    return xr.Dataset(sums, {dim: list(kinds)})
