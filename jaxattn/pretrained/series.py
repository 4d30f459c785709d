"""The checkpoints of one training history, which are loaded one at a time."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import xarray as xr

from jaxattn.errors import InputError
from jaxattn.paths import local_path
from jaxattn.pretrained.language_model import LanguageModel, load
from jaxattn.pretrained.trajectories import steps_of, warn_of_repeats

ModelSource = str | os.PathLike | LanguageModel


@dataclass(frozen=True)
class Series:
    """`sources` has each step's model and revision."""

    sources: dict[int, tuple[ModelSource, str | None]]
    tokenizer: str | os.PathLike | None
    allow_pickle: bool
    _seen: dict[int, tuple[str, dict[str, str]]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        models: Any,
        revisions: Sequence[str] | None,
        steps: Sequence[int] | None,
        tokenizer: str | os.PathLike | None,
        allow_pickle: bool,
    ) -> Self:
        listed = (
            list(models)
            if isinstance(models, Iterable) and not isinstance(models, str)
            else [models]
        )
        branches = [revisions] if isinstance(revisions, str) else revisions
        if not listed or (branches is not None and not branches):
            raise InputError("There is nothing to measure. Give at least one model or revision.")
        if branches and (len(listed) > 1 or isinstance(listed[0], LanguageModel)):
            raise InputError(
                "Revisions go with one model's name. Give either those or several models."
            )
        sources: list = (
            [(listed[0], x) for x in branches] if branches else [(x, None) for x in listed]
        )
        found = steps_of([revision or _name(source) for source, revision in sources], steps)
        return cls(dict(sorted(zip(found, sources, strict=True))), tokenizer, allow_pickle)

    def load(self, step: int) -> LanguageModel:
        source, revision = self.sources[self.steps([step])[0]]
        if isinstance(source, LanguageModel):
            return source
        return load(source, revision, tokenizer=self.tokenizer, allow_pickle=self.allow_pickle)

    def steps(self, chosen: Iterable[int] | None) -> list[int]:
        given = self.sources if chosen is None else chosen
        steps = list(given) if isinstance(given, Iterable) else []
        if not steps or not all(isinstance(one, Integral) and one in self.sources for one in steps):
            raise InputError(
                f"Give a list of steps that have a checkpoint, from {list(self.sources)!r:.200}."
            )
        return sorted(set(map(int, steps)))

    def measure(
        self, function: Callable[[LanguageModel], Sequence[xr.Dataset]], steps: Iterable[int] | None
    ) -> list[dict[int, xr.Dataset]]:
        """For each of the function's results, that of each step."""

        def at(step: int) -> list[xr.Dataset]:  # The model is freed when this returns.
            model = self.load(step)
            self._warn_of_copies(model, step)
            labels = {"checkpoint": model.name, "digest": model.digest()}
            return [results.assign_coords(labels) for results in function(model)]

        chosen = self.steps(steps)
        each = zip(*map(at, chosen), strict=True)
        return [dict(zip(chosen, results, strict=True)) for results in each]

    def _warn_of_copies(self, model: LanguageModel, step: int) -> None:
        if model.is_main and step < max(self.sources):
            warnings.warn(
                f"{model.name} has a file of weights from the main branch, and is not the last "
                "step. If it also has a pytorch_model.bin, that may hold the right ones.",
                stacklevel=2,
            )
        if step not in self._seen:
            warn_of_repeats(model.name, model.tensor_digests, dict(self._seen.values()))
            self._seen[step] = model.name, model.tensor_digests


def checkpoints_in(models: Any) -> Any:
    """A Trainer's output folder stands for the checkpoints in it."""
    if isinstance(models, str | os.PathLike) and (folder := local_path(models)).is_dir():
        inner = "checkpoint-*" if (folder / "config.json").exists() else "*"
        return sorted(config.parent for config in folder.glob(f"{inner}/config.json")) or models
    return models


def _name(source: ModelSource) -> str:
    return source.name if isinstance(source, LanguageModel) else str(source)
