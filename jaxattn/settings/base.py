"""The base class of all settings: their descriptions, their conversion to types, and errors."""

import contextlib
import inspect
import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from jaxattn.errors import InputError, suggest

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(pydantic.BaseModel)

_ATTRIBUTES_SECTION = re.compile(r"^Attributes:\n((?:    .*\n?)+)", re.MULTILINE)
_ATTRIBUTE = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


class _RaisesInputError(ModelMetaclass):
    """Gives `Patch(to=1)` the error that a file would get.

    Pydantic would call an `__init__` for nested sections too, and their dotted keys would be lost.
    Under its own metaclass, mypy would also refuse a name or a dict in place of a section.
    """

    def __call__(cls, *values: Any, **settings: Any) -> Any:
        if values:
            raise InputError(f"{cls.__name__} takes its settings by name, as in key=value.")
        with as_input_errors():
            return super().__call__(**settings)


class Settings(pydantic.BaseModel, metaclass=_RaisesInputError):
    """Frozen, typed settings. Unknown keys are refused, and names may be in any letter case."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        _describe_fields(cls)
        for name, field in cls.model_fields.items():
            mutable = {dict, list, set} & set(_leaf_types(field.annotation))
            if mutable:
                raise InputError(
                    f"{cls.__name__}.{name} is a {mutable.pop().__name__}, but settings are "
                    "frozen. Declare it as a tuple, as in tuple[int, ...]."
                )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_written_values(cls, written: Any) -> Any:
        if not isinstance(written, Mapping):
            return written
        fields = {name.lower(): name for name in cls.model_fields}
        unknown = [str(key) for key in written if str(key).lower() not in fields]
        if unknown:
            context = {"keys": unknown, "valid": cls._valid_keys(), "inner": cls._inner_keys()}
            raise PydanticCustomError("unknown_keys", "unknown settings {keys}", context)
        return {fields[key.lower()]: value for key, value in written.items()}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _convert_by_declared_type(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        return _convert(value, declared=set(_leaf_types(field.annotation)))

    @classmethod
    def _valid_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _inner_keys(cls) -> list[str]:
        """The dotted keys of the sections' defaults, for a key written at the wrong level."""
        keys = []
        for name, field in cls.model_fields.items():
            section = field.default
            if isinstance(section, Settings):
                for key in section._valid_keys() + section._inner_keys():
                    keys.append(f"{name}.{key}")
        return keys

    def to_dict(self) -> dict[str, Any]:
        """Return every setting as plain data, in the form that a settings file takes."""
        return {name: _plain(value) for name, value in self}

    def written(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, so the rest can follow changes."""
        fields = type(self).model_fields
        changed = {}
        for name, value in self:
            if value != fields[name].get_default(call_default_factory=True):
                changed[name] = _written(value)
        return changed

    def unused(self) -> dict[str, str]:
        """Return the settings that others leave without effect, each with the one that does so."""
        return {}


def _describe_fields(kind: type[Settings]) -> None:
    """Describe each field by its entry under `Attributes:` in the docstring of its class.

    Inherited fields are added to the docstring, so that `help` shows them.
    """
    descriptions: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        descriptions |= _documented_attributes(base)
    documented_here = _documented_attributes(kind)

    inherited = []
    for name, field in kind.model_fields.items():
        field.description = descriptions.get(name, field.description)
        if field.description and name not in documented_here:
            entry = f"    {name}: {field.description}"
            inherited.append(textwrap.fill(entry, width=96, subsequent_indent=" " * 8))
    if inherited:
        docstring = inspect.cleandoc(kind.__doc__ or "")
        kind.__doc__ = "\n".join([docstring, "", "Further settings:", *inherited])


def _documented_attributes(kind: type) -> dict[str, str]:
    docstring = inspect.cleandoc(kind.__doc__ or "")
    descriptions = {}
    for section in _ATTRIBUTES_SECTION.findall(docstring):
        for name, text in _ATTRIBUTE.findall(section):
            descriptions[name] = " ".join(text.split())
    return descriptions


def _written(value: Any) -> Any:
    if isinstance(value, tuple) and value and all(isinstance(item, Settings) for item in value):
        return [item.written() for item in value]
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_dict()
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value


def _leaf_types(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        yield from _leaf_types(arguments[0])
    elif origin is Literal:
        for choice in arguments:
            yield type(choice) if isinstance(choice, int) else choice
    else:
        yield origin or annotation
        for argument in arguments:
            yield from _leaf_types(argument)


def _convert(value: Any, declared: set[Any]) -> Any:
    """Correct what pydantic gets wrong: it reads `true` as 1 and refuses `1e4` as an integer."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_convert(item, declared) for item in value]
    choices = {choice.lower(): choice for choice in declared if isinstance(choice, str)}
    if isinstance(value, str) and value.lower() in choices:
        return choices[value.lower()]
    if declared & {int, float} and not declared & {bool, str}:
        return _number(value, whole=float not in declared)
    if choices and isinstance(value, str):
        raise ValueError(f"'{value}' is not a choice. {suggest(value, choices)}")
    return value


def _number(value: Any, whole: bool) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"needs a number, not {str(value).lower()}")
    number = _parse_number(value) if isinstance(value, str) else value
    if not isinstance(number, int | float):
        return number
    size = abs(number)
    if 0 < size < 1e-37 or 1e38 < size < math.inf:
        raise ValueError(f"{value} is outside the range of 32-bit floats, 1e-37 to 1e38")
    if whole and 2**31 <= size < math.inf:
        raise ValueError(f"{value} is too large. Whole numbers must be below {2**31:,}")
    return number


