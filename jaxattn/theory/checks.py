"""What the constructions and bounds ask of their arguments."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.tasks import Task


def require_task(task: Any, kind: type) -> None:
    """Refuse anything but a task of the kind that a construction is made for."""
    if not isinstance(task, kind):
        given = f"the class {task.__name__}" if isinstance(task, type) else type(task).__name__
        example = "Copy" if kind is Task else kind.__name__
        raise InputError(f"This needs a task such as jaxattn.tasks.{example}(), not {given}.")


def is_number(value: Any) -> bool:
    """Return whether this is one finite number, as a Python number or an array without axes."""
    if getattr(value, "shape", None) == ():
        value = value.item()
    return isinstance(value, Real) and math.isfinite(value)


def require_angle(angle: Any) -> None:
    """Refuse anything but one finite number."""
    if not is_number(angle):
        raise InputError(f"angle must be one number, in radians per token, not {angle!r:.80}.")


def whole_number(value: Any, name: str, least: int) -> int:
    """Return the argument `name` as an integer, which must be `least` or more."""
    if not is_number(value) or value % 1 or value < least:
        raise InputError(f"{name} must be a whole number of {least} or more, not {value!r:.80}.")
    return int(value)


def whole_numbers(values: Any, name: str, least: int) -> list[int]:
    """Return the argument `name` as a list of at least one integer, each `least` or more."""
    is_several = isinstance(values, Iterable) and getattr(values, "ndim", 1) == 1
    items = list(values) if is_several else []
    if not items:
        raise InputError(
            f"This needs a list of {name} of {least} or more, such as range({least}, 21), "
            f"not {values!r:.80}."
        )
    return [whole_number(value, f"Each of the {name}", least) for value in items]


def numeric_array(values: Any, name: str) -> Any:
    """Return the argument `name` as an array of numbers. It may be traced."""
    if isinstance(values, jax.Array):
        return values
    if isinstance(values, Iterable):
        with contextlib.suppress(TypeError, ValueError):
            return np.asarray(values, float)
    raise InputError(f"{name} must be an array of numbers, not {type(values).__name__}.")


def square_matrix(values: Any, name: str) -> Any:
    """Return the argument `name` as an array, which must have as many rows as columns."""
    matrix = numeric_array(values, name)
    if matrix.ndim != 2 or not 0 < matrix.shape[0] == matrix.shape[1]:
        raise InputError(f"{name} must be a square array, not one of shape {matrix.shape}.")
    return matrix


def require_function(function: Any, name: str, arguments: tuple[str, ...] = ("i", "j")) -> None:
    """Refuse the argument `name` unless it can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:
        pass  # Some built-in functions do not say what they take.
    except TypeError:
        parameters = ", ".join(arguments)
        raise InputError(
            f"{name} must be a function of ({parameters}), such as `lambda {parameters}: i - j`."
        ) from None


def number_from(function: Callable[..., Any], name: str, *arguments: int) -> Any:
    """Call the user's function `name` on these arguments, and require a number from it."""
    result = function(*arguments)
    if not is_number(result):
        raise InputError(f"{name}{arguments} is {result!r:.80}. Make it return one number.")
    return result
