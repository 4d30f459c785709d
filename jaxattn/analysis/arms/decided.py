"""How much of a model's fate is fixed at a step, from repeats that go on with fresh batches."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from scipy import special

from jaxattn.analysis.arms.pairs import Match
from jaxattn.analysis.seeds import latest_transition
from jaxattn.store.manifest import ARM, FORK_STEP


def decided(matches: Sequence[Match], confidence: float) -> xr.Dataset:
    """The decided share of each arm and fork step, and how often each parent has each outcome.

    A member that never turns counts as turning at its end.
    """
    members = pd.DataFrame(
        {
            ARM: match.arm,
            FORK_STEP: match.fork_step,
            "parent": match.member.settings["parent"],
            "outcome": match.member.outcome,
            "step": np.clip(latest_transition(match.member), 1, match.member.last_step),
        }
        for match in matches
    )
    shares = {}
    for cell, alike in members.groupby([ARM, FORK_STEP], sort=False):
        by_parent = [np.log(steps.to_numpy(float)) for _, steps in alike.groupby("parent").step]
        shares[cell] = decided_share(by_parent, confidence)
    index = pd.MultiIndex.from_tuples(list(shares), names=[ARM, FORK_STEP])
    names = ["decided_share", "decided_low", "decided_high"]
    table = pd.DataFrame(list(shares.values()), index, names).to_xarray()

    counts = members.value_counts([ARM, FORK_STEP, "parent", "outcome"]).to_xarray().fillna(0)
    return table.merge(_frequencies(counts, confidence), join="left")


def decided_share(
    by_parent: Sequence[Float[np.ndarray, " _repeat"]], confidence: float = 0.95
) -> tuple[float, float, float]:
    """The share of the variance that lies between parents, and its interval.

    This is the intraclass correlation of a one-way analysis of variance. The plain variance of the
    parents' means would not do: it holds some of the repeats' noise, even for identical parents.
    """
    parents = len(by_parent)
    counts = np.array([len(repeats) for repeats in by_parent])
    total = counts.sum()
    everyone = np.concatenate(by_parent)
    if parents < 2 or total == parents or np.ptp(everyone) == 0:
        return np.nan, np.nan, np.nan
    means = np.array([repeats.mean() for repeats in by_parent])
    between = counts @ (means - everyone.mean()) ** 2 / (parents - 1)
    within = np.sum((everyone - means.repeat(counts)) ** 2) / (total - parents)
    repeats = (total - counts @ counts / total) / (parents - 1)  # Their number, if all are equal.

    def share(ratio: float) -> float:
        explained = between / ratio
        return max(0.0, float((explained - within) / (explained + (repeats - 1) * within)))

    tail = (1 - confidence) / 2
    lower, upper = special.fdtri(parents - 1, total - parents, [tail, 1 - tail])
    return share(1), share(upper), share(lower)


def _frequencies(counts: xr.DataArray, confidence: float) -> xr.Dataset:
    """With Clopper and Pearson's interval."""
    repeats = counts.sum("outcome")
    others = (repeats - counts).transpose(*counts.dims)
    tail = (1 - confidence) / 2
    low = counts.copy(data=special.betaincinv(counts.values, others.values + 1, tail))
    high = counts.copy(data=special.betaincinv(counts.values + 1, others.values, 1 - tail))
    return xr.Dataset(
        {
            "outcome_share": counts / repeats.where(repeats > 0),
            "outcome_low": low.where(counts > 0, 0),
            "outcome_high": high.where(others > 0, 1),
        }
    )