def _parse_number(text: str) -> float:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    raise ValueError(f"needs a number such as 3, 0.5 or 1e-3, not '{text}'")


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(kind: type[SettingsT], written: Any, context: Any = None) -> SettingsT:
    """Build settings from nested data, with a one-line error in place of pydantic's report."""
    with as_input_errors():
        return kind.model_validate(written, context=context)


@contextlib.contextmanager
def as_input_errors() -> Iterator[None]:
    """Turn pydantic's report into an `InputError` that explains its first problem."""
    try:
        yield
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise InputError(f"A setting holds {character!a}, which is not text. Retype it.") from None
    except pydantic.ValidationError as failure:
        # A misspelt key comes first, since it may be why another is missing.
        messages = list(unknown_keys(failure).values())
        message = messages[0] if messages else _explain(failure.errors()[0])
        raise InputError(message) from None


def sections(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Settings]]:
    """Yield `settings` and all the sections inside it, each with the prefix of its dotted keys."""
    yield prefix, settings
    for name, value in settings:
        for key, section in subsections(name, value):
            yield from sections(section, f"{prefix}{key}.")


def subsections(name: str, value: Any) -> Iterator[tuple[str, Settings]]:
    """Yield the setting `name` if it is a section, or those that it lists, as `name.0` and on."""
    if isinstance(value, Settings):
        yield name, value
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            if isinstance(item, Settings):
                yield f"{name}.{index}", item


def _dotted(location: tuple[int | str, ...]) -> str:
    # Pydantic also lists the branches of a union there, as in "tuple[float, ...]".
    parts = [str(part) for part in location]
    return ".".join(part for part in parts if part.replace("_", "").isalnum())


def unknown_keys(failure: pydantic.ValidationError) -> dict[str, str]:
    """Return the error message for each dotted key that its section does not have."""
    messages = {}
    for problem in failure.errors():
        if problem["type"] != "unknown_keys":
            continue
        section = _dotted(problem["loc"])
        context = problem["ctx"]
        for key in context["keys"]:
            dotted = f"{section}.{key}".removeprefix(".")
            deeper = [inner for inner in context["inner"] if inner.endswith(f".{key}")]
            hint = f"Did you mean '{deeper[0]}'?" if deeper else suggest(key, context["valid"])
            messages[dotted] = f"Unknown setting '{dotted}'. {hint}"
    return messages


def _explain(problem: ErrorDetails) -> str:
    key = _dotted(problem["loc"])
    given = problem["input"]
    if problem["type"] == "missing":
        return f"{key} is missing. Give it a value."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
    elif problem["type"] == "model_type":
        reason = f"is a section, so set the keys inside it in place of {given!r:.80}"
    else:
        reason = f"{problem['msg'].removeprefix('Input ')}, not {given!r:.80}"
        if isinstance(given, list) and problem["type"] in ("int_type", "float_type"):
            reason += f". To sweep it, write sweep.{key}"
    return f"{key}: {reason}" if key else reason
