"""The settings of a task that reads the user's data, and how they come to hold it."""

import json
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pydantic

from jaxattn.data import Encoded, TaskData
from jaxattn.errors import InputError
from jaxattn.paths import local_path
from jaxattn.settings import CodePolicy, Settings

Locate = Callable[[str], Path]


class OwnData(Settings):
    """Data that is read once, stored with the run, and from then on known by its digest.

    Attributes:
        path: The file. It is looked for beside the settings file, and then in the current folder.
        held_out_path: A second file of the same kind, all of which is held out.
        data: The digest of what was read. It is filled in, and names the run's own copy.
    """

    path: str | None = None
    held_out_path: str | None = None
    data: Any = None

    reading_keys: ClassVar[tuple[str, ...]]  # The settings that decide what is read.

    @abstractmethod
    def _read(self, locate: Locate) -> Encoded:
        """Read the files. `locate` finds one by the name that the user gave."""

    @pydantic.field_validator(
        "path", "held_out_path", "tokenizer", mode="before", check_fields=False
    )
    @classmethod
    def _paths_are_text(cls, given: Any) -> Any:
        return str(given) if isinstance(given, Path) else given

    @pydantic.model_validator(mode="after")
    def _hold_the_data(self, info: Any) -> "OwnData":
        policy, given = info.context or CodePolicy(), self.data
        source = {key: getattr(self, key) for key in self.reading_keys}
        if isinstance(given, TaskData) and (given.source == source or self.path is None):
            return self
        if isinstance(given, str) and policy.stored_data:
            data = TaskData(given, source, partial(policy.stored_data, given))
        elif self.path is None:
            raise InputError("needs a file. Give it as task.path.")
        else:
            if (key := json.dumps(source)) not in policy.read_data:
                read = self._read(partial(_locate, policy.folder))
                policy.read_data[key] = TaskData.of(read, source)
            data = policy.read_data[key]
            if given is not None and not isinstance(given, TaskData) and given != data.digest:
                raise InputError(
                    f"{self.path} is not the data that these settings were stored with. To use it "
                    "as it is now, drop task.data."
                )
        self.__dict__["data"] = data  # The settings are frozen to setattr.
        return self

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"data": self.data.digest}


def _locate(folder: Path | None, name: str) -> Path:
    path = local_path(name)
    return folder / path if folder and (folder / path).exists() else path
