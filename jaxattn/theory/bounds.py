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
    """Compute both sides of the inequality by which positional and symbolic attention conflict.

    Fix a query, and let M[a, j] be the logit that the token now in slot a would get in slot j. The
    diagonal thus holds the actual logits. For any M:

        variance of M[j,j]  <=  mean of (M[a,j] - M[j,j])^2 + (M[a,j] - M[a,a])^2

    The first term on the right is zero for a positional head, and the second for a symbolic one. So
    a head that is both has equal logits everywhere, and its attention is uniform. The result is
    from Urrutia et al. (arXiv 2511.11579), and this form of it is ours.

    Args:
        slot_logits: The square matrix M, with a row for each token and a column for each slot.

    Returns:
        The left side and the right side.

    Example:
        >>> from jaxattn.theory import exclusion_sides
        >>> exclusion_sides([[0, 2], [0, 2]])  # A positional head: only the slot matters.
        (1.0, 2.0)
    """
    logits = np.asarray(square_matrix(slot_logits, "slot_logits"), float)
    actual = np.diagonal(logits)
    deviations = (logits - actual) ** 2 + (logits - actual[:, None]) ** 2
    return float(actual.var()), float(np.mean(deviations))


def index_logits(length: int, angle: float) -> Float[np.ndarray, "offset key"]:
    """Compute `cos((n - j - k) angle)` for the query at the last position n, offset k and key j."""
    distances = length - 1 - np.arange(length)
    offsets = np.arange(length)[:, None]
    return np.cos((distances - offsets) * angle)


def retrieval_logits(length: int, angle: float, letters: int) -> Float[np.ndarray, "letter key"]:
    """Compute `cos(d w + (n - j) angle)` for the query at the last position n and each key j.

    The key's letter lies d places after the one that is sought, and w is 2 pi / letters.
    """
    differences = 2 * np.pi / letters * np.arange(letters)[:, None]
    distances = length - 1 - np.arange(length)
    return np.cos(differences + distances * angle)


def index_discrepancy(lengths: Sequence[int], angle: float = INDEX_ANGLE) -> xr.Dataset:
    """Measure how clearly the Index mechanism picks its key, at each length of input.

    The mechanism is that of `solve_number`. A query at position n that points k places back gives
    the key at j the logit `cos((n - j - k) angle)`. The discrepancy is the gap between the top
    logit and the next distinct one. Urrutia et al. (arXiv 2605.31558) bound it by
    `min(1 - cos(angle), 2 pi^2 / length^2)`. They state the bound for the best input, where it can
    fail. It holds for the worst.

    Args:
        lengths: The numbers of tokens to measure at, each 2 or more.
        angle: The RoPE plane's angle, in radians per token.

    Returns:
        A dataset along `length`, with the `worst` and the `best` discrepancy over all offsets, and
        the paper's `bound`.

    Example:
        >>> from jaxattn.theory import index_discrepancy
        >>> gaps = index_discrepancy([17, 100])
        >>> (gaps.worst <= gaps.bound).values.tolist()
        [True, True]
    """
    require_angle(angle)

    def at_length(length: int) -> dict[str, float]:
        logits = index_logits(length, angle)
        gaps = logits.max(axis=1, keepdims=True) - logits
        by_offset = np.min(gaps, axis=1, where=gaps > 1e-12, initial=2.0)
        bound = min(1 - np.cos(angle), 2 * np.pi**2 / length**2)
        return {"worst": by_offset.min(), "best": by_offset.max(), "bound": bound}

    return _dataset_by_length(lengths, at_length)


def retrieval_discrepancy(
    lengths: Sequence[int], angle: float = RETRIEVAL_ANGLE, letters: int = 8
) -> xr.Dataset:
    """Measure how clearly the Retrieval mechanism picks its key, at each length of input.

    The mechanism is that of `solve_letter`. The letters lie w = 2 pi / letters apart on a circle. A
    query at position n that seeks the letter c gives the key at j the logit
    `cos((letter_j - c) w + (n - j) angle)`. The discrepancy is the gap between the top logit and
    the next distinct one. Urrutia et al. (arXiv 2605.31558) bound it by
    `1 - cos(w - length * angle)`. Their proof takes the worst rival key. The farthest key is
    `length - 1` away, so the bound holds with that in place of `length`.

    Args:
        lengths: The numbers of tokens to measure at, each 2 or more.
        angle: The RoPE plane's angle, in radians per token.
        letters: The number of different letters, 2 or more.

    Returns:
        A dataset along `length`, with the `worst` and the `best` discrepancy over all inputs, the
        paper's `bound` and the `corrected_bound`. The worst input has the sought letter twice, so
        `worst_single_match` gives the worst of those that have it once.
    """
    require_angle(angle)
    letters = whole_number(letters, "letters", least=2)

    def at_length(length: int) -> dict[str, float]:
        logits = retrieval_logits(length, angle, letters)
        match = logits[0]
        elsewhere = ~np.eye(length, dtype=bool)
        # Both are over the position of the match and that of another letter.
        least_leads = match[:, None] - logits[1:].max(axis=0)
        greatest_leads = match[:, None] - logits[1:].min(axis=0)
        closest = least_leads[elsewhere].min()
        farthest = greatest_leads.min(axis=1, where=elsewhere, initial=2)
        between_matches = np.abs(np.diff(match)).min()  # At 0 they tie, which is no gap.
        return {
            "worst": min(closest, between_matches or closest),
            "worst_single_match": closest,
            "best": farthest.max(),
            "bound": 1 - np.cos(2 * np.pi / letters - length * angle),
            "corrected_bound": 1 - np.cos(2 * np.pi / letters - (length - 1) * angle),
        }

    return _dataset_by_length(lengths, at_length)


def _dataset_by_length(lengths: Any, at_length: Callable[[int], dict[str, float]]) -> xr.Dataset:
    lengths = whole_numbers(lengths, "lengths", least=2)
    rows = [at_length(length) for length in lengths]
    columns = {name: ("length", [row[name] for row in rows]) for name in rows[0]}
    return xr.Dataset(columns, {"length": lengths})
