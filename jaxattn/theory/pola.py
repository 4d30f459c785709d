"""Position-only linear attention (POLA): `f(x, i) = sum over j <= i of p[label(i, j)] x_j`.

After Chen et al. (2510.04130). Rows and columns count from 1. A target is the function that gives
the weight of x_j in row i.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from statistics import fmean

import xarray as xr

from jaxattn.errors import InputError
from jaxattn.theory.checks import number_from, require_function, whole_number


def fit_pola(
    target: Callable[[int, int], float],
    label: Callable[[int, int], Hashable],
    trained_rows: int = 5,
    rows: int = 20,
) -> xr.Dataset:
    """Each pair's `weight` after training on the first rows, beside its `target` and `error`.

    It is where gradient descent from zero ends, on squared error with independent inputs of equal
    variance: the mean target of the pairs that share a label, or zero if training has none.
    """
    require_function(target, "target")
    require_function(label, "label")
    trained_rows = whole_number(trained_rows, "trained_rows", least=0)
    rows = whole_number(rows, "rows", least=1)
    target = partial(number_from, target, "target")
    if not isinstance(first := label(1, 1), Hashable):
        raise InputError(f"label must return a number, text or tuple, not {type(first).__name__}.")
    by_label = defaultdict(list)
    for i, j in _pairs(trained_rows):
        by_label[label(i, j)].append(target(i, j))
    cells = {pair: (fmean(by_label.get(label(*pair), [0])), target(*pair)) for pair in _pairs(rows)}
    places = range(1, rows + 1)
    grid = [[cells.get((i, j), (0.0, 0.0)) for j in places] for i in places]
    axes = {"query": list(places), "key": list(places), "kind": ["weight", "target"]}
    found = xr.DataArray(grid, axes).to_dataset("kind")
    return found.assign(error=abs(found.weight - found.target))


def linear_complexity(target: Callable[[int, int], float], rows: int) -> int:
    """The linear representation complexity (LRC): distinct weights other than 0, up to a row."""
    require_function(target, "target")
    pairs = _pairs(whole_number(rows, "rows", least=0))
    return len({float(number_from(target, "target", *pair)) for pair in pairs} - {0})


def _pairs(rows: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(1, rows + 1) for j in range(1, i + 1)]
