"""The run folder as a whole: its manifest, its lock, and where each part lives."""

import json
import os
from pathlib import Path

from jaxattn.errors import InputError, suggest
from jaxattn.store.blocks import GroupFolder
from jaxattn.store.files import atomically, reading
from jaxattn.store.manifest import FORMAT_VERSION, Manifest


class RunFolder:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().resolve()
        self._manifest = self.path / "run.json"
        try:
            self._manifest.exists()
        except OSError as error:
            raise InputError(f"Cannot use {self.path}: {error.strerror}.") from None

    def manifest_stamp(self) -> tuple[int, int]:
        """It changes whenever the manifest is written."""
        with reading(self._manifest, "Has the run been moved? Then open it again."):
            status = self._manifest.stat()
        return status.st_ino, status.st_mtime_ns

    def group(self, index: int) -> GroupFolder:
        return GroupFolder(self.path / "groups" / str(index))

    def examples_path(self, index: int) -> Path:
        return self.path / "examples" / f"{index}.npz"

    def phases_path(self, member: int) -> Path:
        return self.path / "phases" / f"{member}.json"

    def read_manifest(self) -> Manifest:
        if not self._manifest.is_file():
            raise InputError(f"{self.path} is not a run: it has no run.json. {self._near_runs()}")
        with reading(self._manifest, "Restore it from a copy of the run."):
            content = json.loads(self._manifest.read_bytes())
            if (version := content["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this jaxattn reads up to "
                    f"{FORMAT_VERSION}. Upgrade jaxattn."
                )
            return Manifest.model_validate(content)

    def existing_manifest(self) -> Manifest | None:
        """The manifest, or None if a new run can be made here."""
        nearest = self.nearest_existing()
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file. Choose another folder for the run.")
        names = [entry.name for entry in self.path.iterdir()] if nearest == self.path else []
        if self._manifest.is_file():  # Asked after the listing: another shard may be writing it.
            return self.read_manifest()
        if any(not name.startswith(".") for name in names):
            raise InputError(f"{self.path} holds other files. Choose an empty or new folder.")
        return None

    def nearest_existing(self) -> Path:
        return next(path for path in (self.path, *self.path.parents) if path.exists())

    def write_manifest(self, manifest: Manifest) -> None:
        with atomically(self._manifest) as scratch:
            scratch.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")

    def _near_runs(self) -> str:
        runs = [*self.path.parent.glob("*/run.json"), *self.path.glob("*/run.json")]
        names = [os.path.relpath(run.parent) for run in runs[:200]]
        fallback = "Give the folder that `jaxattn run` wrote."
        return suggest(os.path.relpath(self.path), names) if names else fallback
