"""Replay for any training history: Hugging Face revisions, or a Trainer's folders."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.pretrained.examples import PromptSet
from jaxattn.pretrained.language_model import text_encoder
from jaxattn.pretrained.prompts import Prompt, listed_prompts
from jaxattn.pretrained.series import ModelSource, Series, checkpoints_in
from jaxattn.probes import Probe
from jaxattn.runs.checkpoints.folder import (
    SeriesRecord,
    of_newest_weights,
    read_latest,
    store_latest,
)
from jaxattn.runs.checkpoints.history import CheckpointHistory, usual_inputs, without_blank_commits
from jaxattn.runs.measure import measure_each, merged, read_probes
from jaxattn.runtime.paths import local_path
from jaxattn.store.folder import SERIES_FILE

USUAL_PROBES = ("scores", "accuracy", "previous_token", "induction")


def open_checkpoints(
    models: ModelSource | Sequence[ModelSource],
    prompts: str | Prompt | Sequence[str | Prompt] | None = None,
    *,
    revisions: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    bos: bool | None = None,
    tokenizer: str | os.PathLike | None = None,
    allow_pickle: bool = False,
    weights: str | None = None,
    out: str | os.PathLike | None = None,
) -> "Checkpoints":
    """Open the checkpoints of a Hugging Face language model, to replay them like a run.

    Nothing is loaded until it is measured. This needs the `pretrained` extra.

    Args:
        models: Names on the Hub, folders or `LanguageModel`s, or one of those. A Trainer's output
            folder stands for the checkpoints in it. An earlier `out` opens its series again, at the
            commits that were measured.
        prompts: Texts or `Prompt`s, as from `pretrained.read_prompts`. By default they are
            `name_colour_prompts()`, or for exports of a built-in task, examples of that task.
            Patching needs each prompt's counterfactual and both answers.
        revisions: Branches, tags or commits of the one named model.
        steps: The training step of each checkpoint. By default it is read from a folder's
            `trainer_state.json`, or else from its name.
        bos: Whether to put the beginning-of-sequence token first. By default the tokenizer decides.
        tokenizer: A name or folder to take the tokenizer from, if the checkpoints have none.
        allow_pickle: Whether to read `pytorch_model.bin`, as in `pretrained.load`.
        weights: Which file of weights to read, as in `pretrained.load`.
        out: A folder that keeps results as they finish, so that repeating a replay resumes it.

    Returns:
        The series, which has `replay` and `model`, and which `report.write_report` takes.

    Example:
        Any Hugging Face folders will do. These are exports of a tiny run.

        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> changes = {"train.steps": 20, "evaluate.examples": 32}
        >>> run = jaxattn.train(settings, changes, "checkpoints/exported", progress=False)
        >>> for step in (10, 20):
        ...     _ = run.export(step, path=f"trainer/checkpoint-{step}", format="transformers")
        >>> jaxattn.open_checkpoints("trainer").replay("accuracy").step.values.tolist()
        [10, 20]
    """
    folder = local_path(out) if out else None
    path = local_path(models) if isinstance(models, str | os.PathLike) else None
    if path and (path / SERIES_FILE).is_file() and path != folder:
        options = (prompts, revisions, steps, bos, tokenizer, weights, out)
        if any(option is not None for option in options):
            raise InputError(
                f"{models} holds a series with its own prompts. To change it, open its models."
            )
        stored = SeriesRecord.read(path)
        series = Series(
            sources=dict(stored.sources),
            tokenizer=stored.tokenizer,
            allow_pickle=allow_pickle,
            weights=stored.weights,
            commits=dict(stored.commits),
        )
        return Checkpoints(series, stored, path)
    listed = checkpoints_in(models, has_steps=steps is not None)
    series = Series.of(listed, revisions, steps, tokenizer, allow_pickle, weights)
    texts = series.usual_prompts() if prompts is None else listed_prompts(prompts)
    return Checkpoints(series, SeriesRecord.of(series, texts, bos), folder)


class Checkpoints:
    """A language model's training history, with the prompts on which to measure it.

    `open_checkpoints` gives one. It acts as a run of one member, and holds one checkpoint in memory
    at a time.
    """

    def __init__(self, series: Series, record: SeriesRecord, folder: Path | None) -> None:
        if folder and (folder.is_file() or (folder / "run.json").exists()):
            raise InputError(f"{folder} is a file or a run. Give out another folder.")
        self._series = series
        self._record = record
        self._folder = folder
        self._history = CheckpointHistory(series, record.listed_prompts(), record.bos, folder)
        self._latest: dict[str, xr.Dataset] = {}

    def __repr__(self) -> str:
        return f"Checkpoints(steps={self.steps!r:.200}, prompts={len(self._history.prompts)})"

    @property
    def path(self) -> Path | None:
        """The folder that keeps the results, if there is one."""
        return self._folder

    @property
    def steps(self) -> list[int]:
        """The step of each checkpoint, in order."""
        return self._series.steps(None)

    @cached_property
    def task(self) -> PromptSet:
        """The prompts as a task, with which to call a probe on `model(step)` and `examples`."""
        return self._history.task(self._series.load(self.steps[-1]))

    @property
    def examples(self) -> Example:
        """The prompts and their answers as tokens, padded on the right."""
        return self.task.held

    @property
    def results(self) -> dict[str, xr.Dataset]:
        """Each probe's latest replay, by the probe's name. The report shows these."""
        found = read_latest(self._folder, self._record) if self._folder else self._latest
        return of_newest_weights(found)

    def model(self, step: int, member: int | None = None) -> Model:
        """Load the checkpoint of one `step`, as a model that also takes strings.

        The only `member` is 0.
        """
        self._history.select([step], [member or 0])
        loaded = self._series.load(step)
        bos = loaded.bos_token if self._history.has_bos(loaded) else None
        return replace(loaded.model, encode=text_encoder(loaded.tokenizer, bos, loaded.exported))

    def replay(
        self,
        probe: Probe | str | Mapping[str, Any] | Sequence[Probe | str | Mapping] = USUAL_PROBES,
        steps: Iterable[int] | None = None,
        members: Iterable[int] | None = None,
        *,
        on: Literal["prompts", "repeats"] | None = None,
        progress: bool = False,
    ) -> xr.Dataset:
        """Apply a probe to each checkpoint.

        Probes read the prompts' answers, or if there are none, every next token. `scores` and
        `plane_scores` give all that `jaxattn.score` gives, at each prompt's last token.

        Args:
            probe: A `Probe`, a name, its settings, or a list of these, as in `Run.replay`. By
                default it is `scores`, `accuracy`, `previous_token` and `induction`.
            steps: The steps to measure. By default all.
            members: The only member is 0.
            on: Whether to measure on the `prompts`, or on `repeats`: 50 random tokens and then the
                same again. By default only `previous_token` and `induction` get those.
            progress: Whether to report on standard error.

        Returns:
            A dataset over member, step and the probes' own axes.
        """
        if on not in (None, "prompts", "repeats"):
            raise InputError(f"on must be prompts or repeats, not {on!r:.40}.")
        probes = read_probes(probe)
        each = measure_each(replace(self._history, on=on), probes, steps, members, progress)
        each = list(map(without_blank_commits, each))
        for measured, results in zip(probes, each, strict=True):
            name = measured.name
            if on not in (None, usual_inputs(measured)):
                name += f", on {on}"
            self._latest.pop(name, None)
            self._latest[name] = results
            if self._folder:
                store_latest(self._folder, self._record, name, results, self._series.commits)
        return merged(each)

    def explain(self, *, progress: bool = True) -> Explanation:
        """Give the parts of `Run.explain` that need no training: shortcuts, rule and heads.

        Args:
            progress: Whether to report on standard error.

        Returns:
            A list with one `Account`, which prints as plain sentences.
        """
        from jaxattn.runs.explaining.of_checkpoints import explain_checkpoints

        return explain_checkpoints(self, progress)
