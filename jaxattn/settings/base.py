"""The base class of all settings, and the conversion of written values to declared types."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from jaxattn.errors import InputError, suggest
from jaxattn.settings.descriptions import describe_fields

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(pydantic.BaseModel)


class _RaisesInputError(ModelMetaclass):
    """Gives `Patch(to=1)` the error that a file would get.

    Pydantic would call an `__init__` for nested sections too, and their dotted keys would be lost.
    """

    def __call__(cls, *values: Any, **settings: Any) -> Any:
        if values:
            raise InputError(f"{cls.__name__} takes its settings by name, as in key=value.")
        with _explained():
            return super().__call__(**settings)


class Settings(pydantic.BaseModel, metaclass=_RaisesInputError):
    """Frozen, typed settings. Unknown keys are refused, and names may be in any letter case."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        describe_fields(cls)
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
        return _convert(value, set(_leaf_types(cls.model_fields[str(info.field_name)].annotation)))

    @classmethod
    def _valid_keys(cls) -> list[str]:
        return list(cls.model_fields)

    @classmethod
    def _inner_keys(cls) -> list[str]:
        """The dotted keys of the sections' defaults, for a key written at the wrong level."""
        return [
            f"{name}.{key}"
            for name, field in cls.model_fields.items()
            if isinstance(field.default, Settings)
            for key in [*field.default._valid_keys(), *field.default._inner_keys()]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return every setting as plain data, in the form that a settings file takes."""
        return {name: _plain(value) for name, value in self}

    def written(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, so the rest can follow changes."""
        fields = type(self).model_fields
        defaults = {name: fields[name].get_default(call_default_factory=True) for name in fields}
        return {name: _written(value) for name, value in self if value != defaults[name]}

    def unused(self) -> dict[str, str]:
        """Return the settings that others leave without effect, each with the one that does so."""
        return {}


def _written(value: Any) -> Any:
    if isinstance(value, tuple) and value and all(isinstance(item, Settings) for item in value):
        return [item.written() for item in value]
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_dict()
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _leaf_types(annotation: Any) -> Iterator[Any]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        yield from _leaf_types(arguments[0])
    elif origin is Literal:
        yield from (type(choice) if isinstance(choice, int) else choice for choice in arguments)
    else:
        yield origin or annotation
        for argument in arguments:
            yield from _leaf_types(argument)


def _convert(value: Any, declared: set[Any]) -> Any:
    """Mend what pydantic gets wrong: it reads `true` as 1 and refuses `1e4` as an integer."""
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
    if isinstance(number, int | float) and (
        0 < abs(number) < 1e-37 or 1e38 < abs(number) < math.inf
    ):
        raise ValueError(f"{value} is outside the range of 32-bit floats, 1e-37 to 1e38")
    if isinstance(number, int | float) and whole and 2**31 <= abs(number) < math.inf:
        raise ValueError(f"{value} is too large. Whole numbers must be below {2**31:,}")
    return number


def _parse_number(text: str) -> float:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    raise ValueError(f"needs a number such as 3, 0.5 or 1e-3, not '{text}'")


class UnknownKeysError(InputError):
    """Settings that their section does not have. `messages` maps each dotted key to its error."""

    def __init__(self, messages: dict[str, str]) -> None:
        super().__init__(next(iter(messages.values())))
        self.messages = messages


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(kind: type[SettingsT], written: Any, context: Any = None) -> SettingsT:
    """Build settings from nested data, with a one-line error in place of pydantic's report."""
    with _explained():
        return kind.model_validate(written, context=context)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnicodeEncodeError as error:
        character = error.object[error.start]
        raise InputError(f"A setting holds {character!a}, which is not text. Retype it.") from None
    except pydantic.ValidationError as failure:
        problems = failure.errors()
        unknown = [problem for problem in problems if problem["type"] == "unknown_keys"]
        messages = dict(pair for found in unknown for pair in _unknown_keys(found))
        if messages:
            raise UnknownKeysError(messages) from None
        raise InputError(_explain(problems[0])) from None


def sections(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Settings]]:
    """`settings` and all the sections inside it, each with the prefix of its dotted keys."""
    yield prefix, settings
    for name, value in settings:
        for key, inner in subsections(name, value):
            yield from sections(inner, f"{prefix}{key}.")


def subsections(name: str, value: Any) -> list[tuple[str, Settings]]:
    """The setting `name` if it is a section, or the sections that it lists, as `name.0` and on."""
    listed = enumerate(value) if isinstance(value, tuple) else ()
    named = [(name, value), *((f"{name}.{at}", item) for at, item in listed)]
    return [(key, inner) for key, inner in named if isinstance(inner, Settings)]


def _dotted(location: tuple[int | str, ...]) -> str:
    # Pydantic also lists the branches of a union there, as in "tuple[float, ...]".
    return ".".join(str(part) for part in location if str(part).replace("_", "").isalnum())


def _unknown_keys(problem: ErrorDetails) -> Iterator[tuple[str, str]]:
    for key in problem["ctx"]["keys"]:
        dotted = f"{_dotted(problem['loc'])}.{key}".removeprefix(".")
        deeper = [inner for inner in problem["ctx"]["inner"] if inner.endswith(f".{key}")]
        hint = f"Did you mean '{deeper[0]}'?" if deeper else suggest(key, problem["ctx"]["valid"])
        yield dotted, f"Unknown setting '{dotted}'. {hint}"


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
