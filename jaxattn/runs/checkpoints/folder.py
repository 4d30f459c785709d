"""The folder of a series of checkpoints: what it is of, and each probe's latest results."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Self
from urllib.parse import quote

import pydantic
import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import JaxattnError
from jaxattn.pretrained import LanguageModel, Prompt
from jaxattn.pretrained.prompts import BuiltInPrompt, are_built_in
from jaxattn.pretrained.series import ModelSource, Series
from jaxattn.runtime.files import atomically, reading
from jaxattn.runtime.paths import local_path
from jaxattn.store.folder import SERIES_FILE


class SeriesRecord(pydantic.BaseModel):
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


def store_latest(
    folder: Path, record: SeriesRecord, name: str, results: xr.Dataset, commits: Mapping[int, str]
) -> None:
    """Keep a probe's results under its `name`, and the commits that they were measured at."""
    all_commits = _stored_commits(folder, record) | dict(commits)
    written = record.model_copy(update={"commits": all_commits}).model_dump()
    with atomically(folder / SERIES_FILE) as scratch:
        scratch.write_text(json.dumps(written, indent=1), encoding="utf-8")
    marked = results.assign_attrs(probe=name, subject=record.stamp())
    datasets.save(marked, folder / "latest" / f"{quote(name, safe='')}.nc")


def read_latest(folder: Path, record: SeriesRecord) -> dict[str, xr.Dataset]:
    """Each probe's results, the oldest first. Those of other prompts are left out."""
    files = (folder / "latest").glob("[!.]*.nc")
    stored = {}
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        results = datasets.load(file, "Delete it, and replay its probe.")
        if results.attrs.pop("subject", None) == record.stamp():
            stored[results.attrs.pop("probe")] = results
    return stored


def of_newest_weights(found: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Leave out the results of weights that a later replay found to be replaced."""
    digests = {name: results.digest.to_series().to_dict() for name, results in found.items()}
    newest = {step: digest for by_step in digests.values() for step, digest in by_step.items()}
    return {name: found[name] for name in found if digests[name].items() <= newest.items()}


def _stored_commits(folder: Path, record: SeriesRecord) -> dict[int, str]:
    """Those of steps that an earlier call measured, if it was of the same checkpoints."""
    try:
        stored = SeriesRecord.read(folder)
    except JaxattnError:  # A file that is missing or damaged is about to be written anew.
        return {}
    return stored.commits if stored.sources == record.sources else {}
