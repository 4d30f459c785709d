"""Position-only linear attention (POLA): `f(x, i) = sum over j <= i of p[label(i, j)] x_j`.

After Chen et al. (2510.04130). Rows and columns count from 1. A target is the function that gives
the weight of x_j in row i.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from statistics import fmean

import numpy as np
import xarray as xr

from jaxattn.errors import InputError
from jaxattn.theory.checks import number_from, require_function, whole_number


def fit_pola(
    target: Callable[[int, int], float],
    label: Callable[[int, int], Hashable],
    trained_rows: int = 5,
    rows: int = 20,
) -> xr.Dataset:
    """Find what position-only linear attention learns from short inputs, and its error on long.

    The model is `f(x, i) = sum over j <= i of p[label(i, j)] x_j`, with one parameter for each
    label, after Chen et al. (arXiv 2510.04130). Positions count from 1. Nothing is trained, since
    the end of gradient descent from p = 0 is known, for squared error on independent inputs of
    equal variance. Each parameter is the mean target of the training pairs with its label, or 0 if
    there are none.

    Args:
        target: A function of (i, j) that gives the weight that x_j should have in output i.
        label: A function of (i, j) that stands for the position encoding. Pairs with the same label
            share a parameter. `lambda i, j: i - j` is a relative encoding.
        trained_rows: The number of outputs, from the first on, that training sees.
        rows: The number of outputs to evaluate.

    Returns:
        A dataset over `query` (i) and `key` (j), with the learnt `weight`, the `target` and their
        absolute difference, `error`. All are 0 where the key follows the query.

    Example:
        Relative labels generalise when the target is the previous input, and not when it is the
        first one.

        >>> from jaxattn.theory import fit_pola
        >>> float(fit_pola(lambda i, j: float(i - j == 1), lambda i, j: i - j).error.max())
        0.0
        >>> float(fit_pola(lambda i, j: float(j == 1), lambda i, j: i - j).error.max())
        1.0
    """
    require_function(target, "target")
    require_function(label, "label")
    trained_rows = whole_number(trained_rows, "trained_rows", least=0)
    rows = whole_number(rows, "rows", least=1)
    target = partial(number_from, target, "target")
    first = label(1, 1)
    if not isinstance(first, Hashable):
        raise InputError(f"label must return a number, text or tuple, not {type(first).__name__}.")
    by_label = defaultdict(list)
    for i, j in _pairs(trained_rows):
        by_label[label(i, j)].append(target(i, j))

    weights = np.zeros((rows, rows))
    targets = np.zeros((rows, rows))
    for i, j in _pairs(rows):
        weights[i - 1, j - 1] = fmean(by_label.get(label(i, j), [0]))
        targets[i - 1, j - 1] = target(i, j)

    axes = ("query", "key")
    positions = list(range(1, rows + 1))
    columns = {
        "weight": (axes, weights),
        "target": (axes, targets),
        "error": (axes, abs(weights - targets)),
    }
    return xr.Dataset(columns, coords={"query": positions, "key": positions})


def linear_complexity(target: Callable[[int, int], float], rows: int) -> int:
    """Count the distinct weights other than 0 that a target of linear attention has.

    This is the linear representation complexity (LRC) of Chen et al. (arXiv 2510.04130). The model
    of `fit_pola` needs a label for each such weight.

    Args:
        target: A function of (i, j) that gives the weight of x_j in output i, for 1 <= j <= i.
        rows: The number of outputs, from the first on, to look at.

    Returns:
        The number of distinct weights.
    """
    require_function(target, "target")
    rows = whole_number(rows, "rows", least=0)
    weights = {float(number_from(target, "target", i, j)) for i, j in _pairs(rows)}
    return len(weights - {0})


def _pairs(rows: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(1, rows + 1) for j in range(1, i + 1)]
