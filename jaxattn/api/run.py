"""A stored run, as the user sees it.

JAX and xarray take seconds to import, so each method imports them only if it needs them.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.caveats import has_false_outcome, warn_of_corrections, warn_of_twins
from jaxattn.analysis.records import PER_EXAMPLE, Records, sources
from jaxattn.analysis.timeline import Timeline
from jaxattn.api.exporting import export_path, write_params
from jaxattn.errors import InputError
from jaxattn.settings.base import validate
from jaxattn.settings.components import CodePolicy, source_files
from jaxattn.settings.keys import nest
from jaxattn.settings.phases import PhaseRules
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.folder import RunFolder
from jaxattn.store.locks import writing
from jaxattn.store.tables import Table

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.analysis.replay import Replayer
    from jaxattn.api.launch import Launch
    from jaxattn.model import Model
    from jaxattn.probes import Probe
    from jaxattn.tasks import Task
    from jaxattn.training.config import Config
    from jaxattn.training.program import Programs


def open_run(path: str | os.PathLike, *, trust_code: bool = False) -> Run:
    """Open a run folder, finished or not. Opening and reading write nothing.

    Args:
        trust_code: Allow importing the files that the run's settings name, as in `my_file:MyTask`.
            Metrics, phases and stored weights need no code.
    """
    return Run(RunFolder(path), CodePolicy(may_import=trust_code))


def trained_by(launch: Launch) -> Run:
    """The run that a launch has trained, sharing its settings and compiled code."""
    run = open_run(launch.folder.path)
    run._programs = launch.programs
    run._configs = {member: wanted.config for member, wanted in enumerate(launch.members)}
    return run


class Run:
    """A sweep's settings, metrics and steps. `member` may be left out if there is only one.

    It can be pickled, and so sent to a worker process that was started with `spawn`.
    """

    def __init__(self, folder: RunFolder, policy: CodePolicy) -> None:
        self._folder, self._policy = folder, policy
        self._loaded, self._stamp = Records(folder, folder.read_manifest()), folder.manifest_stamp()
        self._programs: Programs | None = None
        self._configs: dict[int, Config] = {}
        self._datasets: dict[str, tuple[list, xr.Dataset]] = {}

    @property
    def _records(self) -> Records:
        """Read again if the run has been extended since."""
        if (stamp := self._folder.manifest_stamp()) != self._stamp:
            self._loaded, self._stamp = Records(self._folder, self._folder.read_manifest()), stamp
            self._configs, self._datasets = {}, {}
        return self._loaded

    def __reduce__(self) -> tuple:
        """A worker opens the folder itself, and may import the code that is in use here."""
        files = source_files([member.settings for member in self._records.manifest.members])
        return Run, (self._folder, replace(self._policy, trusted=(*self._policy.trusted, *files)))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, members={len(self.members)})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved settings of the whole sweep."""
        return deepcopy(self._records.manifest.settings)

    @property
    def members(self) -> list[dict[str, Any]]:
        """Each member's swept settings."""
        return [self._records.manifest.swept(member) for member in self._records.members(None)]

    @property
    def steps(self) -> range:
        """The steps that can be asked for: up to the last that any member has saved."""
        return self._records.reached(range(len(self._records.manifest.groups)))

    def member_settings(self, member: int | None = None) -> dict[str, Any]:
        """All the settings of one member."""
        return deepcopy(self._records.manifest.members[self._records.member(member)].settings)

    @property
    def environments(self) -> list[dict[str, str]]:
        """The library versions and the device of each setup that has trained the run."""
        return deepcopy(self._records.manifest.environments)

    def member_task(self, member: int | None = None) -> Task:
        """The member's task, with its `vocabulary` and `outputs`."""
        member, replayer = self._records.member(member), self._replayer()
        replayer.audited(self._records.manifest.place(member)[0])
        return replayer.config(member).task

    @property
    def metrics(self) -> xr.Dataset:
        """What was measured on the evaluation set, over member, step, layer, head and so on."""
        warn_of_corrections(self._records)
        return self._recorded("metrics", lambda g: self._records.evaluations(g, PER_EXAMPLE))

    @property
    def training_log(self) -> xr.Dataset:
        """`train_loss`, `gradient_norm` and `learning_rate` of the update that led to each step."""
        return self._recorded("log", self._records.log).drop_vars("finite", errors="ignore")

    @property
    def examples(self) -> EvaluationSet:
        """The evaluation set: a sequence of text, with its arrays as attributes."""
        if len({member.examples for member in self._records.manifest.members}) > 1:
            raise InputError("This run has several evaluation sets. Use member_examples(member).")
        return self._records.examples(0)

    def member_examples(self, member: int | None = None) -> EvaluationSet:
        return self._records.examples(self._records.member(member))

    def params(self, step: int, member: int | None = None, *, exact: bool = True) -> dict[str, Any]:
        """The parameters after `step` updates, as nested dicts of NumPy arrays.

        A step that was not stored is recomputed. If that gives other bits than training did, as on
        another device, it raises a `MismatchError` unless `exact` is false.
        """
        return nest(self._flat_params(step, member, exact))

    def model(
        self,
        step: int,
        member: int | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        exact: bool = True,
    ) -> Model:
        """The member's network at `step`. Call it on tokens for logits and named activations."""
        from jaxattn.model import Model

        member, replayer = self._records.member(member), self._replayer()
        params = self.params(step, member, exact=exact)
        replayer.audited(self._records.manifest.place(member)[0])
        config, family = replayer.changed(member, overrides or {})
        replayer.warn_of_idle_overrides([member], overrides or {}, ())
        return Model(config.model, family.signature, params)

    def export(
        self, step: int, member: int | None = None, *, path: str | os.PathLike, exact: bool = True
    ) -> Path:
        """Write one member's parameters at one step.

        A `path` that ends in `.safetensors` or `.npz` gets that format, with dotted names. Any
        other becomes the folder of an ordinary Orbax checkpoint.
        """
        target = export_path(path)
        write_params(target, self._flat_params(step, member, exact))
        return target

    def store(self, steps: Iterable[int], members: Iterable[int] | None = None) -> None:
        """Recompute steps that were not stored and keep them, for these members' whole groups."""
        from jaxattn.training.workers import in_parallel

        chosen, replayer = self._steps_by_group(steps, members), self._replayer()
        with writing(self.path):
            in_parallel(lambda g, device: replayer.keep(device, g, chosen[g]), list(chosen))

    def phases(self, *, locate: bool = True, **thresholds: Any) -> list[Timeline]:
        """Each member's timeline. Keyword arguments change the `phases` settings for this call.

        Changed thresholds and unfinished members are tracked afresh. That runs the model to locate
        boundaries, unless `locate` is false, its code is not trusted, or the steps cannot be
        recomputed exactly here. The timeline's `located` says which happened.
        """
        records = self._records
        rules = [
            validate(PhaseRules, records.rules(member).to_dict() | thresholds)
            for member in records.members(None)
        ]
        stored = {member: records.stored_timeline(member) for member in records.members(None)}
        found = {m: got for m, got in stored.items() if got and got.rules == rules[m]}
        warn_of_corrections(records)
        if false := [member for member, got in found.items() if has_false_outcome(records, got)]:
            warnings.warn(
                f"The stored timelines of members {false} end in a phase whose rule fails at their "
                "last step. Repeat the command that made the run to judge them again.",
                stacklevel=2,
            )
        if missing := [member for member in stored if member not in found]:
            from jaxattn.analysis.tracker import track
            from jaxattn.training.workers import in_parallel

            replayer = self._replayer()

            def work(member: int, device: Any) -> Timeline:
                usable = locate and replayer.can_build(member)
                return track(records, member, rules[member], replayer if usable else None, device)

            found |= zip(missing, in_parallel(work, missing), strict=True)
        return [found[member] for member in stored]

    def transitions(self, confidence: float = 0.95, **thresholds: Any) -> xr.Dataset:
        """Across seeds: each condition's median transition step, interval and censored count."""
        from jaxattn.analysis.seeds import transition_statistics

        warn_of_twins(self._records)
        return transition_statistics(self.phases(**thresholds), confidence)

    def aligned(
        self,
        offsets: Sequence[int] = range(-500, 501, 10),
        results: xr.Dataset | None = None,
        **thresholds: Any,
    ) -> xr.Dataset:
        """`metrics`, or other `results`, against the steps since each member's transition."""
        import xarray as xr

        from jaxattn.analysis.seeds import align

        results, timelines = self.metrics if results is None else results, self.phases(**thresholds)
        if not isinstance(results, xr.Dataset) or not {"member", "step"} <= set(results.dims):
            raise InputError("results must be a dataset over member and step, as `replay` gives.")
        members = map(self._records.member, results.member.values)
        origins = [timelines[member].transition_step for member in members]
        return align(results, origins, offsets)

    def replay(
        self,
        probe: Probe | str | Mapping[str, Any] | Sequence[Probe | str | Mapping[str, Any]],
        steps: Iterable[int] | None = None,
        members: Iterable[int] | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        exact: bool = True,
        progress: bool = False,
    ) -> xr.Dataset:
        """Apply a probe, or a list of them, at `steps`: by default, those of `metrics`.

        A probe is an instance, a name, or settings such as `{"name": "scores", "examples": 64}`.
        `overrides` runs the same weights under other settings, such as longer examples or a mask.
        """
        from jaxattn.analysis.replay import read_probes
        from jaxattn.api.preflight import warn_of_few_examples, warn_of_idle_settings
        from jaxattn.api.progress import Reporter

        probes, chosen = read_probes(probe), self._records.members(members)
        by_group, lanes = self._steps_by_group(steps, chosen), self._records.by_group(chosen)
        total = sum(len(by_group[group]) * len(lanes[group]) for group in lanes)
        replayer, overrides = self._replayer(), overrides or {}
        configs = [replayer.changed(member, overrides)[0] for member in chosen]
        warn_of_idle_settings(probes)
        warn_of_few_examples(probes, min(config.evaluate.examples for config in configs))
        with Reporter(progress).bar("Replaying", total) as advance:
            tables = replayer.replay(probes, by_group, lanes, overrides, exact, advance)
        replayer.warn_of_idle_overrides(chosen, overrides, probes)
        return self._dataset(tables, chosen)

    def fork(
        self,
        step: int,
        overrides: Mapping[str, Any] | None = None,
        *,
        out: str | os.PathLike,
        members: Iterable[int] | None = None,
        exact: bool = True,
        progress: bool = True,
        tensorboard: bool = False,
    ) -> Run:
        """Train on from `step` in a new folder, with the optimiser state, under changed settings.

        `overrides` may sweep, which gives each parent several children. Steps keep their numbers.
        Another kind of optimiser starts with a fresh state. The same call again resumes the fork.
        """
        from jaxattn.api.forking import fork_request
        from jaxattn.api.launch import Launch

        parents, replayer = self._records.members(members), self._replayer()
        for group in self._records.by_group(parents):
            (step,) = self._records.steps([step], [group])
        folder = RunFolder(out)
        begun = stored.members if (stored := folder.existing_manifest()) else []
        request = fork_request(replayer, step, overrides or {}, parents, exact, begun)
        launch = Launch(request, folder, replayer.programs, progress)
        launch.run(tensorboard)
        return trained_by(launch)

    def _flat_params(self, step: int, member: int | None, exact: bool) -> dict[str, Any]:
        group, lane = self._records.manifest.place(self._records.member(member))
        steps = self._records.steps([step], [group])
        ((block, _, is_stored),) = sources(self._records.folder.group(group), steps)
        if is_stored:
            table = block.params(steps, [lane])
        else:
            table = self._replayer().recomputed(group, steps[0], lane, exact)
        return {name: array[0, 0, ...].copy() for name, array in table.values.items()}

    def _replayer(self) -> Replayer:
        from jaxattn.analysis.replay import Replayer
        from jaxattn.training.program import Programs

        self._programs = self._programs or Programs()
        return Replayer(self._records, self._policy, self._programs, self._configs)

    def _steps_by_group(
        self, steps: Iterable[int] | None, members: Iterable[int] | None
    ) -> dict[int, list[int]]:
        records = self._records
        groups = records.by_group(records.members(members))
        asked = None if steps is None else records.steps(steps, groups)
        reached = {group: records.reached([group]) for group in groups}
        return {
            group: [step for step in asked or records.scheduled_steps(group) if step in saved]
            for group, saved in reached.items()
        }

    def _recorded(self, name: str, read: Any) -> xr.Dataset:
        groups = range(len(self._records.manifest.groups))
        folders = map(self._records.folder.group, groups)
        blocks = [block.stamp() for folder in folders for block in folder.blocks()]
        if name not in self._datasets or self._datasets[name][0] != blocks:
            tables = {group: read(group) for group in groups}
            self._datasets[name] = blocks, self._dataset(tables, self._records.members(None))
        return self._datasets[name][1].copy(deep=True)

    def _dataset(self, tables: Mapping[int, Table], members: Sequence[int]) -> xr.Dataset:
        from jaxattn.analysis.datasets import to_dataset

        manifest = self._records.manifest
        parts = [
            ([member for member in manifest.groups[group].members if member in members], table)
            for group, table in tables.items()
        ]
        return to_dataset(parts, {member: manifest.swept(member) for member in members})
