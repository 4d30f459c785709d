"""Parity, Addition, Multiplication and Division, one column at a time.

The column before gives the carry, so each answer digit has a few operands at any scale.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int
from pydantic import Field

from jaxattn.tasks.digits.contract import DigitTask, Fields, OperandPlaces, Size


class Parity(DigitTask):
    """Write the running sum of the digits modulo the base, as in `^111=101`.

    Each answer digit follows from one digit of the prompt and the answer digit before it. The
    format and the settings are those of the base class, `DigitTask`.
    """

    name = "parity"
    base: int = Field(default=2, ge=2, le=36)

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        return jnp.cumsum(fields["a"]) % self.base

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"digit": ("a", [k]), "sum so far": ("c", [k - 1])}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == w, i == j]


class ParityControl(Parity):
    """Write only the sum of all the digits modulo the base, as in `^111=1`.

    This is `Parity` without its intermediate steps. The one answer digit has more operands at each
    larger scale, so it is the control on which no position encoding should generalise to longer
    inputs. The format and the settings are those of the base class, `DigitTask`.
    """

    name = "parity_control"

    def _answer_length(self, n: Size, w: Size) -> Size:
        return 1

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        return super()._solve(fields, n, w)[-1:]

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"digit": ("a", range(w))}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [(j >= 1) & (j <= w)]


class Addition(DigitTask):
    """Add two numbers that are written with the low digit first, as in `^677+979=5571`.

    That example is 776 + 979 = 1755. The format and the settings are those of the base class,
    `DigitTask`.
    """

    name = "addition"
    prompt = "^a+b="

    def _answer_length(self, n: Size, w: Size) -> Size:
        return n + 1 if self.form == "hinted" else w

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        return _propagate_carries(fields["a"] + fields["b"], self.base)

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"a": ("a", [k]), "b": ("b", [k]), **_column_before(k, fields="abc")}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [i - j == distance for distance in (2 * w + 1, w, 2 * w + 2, w + 1, 0)]


class Multiplication(DigitTask):
    """Multiply a number by one digit other than 0, low digit first, as in `^8*677=8026`.

    That example is 8 * 776 = 6208. The format and the settings are those of the base class,
    `DigitTask`.
    """

    name = "multiplication"
    prompt = "^m*a="

    def _answer_length(self, n: Size, w: Size) -> Size:
        return n + 1 if self.form == "hinted" else w

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        return _propagate_carries(fields["m"] * fields["a"], self.base)

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"m": ("m", [0]), "a": ("a", [k]), **_column_before(k, fields="ac")}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == 1, i - j == w, i - j == w + 1, i == j]


class Division(DigitTask):
    """Divide a number by one digit other than 0, high digit first, as in `^677/9=075`.

    The remainder is dropped. In the aligned form, the zeros that pad a number go in front of it.
    The format and the settings are those of the base class, `DigitTask`.
    """

    name = "division"
    prompt = "^a/m="

    def _is_digit(self, places: Array, n: Size, w: Size) -> Array:
        return places >= w - n

    def _solve(self, fields: Fields, n: Size, w: Size) -> Int[Array, " place"]:
        def column(remainder: Array, digit: Array) -> tuple[Array, Array]:
            quotient, remainder = divmod(remainder * self.base + digit, fields["m"][0])
            return remainder, quotient

        _, digits = jax.lax.scan(column, jnp.array(0), fields["a"])
        return digits

    def _operand_places(self, k: int, n: int, w: int) -> OperandPlaces:
        return {"m": ("m", [0]), "a": ("a", [k]), **_column_before(k, fields="ac")}

    def _label_conditions(self, i: Any, j: Any, w: Size) -> list[Any]:
        return [j == w + 2, i - j == w + 2, i - j == w + 3, i == j]


def _propagate_carries(totals: Int[Array, " place"], base: int) -> Int[Array, " place"]:
    """Turn each column's total into a digit, carrying the excess into the next column."""

    def column(carry: Array, total: Array) -> tuple[Array, Array]:
        return divmod(carry + total, base)

    _, digits = jax.lax.scan(column, jnp.array(0), totals)
    return digits


def _column_before(k: int, fields: str) -> OperandPlaces:
    """Return the operands from which the carry into column k follows."""
    return {f"{field} before": (field, [k - 1]) for field in fields}
