"""Copy, Reverse, Shift and Select: answers that are digits of the prompt."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxattn.tasks.digits import DigitTask, Fields, Size


class _Rearrangement(DigitTask):
    padding = "_"

    def _source(self, k: Any, w: Size) -> Any:
        """The place in the prompt's field from which answer digit k comes."""
        return k

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        return fields["a"].take(self._source(jnp.arange(len(fields["a"])), w), mode="clip")

    def _reads(self, k: int, n: int, w: int) -> dict[str, tuple[str, Sequence[int]]]:
        return {"source": ("a", [self._source(k, w)])}


class Copy(_Rearrangement):
    """`^672=672`"""

    name = "copy"

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == w]


class Reverse(_Rearrangement):
    """`^672=276`"""

    name = "reverse"

    def _source(self, k: Any, w: Size) -> Any:
        return w - 1 - k

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i + j == 2 * w + 1]


class Shift(_Rearrangement):
    """`^672=726`"""

    name = "shift"

    def _source(self, k: Any, w: Size) -> Any:
        return (k + 1) % w

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == 1 + (i - w) % w]


class _Select(_Rearrangement):
    form: Literal["hinted"] = "hinted"

    def _answer_length(self, n: Size, w: Size) -> Size:
        return 1


class SelectFirst(_Select):
    """`^672=6`"""

    name = "select_first"

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == 1]


class SelectMiddle(_Select):
    """`^672=7`, or the earlier of two middle digits."""

    name = "select_middle"

    def _source(self, k: Any, w: Size) -> Any:
        return k + (w - 1) // 2

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == i // 2]


class SelectLast(_Select):
    """`^672=2`"""

    name = "select_last"

    def _source(self, k: Any, w: Size) -> Any:
        return k + w - 1

    def _conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == 1]
