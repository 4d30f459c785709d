"""The exclusion inequality, and the discrepancy of the two mechanisms beside its bounds.

Discrepancy is the gap between the top logit and the next distinct one. It is measured here over
every input, from the mechanisms' logit formulas in float64, since the gaps get below 1e-5.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jax.typing import ArrayLike
from jaxtyping import Float

from jaxattn.theory.checks import require_angle, square_matrix, whole_number, whole_numbers
from jaxattn.theory.mechanisms import INDEX_ANGLE, RETRIEVAL_ANGLE


def exclusion_sides(slot_logits: ArrayLike) -> tuple[float, float]:
    """Both sides of an inequality that holds for any M[token a, slot j]:

        variance of M[j,j]  <=  mean of (M[a,j] - M[j,j])^2 + (M[a,j] - M[a,a])^2

    The terms on the right are zero for a positional and for a symbolic head. So a head that is both
    has equal logits everywhere: it is uniform.
    """
    logits = np.asarray(square_matrix(slot_logits, "slot_logits"), float)
    real = np.diagonal(logits)
    return float(real.var()), float(np.mean((logits - real) ** 2 + (logits - real[:, None]) ** 2))


def index_logits(length: int, angle: float) -> Float[np.ndarray, "offset key"]:
    """`cos((n - j - k) angle)` at the last position n, for each offset k."""
    return np.cos((length - 1 - np.arange(length) - np.arange(length)[:, None]) * angle)


def retrieval_logits(length: int, angle: float, letters: int) -> Float[np.ndarray, "letter key"]:
    """`cos(d w + (n - j) angle)` at the last position n, for a letter d past the one sought."""
    differences = 2 * np.pi / letters * np.arange(letters)[:, None]
    return np.cos(differences + (length - 1 - np.arange(length)) * angle)


def index_discrepancy(lengths: Sequence[int], angle: float = INDEX_ANGLE) -> xr.Dataset:
    """The `worst` and `best` discrepancy, and `bound`, min(1 - cos angle, 2 pi^2 / n^2).

    The paper states the bound for the best input, where it can fail. It holds for the worst.
    """
    require_angle(angle)

    def at(length: int) -> dict[str, float]:
        logits = index_logits(length, angle)
        gaps = logits.max(axis=1, keepdims=True) - logits
        by_offset = np.min(gaps, axis=1, where=gaps > 1e-12, initial=2.0)
        bound = min(1 - np.cos(angle), 2 * np.pi**2 / length**2)
        return {"worst": by_offset.min(), "best": by_offset.max(), "bound": bound}

    return _by_length(lengths, at)


def retrieval_discrepancy(
    lengths: Sequence[int], angle: float = RETRIEVAL_ANGLE, letters: int = 8
) -> xr.Dataset:
    """The `worst` and `best` discrepancy, and `bound`, 1 - cos(w - n angle).

    The worst input has the sought letter twice, so `worst_single_match` leaves such inputs out.
    """
    require_angle(angle)
    letters = whole_number(letters, "letters", least=2)

    def at(length: int) -> dict[str, float]:
        logits = retrieval_logits(length, angle, letters)
        match, elsewhere = logits[0], ~np.eye(length, dtype=bool)
        closest = (match[:, None] - logits[1:].max(axis=0))[elsewhere].min()
        farthest = (match[:, None] - logits[1:].min(axis=0)).min(axis=1, where=elsewhere, initial=2)
        return {
            "worst": min(closest, np.abs(np.diff(match)).min() or closest),
            "worst_single_match": closest,
            "best": farthest.max(),
            "bound": 1 - np.cos(2 * np.pi / letters - length * angle),
        }

    return _by_length(lengths, at)


def _by_length(lengths: Any, at: Callable[[int], dict[str, float]]) -> xr.Dataset:
    lengths = whole_numbers(lengths, "lengths", least=2)
    rows = [at(length) for length in lengths]
    columns = {name: ("length", [row[name] for row in rows]) for name in rows[0]}
    return xr.Dataset(columns, {"length": lengths})
