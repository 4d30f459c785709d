"""Settings with behaviour, chosen by name: `rope`, or `my_file:MyEncoding`."""

import importlib
import importlib.util
import itertools
import json
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import pydantic

from jaxattn.errors import InputError, suggest
from jaxattn.settings.base import Settings, sections


@dataclass(frozen=True)
class CodePolicy:
    """How to find what settings name: the class in `my_file:MyClass`, or a task's data.

    Attributes:
        may_import: Whether its file may be imported.
        folder: Where to look for the file first.
        trusted: Files that may be imported in any case, since the user has done so before.
        namesakes: The classes that one sweep has met so far under each name.
        stored_data: For the settings of a run, reads its own copy of the data with a digest.
        read_data: The data that has been read so far, so that members share it.
        overridden: The dotted keys that overrides set or sweep. A file that one names is read.
        progress: Whether to show progress while a large file is read.
    """

    may_import: bool = True
    folder: Path | None = None
    trusted: tuple[Path, ...] = ()
    namesakes: dict[str, dict[type, Any]] | None = field(default=None, compare=False)
    stored_data: Callable[[str], Any] | None = field(default=None, compare=False)
    read_data: dict[Hashable, Any] = field(default_factory=dict, compare=False)
    overridden: frozenset[str] = frozenset()
    progress: bool = field(default=True, compare=False)


_definition_order = itertools.count()
_MAIN = ("__main__", "__mp_main__")  # A script, and the same in a spawned worker.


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
            cls.name = _declared_name(cls)
        elif "name" not in vars(cls):  # Under its parent's name, it would replace its parent.
            cls.name = ""

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _choose_by_name(cls, written: Any, handler: Any, info: pydantic.ValidationInfo) -> Any:
        is_contract = Component in cls.__bases__
        if not is_contract:
            return handler(written)
        policy = info.context or CodePolicy()
        if isinstance(written, cls):
            renamed = _uniquely_named(type(written), policy)
            if renamed is type(written):
                return handler(written)
            return renamed.model_construct(**dict(written))

        if not isinstance(written, Mapping):
            written = {"name": written}
        fields = {str(key).lower(): value for key, value in written.items()}
        name = fields.pop("name", cls.default_name)
        chosen = _uniquely_named(_find(cls, name, policy), policy)
        missing = sorted(chosen.__abstractmethods__)
        if missing:
            raise InputError(f"{chosen.name} must define {' and '.join(missing)}.")
        return chosen.model_validate(fields, context=info.context)

    @classmethod
    def _valid_keys(cls) -> list[str]:
        return ["name", *cls.model_fields]

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, **super().to_dict()}

    def written(self) -> dict[str, Any]:
        return {"name": type(self), **super().written()}


def is_users(kind: type[Component]) -> bool:
    """Return whether the class is the user's own, and not built in."""
    return ":" in kind.name


def users_classes(settings: Settings) -> tuple[type[Component], ...]:
    """Return the user's own classes that these settings name, at any depth."""
    kinds = []
    for _, section in sections(settings):
        if isinstance(section, Component) and is_users(type(section)):
            kinds.append(type(section))
    return tuple(kinds)


def source_files(stored: Any) -> set[Path]:
    """Return the files of the user's classes that stored settings name, if they are imported."""
    text = json.dumps(stored)
    files = set()
    for kind in _descendants(Component):
        if is_users(kind) and json.dumps(kind.name) in text:
            file = _module_file(kind.__module__)
            if file:
                files.add(file)
    return files


def _module_file(name: str) -> Path | None:
    """Return the file of a module, if it is imported and has one."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return Path(file) if file else None


def _declared_name(kind: type) -> str:
    module = kind.__module__
    script = _module_file(module)
    if module in _MAIN and script:
        module = script.stem
    return f"{module}:{kind.__name__}"


def _uniquely_named(kind: type[Component], policy: CodePolicy) -> type[Component]:
    """Tell apart the classes that one function has made, which all have the same name.

    Each is named after the variable that holds it in its file, or else numbered within its sweep.
    """
    if not is_users(kind):
        return kind
    if "<locals>" in kind.__qualname__ and kind.__module__ not in _MAIN:
        variables = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        holders = [name for name, value in variables.items() if value is kind]
        if holders:
            kind.name = f"{kind.__module__}:{holders[0]}"
    if policy.namesakes is None:
        return kind
    namesakes = policy.namesakes.setdefault(kind.name, {})
    if kind in namesakes:
        return namesakes[kind]
    if namesakes:
        class_name = kind.name.rpartition(":")[2]
        numbered_name = f"{class_name}#{len(namesakes) + 1}"
        namesakes[kind] = type(numbered_name, (kind,), {"__module__": kind.__module__})
    else:
        namesakes[kind] = kind
    namesakes[kind]._defined_at = next(_definition_order)  # So its stored name leads to it.
    return namesakes[kind]


def _descendants(kind: type[Component]) -> Iterator[type[Component]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _find(contract: type[Component], name: Any, policy: CodePolicy) -> type[Component]:
    """Return the subclass of `contract` that `name` stands for. It may be the class itself."""
    # A notebook cell that runs twice defines its class twice: the later one wins.
    defined = sorted(_descendants(contract), key=lambda kind: kind._defined_at)
    known = {_declared_name(kind): kind for kind in defined if is_users(kind)}
    known |= {kind.name: kind for kind in defined if kind.name}
    built_in = sorted(key for key in known if ":" not in key)
    class_hint = "Name a class of your own, as in my_file:MyClass."
    if name is None:
        hint = f"Choose from: {', '.join(built_in)}." if built_in else class_hint
        raise InputError(f"needs a name. {hint}")

    if not isinstance(name, str):
        found = name
    elif ":" in name and policy.may_import:
        found = _import_class(name, known.get(name), policy)
    elif ":" in name:
        found = known.get(name) or _trusted_class(name, policy)
    elif name.lower() in built_in:
        found = known[name.lower()]
    else:
        hint = suggest(name, built_in) if built_in else class_hint
        raise InputError(f"unknown {contract.__name__.lower()} '{name}'. {hint}")
    if found not in list(_descendants(contract)):
        raise InputError(f"{name!r:.80} must name a subclass of jaxattn.{contract.__name__}.")
    return found


def _trusted_class(name: str, policy: CodePolicy) -> Any:
    """Take a class only from a module that the user has imported, or a file that they trust."""
    location, _, attribute = name.rpartition(":")
    trusted_files = {path.stem: path for path in policy.trusted}
    trusted_file = trusted_files.get(location.rpartition(".")[2])
    found = None
    if trusted_file or location in sys.modules:
        module = sys.modules.get(location) or _import(location, trusted_file)
        found = vars(module).get(attribute)
    if found is None:
        raise InputError(
            f"the run names your own code, '{name}', which is not run unasked. Import it "
            "first, or pass trust_code=True (--trust-code) in the folder that holds it."
        )
    return found


def _import_class(name: str, defined: type[Component] | None, policy: CodePolicy) -> Any:
    """Take a class from its file, or else take the one that is already `defined` by that name."""
    location, _, attribute = name.rpartition(":")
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
    for folder in (policy.folder, Path.cwd()):
        if folder and (folder / relative).is_file():
            return (folder / relative).resolve()
    return None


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
        file = _module_file(name)
        if file and file.resolve() == path:
            return sys.modules[name]
    if path.stem in sys.modules:
        raise InputError(f"another module named '{path.stem}' is loaded. Rename {path}.")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module
    sys.path.insert(0, str(path.parent))  # So that it can import its neighbours.
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module
