"""Numbers and lists as they stand in a sentence."""

import math
from collections.abc import Iterable
from statistics import median


def listed(items: Iterable[str], conjunction: str = "and") -> str:
    """Join the items as in `a, b and c`."""
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def whole(*values: float) -> str:
    """The median of the values, as a whole number."""
    return f"{round(median(values)):,}"


def percent(*shares: float) -> str:
    """The median of the shares. One that is short of all never reads as 100%."""
    share = median(shares)
    if 0.995 <= share < 1:
        return f"{math.floor(1000 * share) / 10:g}%"
    return f"{round(100 * share)}%"


def interval(low: float | None, high: float | None) -> str:
    """An interval of steps, of which either end may be open."""
    has_low = low is not None and math.isfinite(low)
    has_high = high is not None and math.isfinite(high)
    if has_low and has_high:
        return f"{whole(low or 0)} to {whole(high or 0)}"
    if has_low:
        return f"{whole(low or 0)} or more"
    return f"{whole(high or 0)} or less" if has_high else "unknown"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def delay(steps: float, low: float | None, high: float | None, remark: str = "") -> str:
    """A delay and its interval, as in `40 steps sooner (95% interval: -10 to 90)`."""
    way = "later"
    if steps < 0:
        way = "sooner"
        ends = [None if end is None else -end for end in (high, low)]
        low, high = ends
    return (
        f"{counted(round(abs(steps)), 'step')} {way} (95% interval: {interval(low, high)}{remark})"
    )
