"""The folder of a series of checkpoints: what it is of, and each probe's latest results."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import quote

import pydantic
import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import InputError, JaxattnError
from jaxattn.pretrained import LanguageModel, Prompt
from jaxattn.pretrained.prompts import BuiltInPrompt, are_built_in
from jaxattn.pretrained.series import ModelSource, Series
from jaxattn.runtime.files import atomically, reading
from jaxattn.runtime.paths import local_path
from jaxattn.store.folder import SERIES_FILE


class Subject(pydantic.BaseModel):
    """What is measured. Whether to read pickles is not here, since the user must ask each time."""

    sources: dict[int, tuple[str, str | None]]
    tokenizer: str | None
    prompts: list[Prompt]
    are_built_in: bool
    bos: bool | None
    weights: str | None = None
    commits: dict[int, str] = {}  # Of each step that has been loaded from the Hub.

    @classmethod
    def of(cls, series: Series, prompts: list[Prompt], bos: bool | None) -> Self:
        return cls(
            sources={step: _reloadable(*source) for step, source in series.sources.items()},
            tokenizer=_whole(series.tokenizer) if series.tokenizer else None,
            prompts=prompts,
            are_built_in=are_built_in(prompts),
            bos=bos,
            weights=series.weights,
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        with reading(folder / SERIES_FILE, "Open the checkpoints into this folder again."):
            return cls.model_validate(json.loads((folder / SERIES_FILE).read_bytes()))

    def stamp(self) -> str:
        """Names what was asked. Which weights answered is for each result's digests to say."""
        asked = self.model_dump(exclude={"weights", "commits"})
        for prompt in asked["prompts"]:
            if not prompt["verbatim"]:  # Stored stamps cover a prompt's four texts.
                del prompt["verbatim"]
        return hashlib.sha256(json.dumps(asked, indent=1).encode()).hexdigest()

    def listed_prompts(self) -> list[Prompt]:
        return [BuiltInPrompt(**asdict(p)) if self.are_built_in else p for p in self.prompts]


def _reloadable(source: ModelSource, revision: str | None) -> tuple[str, str | None]:
    if not isinstance(source, LanguageModel):
        return _whole(source), revision
    if source.commit is None:
        return _whole(source.name), None
    name, _, own_revision = source.name.partition("@")
    return name, own_revision or None


def _whole(source: str | os.PathLike) -> str:
    path = local_path(source)
    return str(path.resolve()) if path.is_dir() else os.fspath(source)


@dataclass(frozen=True)
class SeriesFolder:
    """Without a `path`, results are only held in memory."""

    path: Path | None
    subject: Subject
    _held: dict[str, xr.Dataset] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path and (self.path.is_file() or (self.path / "run.json").exists()):
            raise InputError(f"{self.path} is a file or a run. Give out another folder.")

    def add(self, name: str, results: xr.Dataset, commits: Mapping[int, str]) -> None:
        self._held.pop(name, None)
        self._held[name] = results
        if self.path:
            all_commits = self._stored_commits(self.path) | dict(commits)
            subject = self.subject.model_copy(update={"commits": all_commits})
            with atomically(self.path / SERIES_FILE) as scratch:
                scratch.write_text(json.dumps(subject.model_dump(), indent=1), encoding="utf-8")
            marked = results.assign_attrs(probe=name, subject=self.subject.stamp())
            datasets.save(marked, self.path / "latest" / f"{quote(name, safe='')}.nc")

    def latest(self) -> dict[str, xr.Dataset]:
        """Those of other prompts, and of weights that have since been replaced, are left out."""
        files = (self.path / "latest").glob("[!.]*.nc") if self.path else ()
        stamp = self.subject.stamp()
        stored = {}
        for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
            results = datasets.load(file, "Delete it, and replay its probe.")
            if results.attrs.pop("subject", None) == stamp:
                stored[results.attrs.pop("probe")] = results
        found = stored if self.path else self._held
        digests = {name: one.digest.to_series().to_dict() for name, one in found.items()}
        newest = {step: digest for own in digests.values() for step, digest in own.items()}
        return {name: found[name] for name in found if digests[name].items() <= newest.items()}

    def _stored_commits(self, path: Path) -> dict[int, str]:
        """Those of steps that an earlier call measured, if it was of the same checkpoints."""
        try:
            stored = Subject.read(path)
        except JaxattnError:  # A file that is missing or damaged is about to be written anew.
            return {}
        return stored.commits if stored.sources == self.subject.sources else {}
