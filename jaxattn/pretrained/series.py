"""The checkpoints of one training history, which are loaded one at a time."""

import filecmp
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from jaxattn.errors import InputError
from jaxattn.pretrained.exported import read_exported
from jaxattn.pretrained.language_model import LanguageModel, load_files
from jaxattn.pretrained.prompts import Prompt, name_colour_prompts
from jaxattn.pretrained.steps import (
    checked_steps,
    named_place,
    places_of,
    steps_of,
    unknown_steps,
)
from jaxattn.runtime.hub import ModelFiles
from jaxattn.runtime.paths import local_path

ModelSource = str | os.PathLike | LanguageModel


@dataclass(frozen=True)
class Series:
    """`sources` has each step's model and revision. A step stays at the commit it was loaded at."""

    sources: dict[int, tuple[ModelSource, str | None]]
    tokenizer: str | os.PathLike | None
    allow_pickle: bool
    weights: str | None
    commits: dict[int, str] = field(default_factory=dict)
    _seen: dict[int, tuple[str, dict[str, str]]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        models: Any,
        revisions: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
        tokenizer: str | os.PathLike | None = None,
        allow_pickle: bool = False,
        weights: str | None = None,
    ) -> Self:
        is_list = isinstance(models, Iterable) and not isinstance(models, str)
        listed = list(models) if is_list else [models]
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
        if steps is not None:
            found = checked_steps(steps, len(sources))
        elif branches:
            found = steps_of(branches, [named_place(one.split("/")) for one in branches])
        else:
            names = list(map(_name, listed))
            found = steps_of(names, places_of(names))
        return cls(
            sources=dict(sorted(zip(found, sources, strict=True))),
            tokenizer=tokenizer,
            allow_pickle=allow_pickle,
            weights=weights,
        )

    def load(self, step: int) -> LanguageModel:
        (step,) = self.steps([step])
        source, revision = self.sources[step]
        if isinstance(source, LanguageModel):
            model = source
        else:
            model = load_files(
                ModelFiles(source, revision, commit=self.commits.get(step)),
                tokenizer=self.tokenizer,
                allow_pickle=self.allow_pickle,
                weights=self.weights,
                later_revisions=self._revisions_after(step),
            )
        if model.commit:
            self.commits[step] = model.commit
        return model

    def usual_prompts(self) -> list[Prompt]:
        """An export cannot read English, so it gets examples of its own task."""
        source, revision = self.sources[max(self.sources)]
        exported = None
        if isinstance(source, LanguageModel):
            exported = source.exported
        elif local_path(source).is_dir():
            files = ModelFiles(source, revision)
            exported = read_exported(files.optional_json("config.json"))
        return exported.prompts() if exported and exported.task else name_colour_prompts()

    def steps(self, chosen: Iterable[int] | None) -> list[int]:
        given = self.sources if chosen is None else chosen
        steps = list(given) if isinstance(given, Iterable) else []
        if not steps or not all(isinstance(one, Integral) and one in self.sources for one in steps):
            raise InputError(
                f"Give a list of steps that have a checkpoint, from {list(self.sources)!r:.200}."
            )
        return sorted(set(map(int, steps)))

    def _revisions_after(self, step: int) -> list[str]:
        later = (revision for at, (_, revision) in self.sources.items() if at > step)
        return [revision for revision in later if revision and revision != "main"]

    def warn_of_copies(self, model: LanguageModel, step: int) -> None:
        """Compare a checkpoint's learnt matrices with those of the ones that came before."""
        if step in self._seen:
            return
        digests = model.matrix_digests
        twin = ""
        same: list[str] = []
        for name, others in self._seen.values():
            shared = [key for key in digests if others.get(key) == digests[key]]
            if len(shared) > len(same):
                twin = name
                same = shared
        self._seen[step] = (model.name, digests)
        if same and len(same) == len(digests):
            warnings.warn(f"{model.name} has the same weights as {twin}.", stacklevel=2)
        elif same:
            warnings.warn(
                f"{model.name} repeats {len(same)} of its {len(digests)} weight matrices from "
                f"{twin}, such as {same[0]}. Unless those were frozen, a file is a copy from "
                "another step.",
                stacklevel=2,
            )


def checkpoints_in(models: Any, has_steps: bool) -> Any:
    """A Trainer's output folder stands for the checkpoints in it, in the order of training."""
    if not isinstance(models, str | os.PathLike) or not local_path(models).is_dir():
        return models
    above = local_path(models)
    pattern = "checkpoint-*" if (above / "config.json").exists() else "*"
    folders = sorted(config.parent for config in above.glob(f"{pattern}/config.json"))
    if not folders:
        return models
    numbered = [folder for folder in folders if named_place([folder.name])]
    copies = [one for one in folders if one not in numbered and _is_copy(one, among=numbered)]
    names = [str(folder) for folder in folders if folder not in copies]
    places = dict(zip(names, places_of(names), strict=True))
    without_step = [name for name in names if places[name] is None]
    with_step = sorted((place, name) for name, place in places.items() if place is not None)
    ordered = [name for _, name in with_step] + without_step
    if without_step and len(ordered) > 1 and not has_steps:
        raise unknown_steps(f"{without_step[0]} has no step", ordered)
    return list(map(Path, ordered))


def _is_copy(folder: Path, among: Sequence[Path]) -> bool:
    """As `best` and `final` often are of a numbered checkpoint."""
    names = [file.name for file in folder.glob("*.safetensors")]
    names += [file.name for file in folder.glob("pytorch_model*.bin")]
    for other in among:
        same, _, _ = filecmp.cmpfiles(folder, other, names, shallow=False)
        if names and same == names:
            return True
    return False


def _name(source: ModelSource) -> str:
    return source.name if isinstance(source, LanguageModel) else str(source)
