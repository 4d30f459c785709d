"""The run folder as a whole: its manifest, its lock, and where each part lives."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jaxattn.errors import InputError, StorageError, suggest
from jaxattn.runtime.files import atomically, open_arrays, reading, remove, write_arrays
from jaxattn.runtime.paths import local_path
from jaxattn.settings.keys import agree
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.groups import GroupFolder
from jaxattn.store.manifest import FORMAT_VERSION, Manifest
from jaxattn.store.migrations import upgraded_manifest
from jaxattn.store.task_data import Encoded, TaskData

_HINT = "Repeat the command that made the run, which mends it."
SERIES_FILE = "checkpoints.json"  # In place of run.json, for other people's checkpoints.
_FIGURES = [
    "report.html",
    *(
        f"{name}.{suffix}"
        for name in ("overview", "scales", "comparison")
        for suffix in ("png", "svg", "pdf")
    ),
]


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = local_path(path).resolve()
        self._manifest = self.path / "run.json"
        self._spare = self.path / ".run.json"
        local_path(self._manifest)  # The folder itself may be closed to this user.

    def manifest_stamp(self) -> tuple[int, int]:
        """It changes whenever the manifest is written."""
        with reading(self._manifest, "Has the run been moved? Then open it again."):
            status = self._manifest.stat()
        return status.st_ino, status.st_mtime_ns

    def group(self, index: int) -> GroupFolder:
        return GroupFolder(self.path / "groups" / str(index))

    def examples_path(self, index: int) -> Path:
        return self.path / "examples" / f"{index}.npz"

    def sets_path(self, index: int) -> Path:
        return self.path / "sets" / str(index)

    def added_results_path(self, group: int) -> Path:
        return self.path / "sets" / f"added-{group}.npz"

    def set_keys(self, index: int) -> str:
        """Text that changes whenever the judged sets do."""
        return " ".join(sorted(file.stem for file in self.sets_path(index).glob("[!.]*.npz")))

    def read_sets(self, index: int, source: Mapping[str, Any]) -> list[EvaluationSet] | None:
        """The judged sets of an evaluation set, unless they were drawn under other settings."""
        path = self.sets_path(index)
        if not (path / "index.json").is_file():
            return None
        with reading(path, "Delete it, and repeat the command that made the run."):
            listing = json.loads((path / "index.json").read_bytes())
            if not agree(listing["source"], source) or not agree(source, listing["source"]):
                return None
            return [EvaluationSet.read(path / f"{key}.npz", source=None) for key in listing["keys"]]

    def write_sets(
        self, index: int, source: Mapping[str, Any], sets: Sequence[EvaluationSet]
    ) -> None:
        path = self.sets_path(index)
        keys = [f"{examples.key}-{examples.role}" for examples in sets]
        for key, examples in zip(keys, sets, strict=True):
            examples.write(path / f"{key}.npz", source={})
        with atomically(path / "index.json") as scratch:
            scratch.write_text(json.dumps({"source": source, "keys": keys}))
        for file in path.glob("*.npz"):
            if file.stem not in keys:
                remove(file)

    def phases_path(self, member: int) -> Path:
        return self.path / "phases" / f"{member}.json"

    def data_path(self, digest: str) -> Path:
        if not digest.isalnum():
            raise StorageError(f"{self._manifest} is damaged: {digest!r:.40} is no digest. {_HINT}")
        return self.path / "data" / f"{digest}.npz"

    def read_data(self, digest: str) -> Encoded:
        """The run's own copy of a task's data."""
        path = self.data_path(digest)
        hint = "Delete it, and repeat the command that made the run."
        with reading(path, hint), open_arrays(path) as (index, arrays):
            encoded = Encoded({name: arrays[name] for name in arrays if name != "index"}, index)
            if encoded.digest() != digest:
                raise ValueError("it is not the data that its name says")
        return encoded

    def write_data(self, data: TaskData) -> None:
        path = self.data_path(data.digest)
        if not path.exists():
            with atomically(path) as scratch:  # Compressing would take longer than reading did.
                write_arrays(scratch, data.encoded.index, data.encoded.arrays, compress=False)

    def groups_with_blocks(self) -> list[int]:
        names = (path.name for path in self.path.glob("groups/*"))
        return sorted(int(n) for n in names if n.isdecimal() and self.group(int(n)).blocks())

    def read_manifest(self) -> Manifest:
        if self._manifest.is_file():
            return self._read(self._manifest)
        if self.groups_with_blocks():
            raise InputError(f"{self.path} has lost its run.json. {_HINT}")
        raise InputError(f"{self.path} is not a run: it has no run.json. {self._near_runs()}")

    def existing_manifest(self) -> Manifest | None:
        """The manifest or its spare copy. None if the folder is new, or has blocks and neither."""
        nearest = self.nearest_existing()
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. Choose another folder for the run.")
        names = [entry.name for entry in self.path.iterdir()] if nearest == self.path else []
        if self.groups_with_blocks():
            return self._read_if_sound(self._manifest) or self._read_if_sound(self._spare)
        if self._manifest.is_file():  # Asked after the listing: another shard may be writing it.
            return self.read_manifest()
        if any(not name.startswith(".") for name in names):
            raise InputError(f"{self.path} holds other files. Choose an empty or new folder.")
        return None

    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def write_manifest(self, manifest: Manifest) -> None:
        """Write it and its spare copy, each only if it differs."""
        text = manifest.model_dump_json(indent=1).encode()
        for path in (self._spare, self._manifest):
            if not path.is_file() or path.read_bytes() != text:
                with atomically(path) as scratch:
                    scratch.write_bytes(text)

    def remove_derived(self, members: Iterable[int]) -> None:
        """Delete what was made from these members' blocks, before other blocks take their place."""
        for member in members:
            remove(self.phases_path(member))
            remove(self.path / "tensorboard" / f"member_{member}")
            for name in _FIGURES:
                remove(self.path / name)

    def _near_runs(self) -> str:
        runs = [*self.path.parent.glob("*/run.json"), *self.path.glob("*/run.json")]
        names = [os.path.relpath(run.parent) for run in runs[:200]]
        fallback = "Give the folder that `jaxattn run` wrote."
        return suggest(os.path.relpath(self.path), names) if names else fallback

    def _read(self, path: Path) -> Manifest:
        with reading(path, _HINT):
            content = json.loads(path.read_bytes())
            version = content["format_version"]
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this jaxattn reads up to "
                    f"{FORMAT_VERSION}. Upgrade jaxattn."
                )
            return Manifest.model_validate(upgraded_manifest(content, cache(self._strata_of)))

    def _read_if_sound(self, path: Path) -> Manifest | None:
        try:
            return self._read(path)
        except StorageError:
            return None

    def _strata_of(self, index: int) -> list[str]:
        """A set that is lost has none, so that the command which redraws it can open the run."""
        try:
            return list(EvaluationSet.read(self.examples_path(index), source=None).strata)
        except StorageError:
            return []
