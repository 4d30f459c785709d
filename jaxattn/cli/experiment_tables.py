"""The tables of `compare` and `attribute`."""

import math
from typing import Any

import xarray as xr

from jaxattn.cli.tables import print_table
from jaxattn.runtime.display import printable

_SHOWN_ROWS = 5
_LONGEST_TEXT = 80


def print_comparison(comparison: xr.Dataset) -> None:
    is_delay = "delay" in comparison
    change = "delay" if is_delay else "difference"
    digits = ".1f" if is_delay else ".3g"
    interval = f"{comparison.confidence:.0%} interval"
    table = comparison[[change, "low", "high", "pairs", "censored", "verdict"]]
    axes = [str(dim) for dim in table.dims]
    rows = []
    for row in _rows(table):
        bounds = _interval(row["low"], row["high"], digits)
        figures = [_number(row[change], digits), bounds, row["pairs"], row["censored"]]
        rows.append([*(row[axis] for axis in axes), *figures, row["verdict"]])
    if comparison.sizes["arm"] > 1:
        title = "delay in steps" if is_delay else f"difference in {comparison.result}"
        print_table([*axes, title, interval, "pairs", "censored", "verdict"], rows)
        print(printable(comparison.about))
    if comparison.censored.any() and is_delay:
        print("A member that never turns counts as turning at the end, and opens the interval.")
    elif comparison.censored.any():
        print("A censored pair lacks the result, as after diverging, so its arm has no difference.")
    if "decided_share" in comparison:
        _print_decided(comparison, interval)
    elif comparison.sizes["arm"] == 1:
        print("There is only the control. Fork with arms, or with repeats.")


def _print_decided(comparison: xr.Dataset, interval: str) -> None:
    shares = comparison[["decided_share", "decided_low", "decided_high"]]
    axes = [str(dim) for dim in shares.dims]
    rows = []
    for row in _rows(shares):
        place = {axis: row[axis] for axis in axes}
        outcomes = comparison.outcome_share.sel(place).mean("parent").to_series()
        seen = ", ".join(f"{share:.0%} {name}" for name, share in outcomes[outcomes > 0].items())
        bounds = _interval(row["decided_low"], row["decided_high"], ".2f")
        rows.append([*place.values(), _number(row["decided_share"], ".2f"), bounds, seen])
    print_table([*axes, "decided share", interval, "outcomes"], rows)
    print(
        "The decided share is the part of the spread in transition steps that lies between "
        "parents. It needs several parents, and is 0 for identical ones."
    )


def _rows(table: xr.Dataset) -> list[dict[Any, Any]]:
    return table.to_dataframe().reset_index().to_dict("records")


def _number(value: float, digits: str) -> str:
    return "unknown" if math.isnan(value) else f"{value:{digits}}"


def _interval(low: float, high: float, digits: str) -> str:
    if math.isfinite(low) and math.isfinite(high):
        return f"{low:{digits}} to {high:{digits}}"
    if math.isfinite(low):
        return f"{low:{digits}} or more"
    return f"{high:{digits}} or less" if math.isfinite(high) else "none"


def print_influence(results: xr.Dataset) -> None:
    print(
        printable(
            f"The target is {results.target}. It is {results.target_value.item():.4g} at step "
            f"{results.stop:,}, on {results.target_examples:,} evaluation examples."
        )
    )
    print(
        f"Rank correlation with {results.sizes['retraining']} real retrainings: "
        f"{_number(results.retraining_correlation.item(), '.2f')}. Gradient products get "
        f"{_number(results.gradient_product_correlation.item(), '.2f')}."
    )
    if "withheld" in results.attrs:
        print(results.withheld)
        return

    sums = []
    for dim in results.dims:
        if f"influence_by_{dim}" in results:
            for row in _rows(results[[f"influence_by_{dim}", f"rows_by_{dim}"]]):
                influence = f"{row[f'influence_by_{dim}']:+.3g}"
                sums.append([dim, row[dim], row[f"rows_by_{dim}"], influence])
    if sums:
        print_table(["kind", "level", "rows", "summed influence"], sums)
    ranked = results.influence.sortby(results.influence)
    for title, order in (("most harmful", slice(None, None, -1)), ("most helpful", slice(None))):
        rows = _rows(ranked[order][:_SHOWN_ROWS].to_dataset())
        cells = [[row["row"], f"{row['influence']:+.3g}", _cut(row["text"])] for row in rows]
        print_table([f"{title} row", "influence", "text"], cells)
    print("More weight on an example with a positive influence would have raised the target.")
    print("That holds for this window of this run, and is no advice on a curriculum.")


def _cut(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}…{text[-half:]}"
