"""Timing several ways to do one job, in turn, so that a noisy moment falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


def seconds(work: Callable) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Timing(NamedTuple):
    """The median seconds for one unit of work, and those of compiling it."""

    each: float
    compiling: float


def medians(title: str, ways: Mapping[str, Callable], repeats: int, units: int) -> dict[str, float]:
    return {name: one.each for name, one in timings(title, ways, repeats, units).items()}


def timings(
    title: str, ways: Mapping[str, Callable], repeats: int, units: int
) -> dict[str, Timing]:
    """Each call does so many `units`. A first call compiles, and is reported apart."""
    first = {name: seconds(work) for name, work in ways.items()}
    rounds = [{name: seconds(work) for name, work in ways.items()} for _ in range(repeats)]
    print(f"\n{title:<44}{'median':>10}{'least':>10}{'most':>10}{'compiling, s':>14}")
    found = {}
    for name in ways:
        taken = [one[name] for one in rounds]
        median = statistics.median(taken)
        cells = (f"{1000 * one / units:>10.4g}" for one in (median, min(taken), max(taken)))
        found[name] = Timing(median / units, max(first[name] - median, 0))
        print(f"  {name:<42}{''.join(cells)}{found[name].compiling:>14.1f}")
    return found
