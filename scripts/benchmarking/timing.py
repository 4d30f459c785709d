"""Timing several ways to do one job, in turn, so that a noisy moment falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping


def _seconds(work: Callable) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(title: str, ways: Mapping[str, Callable], repeats: int, units: int) -> dict[str, float]:
    """Seconds for each of a call's `units`. A first call compiles, and is reported apart."""
    first = {name: _seconds(work) for name, work in ways.items()}
    rounds = [{name: _seconds(work) for name, work in ways.items()} for _ in range(repeats)]
    print(f"\n{title:<44}{'median':>10}{'least':>10}{'most':>10}{'compiling, s':>14}")
    found = {}
    for name in ways:
        taken = [one[name] for one in rounds]
        median = statistics.median(taken)
        cells = (f"{1000 * one / units:>10.4g}" for one in (median, min(taken), max(taken)))
        print(f"  {name:<42}{''.join(cells)}{max(first[name] - median, 0):>14.1f}")
        found[name] = median / units
    return found
