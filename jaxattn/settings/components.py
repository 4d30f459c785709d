"""Settings with behaviour, chosen by name: `rope`, or `my_file:MyEncoding`."""

import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import pydantic

from jaxattn.errors import InputError, suggest
from jaxattn.settings.base import Settings


@dataclass(frozen=True)
class CodePolicy:
    """Whether the file in `my_file:MyClass` may be imported, and where to look for it first."""

    may_import: bool = True
    folder: Path | None = None


_definition_order = itertools.count()


class Component(Settings):
    """A direct subclass is a contract, such as `Task`. Its own subclasses are chosen by name."""

    name: ClassVar[str] = ""
    default_name: ClassVar[str | None] = None
    _defined_at: ClassVar[int]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        cls._defined_at = next(_definition_order)
        if not cls.__module__.startswith("jaxattn."):
            cls.name = f"{_importable_name(cls.__module__)}:{cls.__name__}"

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose_by_name(cls, written: Any, handler: Any, info: pydantic.ValidationInfo) -> Any:
        if Component not in cls.__bases__ or isinstance(written, cls):
            return handler(written)
        pairs = written.items() if isinstance(written, Mapping) else [("name", written)]
        fields = {str(key).lower(): value for key, value in pairs}
        name = fields.pop("name", cls.default_name)
        chosen = _find(cls, name, info.context or CodePolicy())
        if missing := sorted(chosen.__abstractmethods__):
            raise InputError(f"{chosen.name} must define {' and '.join(missing)}.")
        return chosen.model_validate(fields, context=info.context)

    @classmethod
    def _valid_keys(cls) -> list[str]:
        return ["name", *cls.model_fields]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **super().to_dict()}

    def written(self) -> dict[str, Any]:
        return {"name": type(self), **super().written()}


def _importable_name(module: str) -> str:
    script = getattr(sys.modules.get(module), "__file__", None)
    return Path(script).stem if module == "__main__" and script else module


def _descendants(kind: type[Component]) -> Iterator[type[Component]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _find(contract: type[Component], name: Any, policy: CodePolicy) -> type[Component]:
    noun = contract.__name__.lower()
    # A notebook cell that runs twice defines its class twice: the later one wins.
    defined = sorted(_descendants(contract), key=lambda kind: kind._defined_at)
    known = {kind.name: kind for kind in defined if kind.name}
    built_in = [key for key in known if ":" not in key]
    found = name
    if name is None:
        raise InputError(f"needs a name. Choose from: {', '.join(sorted(built_in))}.")
    if isinstance(name, str) and ":" in name:
        found = _users_class(name, known.get(name), policy)
    elif isinstance(name, str):
        if name.lower() not in built_in:
            raise InputError(f"unknown {noun} '{name}'. {suggest(name, built_in)}")
        found = known[name.lower()]
    if found not in list(_descendants(contract)):
        raise InputError(f"{name!r:.80} must name a subclass of jaxattn.{contract.__name__}.")
    return found


def _users_class(name: str, defined: type[Component] | None, policy: CodePolicy) -> Any:
    location, _, attribute = name.rpartition(":")
    if not policy.may_import:
        if defined is None:
            raise InputError(
                f"the run names your own code, '{name}', which is not run unasked. Import it "
                "first, or pass trust_code=True (--trust-code) in the folder that holds it."
            )
        return defined
    path = _source_file(location, policy)
    if path is None and defined is not None:
        return defined
    module = _import(location, path)
    if hasattr(module, attribute):
        return getattr(module, attribute)
    if defined is not None:
        return defined
    classes = [key for key, value in vars(module).items() if isinstance(value, type)]
    raise InputError(f"'{location}' defines no '{attribute}'. {suggest(attribute, classes)}")


def _source_file(location: str, policy: CodePolicy) -> Path | None:
    relative = location.removesuffix(".py") + ".py"
    folders = [folder for folder in (policy.folder, Path.cwd()) if folder]
    return next((f.joinpath(relative).resolve() for f in folders if (f / relative).is_file()), None)


def _import(location: str, path: Path | None) -> ModuleType:
    try:
        return _import_file(path) if path else importlib.import_module(location)
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and location.startswith(str(error.name)):
            raise InputError(
                f"cannot find '{location}'. Put the file beside the settings file, in the "
                "current folder or on PYTHONPATH."
            ) from None
        raise InputError(f"importing '{location}' raised {error!r}") from error


def _import_file(path: Path) -> ModuleType:
    for name in (path.stem, "__main__"):
        source = getattr(sys.modules.get(name), "__file__", None)
        if source and Path(source).resolve() == path:
            return sys.modules[name]
    if path.stem in sys.modules:
        raise InputError(f"another module named '{path.stem}' is loaded. Rename {path}.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # So that it can import its neighbours.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module
