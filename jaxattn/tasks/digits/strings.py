"""Copy, and the tasks that copy from other places in the prompt: Reverse, Shift and Select."""

from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxattn.tasks.digits.contract import DigitTask, Fields, OperandPlaces, Size


class Copy(DigitTask):
    """Repeat a string of digits, as in `^672=672`.

    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "copy"
    padding = "_"

    def _source_place(self, k: Any, w: Size) -> Any:
        """Return the place in the prompt's field from which answer digit k is copied."""
        return k

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        places = jnp.arange(len(fields["a"]))
        return fields["a"].take(self._source_place(places, w), mode="clip")

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"source": ("a", [self._source_place(k, w)])}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == w]


class Reverse(Copy):
    """Write a string of digits backwards, as in `^672=276`.

    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "reverse"

    def _source_place(self, k: Any, w: Size) -> Any:
        return w - 1 - k

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i + j == 2 * w + 1]


class Shift(Copy):
    """Move the first digit of a string to its end, as in `^672=726`.

    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "shift"

    def _source_place(self, k: Any, w: Size) -> Any:
        return (k + 1) % w

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == 1 + (i - w) % w]


class _Select(Copy):
    """A task whose answer is a single digit of the prompt.

    Attributes:
        form: The selection tasks have only the `hinted` form, in which the string is as wide as the
            example's scale and encodings may read that scale.
    """

    name = ""  # Only its subclasses can be chosen.
    form: Literal["hinted"] = "hinted"

    def _answer_length(self, n: Size, w: Size) -> Size:
        return 1


class SelectFirst(_Select):
    """Answer with the first digit of a string, as in `^672=6`.

    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "select_first"

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == 1]


class SelectMiddle(_Select):
    """Answer with the middle digit of a string, as in `^672=7`.

    Of two middle digits, the earlier is the answer. The format and the settings are those of the
    base class, `DigitTask`.
    """

    name = "select_middle"

    def _source_place(self, k: Any, w: Size) -> Any:
        return k + (w - 1) // 2

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == i // 2]


class SelectLast(_Select):
    """Answer with the last digit of a string, as in `^672=2`.

    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "select_last"

    def _source_place(self, k: Any, w: Size) -> Any:
        return k + w - 1

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == 1]
