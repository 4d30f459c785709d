"""The settings of a task that reads the user's data, and how they come to hold it."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pydantic

from jaxattn.errors import InputError
from jaxattn.runtime.paths import local_path
from jaxattn.settings import CodePolicy, Settings
from jaxattn.settings.keys import as_pairs, flatten
from jaxattn.store.task_data import Encoded, TaskData
from jaxattn.tasks.data.tokenizing import Tokenizer

Locate = Callable[[str], Path]
FILE_KEYS = ("path", "held_out_path")


class OwnData(Settings):
    """Data that is read once, stored with the run, and from then on known by its digest.

    Attributes:
        path: The file. It is looked for beside the settings file, and then in the current folder.
        held_out_path: A second file of the same kind, all of which is held out. Several tables are
            given by name, as in `{dev: a.csv, shifted: b.csv}`, and are an evaluation set each.
        data: The digest of what was read. It is filled in, and names the run's own copy.
    """

    path: str | None = None
    held_out_path: str | tuple[tuple[str, str], ...] | None = None
    data: Any = None

    reading_keys: ClassVar[tuple[str, ...]]  # The settings that decide what is read.

    @abstractmethod
    def _read(self, locate: Locate, kept: Mapping[str, TaskData], progress: bool) -> Encoded:
        """Read the files. `locate` finds one by the name that the user gave.

        A file whose setting is in `kept` is not opened. Its content comes from that earlier data.
        """

    @pydantic.field_validator(
        "path", "held_out_path", "answer_path", "tokenizer", mode="before", check_fields=False
    )
    @classmethod
    def _paths_are_text(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return as_pairs(given)
        return str(given) if isinstance(given, Path) else given

    def _files(self) -> dict[str, str]:
        """Each file by its setting, as in `path` or `held_out_path.dev`."""
        written = flatten({key: self._written_path(key) for key in FILE_KEYS})
        return {key: name for key, name in written.items() if name is not None}

    def _written_path(self, key: str) -> Any:
        given = getattr(self, key)
        return dict(given) if isinstance(given, tuple) else given

    @pydantic.model_validator(mode="after")
    def _hold_the_data(self, info: Any) -> "OwnData":
        policy = info.context or CodePolicy()
        self.__dict__["data"] = self._find_data(policy)  # The settings are frozen to setattr.
        return self

    def _find_data(self, policy: CodePolicy) -> TaskData:
        given = self.data
        source = {key: getattr(self, key) for key in self.reading_keys}
        if isinstance(given, str) and policy.stored_data:
            return TaskData(digest=given, source=source, load=partial(policy.stored_data, given))
        if isinstance(given, TaskData) and not self._is_outdated(given, source, policy):
            return given
        if self.path is None:
            raise InputError("needs a file. Give it as task.path.")

        kept = self._kept_files(given, policy) if isinstance(given, TaskData) else {}
        cache_key = (json.dumps(source), *kept.items())
        if cache_key not in policy.read_data:
            encoded = self._read(partial(_locate, policy.folder), kept, policy.progress)
            policy.read_data[cache_key] = TaskData.of(encoded, source)
        data = policy.read_data[cache_key]
        is_digest = given is not None and not isinstance(given, TaskData)
        if is_digest and given != data.digest:
            raise InputError(
                f"{self.path} is not the data that these settings were stored with. To use it "
                "as it is now, drop task.data."
            )
        return data

    def _is_outdated(self, held: TaskData, source: dict[str, Any], policy: CodePolicy) -> bool:
        """A file that an override names may have been edited, even if its name is the same."""
        if self.path is None:
            return False
        if held.source != source:
            return True
        if "task.data" in policy.overridden:  # The override is a task that has read its files.
            return False
        return any(_is_named(key, policy) for key in (*FILE_KEYS, "answer_path", "tokenizer"))

    def _kept_files(self, held: TaskData, policy: CodePolicy) -> dict[str, TaskData]:
        """A file that no override names stays as it was read, unless it is to be read otherwise."""
        kept = {}
        for key in self.reading_keys:
            is_named = _is_named(key, policy)
            is_unchanged = getattr(self, key) == held.source.get(key) and not is_named
            if key not in FILE_KEYS and not is_unchanged:
                return {}
            if key in FILE_KEYS and is_unchanged and getattr(self, key) is not None:
                kept[key] = held
        return kept

    def _tokenizer_named(
        self, name: str, locate: Locate, kept: Mapping[str, TaskData]
    ) -> Tokenizer:
        """Data that is kept brings its tokenizer, whose file may be gone too."""
        if kept:
            earlier = next(iter(kept.values()))
            return Tokenizer(earlier.encoded.index["tokenizer"])
        return Tokenizer.named(name, locate)

    def written(self) -> dict[str, Any]:
        # As an override, a task without a file must not take over that of the task before it.
        return super().written() | {key: self._written_path(key) for key in FILE_KEYS}

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "held_out_path": self._written_path("held_out_path"),
            "data": self.data.digest,
        }


def _is_named(key: str, policy: CodePolicy) -> bool:
    return any(f"{given}.".startswith(f"task.{key}.") for given in policy.overridden)


def _locate(folder: Path | None, name: str) -> Path:
    path = local_path(name)
    if folder and (folder / path).exists():
        return folder / path
    return path
