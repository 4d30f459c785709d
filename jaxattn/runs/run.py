"""A stored run, as the user sees it.

JAX and xarray take seconds to import, so each method imports them only if it needs them.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxattn.analysis.heads import NO_ENTROPY
from jaxattn.analysis.levels import with_level_names
from jaxattn.errors import InputError
from jaxattn.runs.caveats import warn_of_small_levels, warn_of_twins
from jaxattn.runs.export import Format, export_target, write_for_transformers, write_params
from jaxattn.runs.records import Records
from jaxattn.runs.timelines import shortcuts_of, timelines_of
from jaxattn.runtime.display import html_table
from jaxattn.runtime.paths import local_path
from jaxattn.settings import CodePolicy, nest, source_files
from jaxattn.store import EvaluationSet, RunFolder, Shard, Table
from jaxattn.store.manifest import CONTROL

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from jaxattn.analysis.accounts.explanation import Explanation
    from jaxattn.analysis.timeline import Shortcut, Timeline
    from jaxattn.examples import Example
    from jaxattn.model import Model
    from jaxattn.probes import Probe
    from jaxattn.runs.attribution.targets import Measure
    from jaxattn.runs.forking.branches import Branch, Changes
    from jaxattn.runs.forking.points import Point
    from jaxattn.runs.pruning import Pruned
    from jaxattn.runs.run_history import RunHistory
    from jaxattn.runs.submit import Submission
    from jaxattn.tasks import Task
    from jaxattn.training.plans.plan import Plan


def open_run(path: str | os.PathLike, *, trust_code: bool = False) -> Run:
    """Open a run folder, finished or not. Opening and reading write nothing.

    Args:
        path: The folder that `train` or `jaxattn run` wrote.
        trust_code: Allow importing the files that the run's settings name, as in `my_file:MyTask`.
            Metrics, phases and stored weights need no code.

    Returns:
        The run. It sees later steps as a training process saves them.

    Example:
        >>> import jaxattn
        >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
        >>> changes = {"train.steps": 20, "evaluate.examples": 32}
        >>> _ = jaxattn.train(settings, changes, "checkpoints/stored", progress=False)
        >>> run = jaxattn.open_run("checkpoints/stored")
        >>> run.steps, run.metrics.step.values.tolist()
        (range(0, 21), [0, 10, 20])
        >>> run.params(step=7)["tokens"]["embedding"].ndim
        2
    """
    return Run(RunFolder(path), CodePolicy(may_import=trust_code))


def open_planned(plan: Plan) -> Run:
    """Open the run that a plan has trained, with its settings and compiled code at hand."""
    return Run(plan.folder, CodePolicy(may_import=False), plan)


class Run:
    """A stored sweep: its settings, its measurements, and every member's weights at every step.

    `train` and `open_run` give one. A *member* is one model of the sweep, known by its place in
    `members`. Where a method takes a `member`, it may be left out if there is only one.

    A run can be pickled, and so sent to a worker process that was started with `spawn`.
    """

    def __init__(self, folder: RunFolder, policy: CodePolicy, plan: Plan | None = None) -> None:
        self._folder = folder
        self._policy = policy
        self._loaded = Records(folder, folder.read_manifest())
        self._stamp = folder.manifest_stamp()
        self._memo = plan.memo if plan else None
        self._configs = plan.configs if plan else []
        self._live: RunHistory | None = None
        self._datasets: dict[str, tuple[list, xr.Dataset]] = {}

    @property
    def _records(self) -> Records:
        """Read again if the run has been extended since."""
        stamp = self._folder.manifest_stamp()
        if stamp != self._stamp:
            self._loaded = Records(self._folder, self._folder.read_manifest())
            self._stamp = stamp
            self._configs = []
            self._live = None
            self._datasets = {}
        return self._loaded

    def __reduce__(self) -> tuple:
        """A worker opens the folder itself, and may import the code that is in use here."""
        files = source_files([member.settings for member in self._records.manifest.members])
        return Run, (self._folder, replace(self._policy, trusted=(*self._policy.trusted, *files)))

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, members={len(self.members)})"

    def _repr_html_(self) -> str:
        return html_table(repr(self), self._records.overview())

    @property
    def path(self) -> Path:
        """The run's folder."""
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

    @property
    def environments(self) -> list[dict[str, str]]:
        """The library versions, processor and device of each setup that trained or pruned it."""
        return deepcopy(self._records.manifest.environments)

    @property
    def metrics(self) -> xr.Dataset:
        """What was measured on the evaluation set, over member, step, layer, head and so on."""
        self._records.warn_of_corrections()
        return self._with_level_names(self._recorded("metrics", self._records.metrics))

    @property
    def training_log(self) -> xr.Dataset:
        """The `train_loss`, `gradient_norm`, `learning_rate` and penalties of every update.

        `train_loss` is the task's loss alone, and `gradient_norm` is taken before clipping.
        """
        return self._recorded("log", self._records.log).drop_vars("finite", errors="ignore")

    @property
    def examples(self) -> EvaluationSet:
        """The evaluation set: a sequence of text, which models and probes take as it is."""
        if len({member.examples for member in self._records.manifest.members}) > 1:
            raise InputError("This run has several evaluation sets. Use member_examples(member).")
        return self._records.examples(0)

    def member_examples(self, member: int | None = None) -> EvaluationSet:
        """Return the evaluation set of `member`, for a run whose members differ in their task."""
        return self._records.examples(self._records.member(member))

    def member_settings(self, member: int | None = None) -> dict[str, Any]:
        """Return all the settings of `member`, as nested dicts."""
        return deepcopy(self._records.manifest.members[self._records.member(member)].settings)

    def member_task(self, member: int | None = None) -> Task:
        """Return the task of `member`, with its `vocabulary` and `outputs`."""
        return self._history().group(self._records.member(member)).config.task

    def stored_steps(self, member: int | None = None) -> list[int]:
        """Return the steps at which the weights of `member` are on disk, ready to read."""
        return self._records.stored_steps(
            self._records.manifest.place(self._records.member(member))[0]
        )

    def is_fork_of(self, other: Run) -> bool:
        """Return whether this run was forked from the `other`."""
        origins = [member.origin for member in self._records.manifest.members]
        return any(origin and origin.run == other._records.manifest.id for origin in origins)

    def params(
        self, step: int, member: int | None = None, *, exact: bool | None = None
    ) -> dict[str, Any]:
        """Read one member's parameters. A step that was not stored is recomputed.

        Args:
            step: The number of updates so far.
            member: The member's id.
            exact: What to do if recomputing gives other bits than training did, as it may on
                another device. By default, a copy that is measured to be close is used, with a
                warning, and any other raises a `MismatchError`. True refuses every copy. False
                also accepts one that rounding has carried further.

        Returns:
            Nested dicts of NumPy arrays.
        """
        return nest(self._flat_params(step, member, exact))

    def model(
        self,
        step: int,
        member: int | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        exact: bool | None = None,
    ) -> Model:
        """Build one member's network, with its weights at one step.

        Args:
            step: The number of updates so far.
            member: The member's id.
            overrides: Settings to run the same weights under, such as another RoPE base.
            exact: As in `params`.

        Returns:
            A model. Call it on tokens for logits and named activations, or give it to a probe.
            It is under whatever steering is in force at that step.
        """
        member = self._records.member(member)
        history = self._history().under(overrides)
        return history.model(member, self.params(step, member, exact=exact), int(step))

    def generate(
        self, text: str, step: int, member: int | None = None, *, exact: bool | None = None
    ) -> str:
        """Let one member answer a typed input, by always taking its likeliest next token.

        Args:
            text: The input, written as in `examples`.
            step: The number of updates so far.
            member: The member's id.
            exact: As in `params`.

        Returns:
            The whole answer. Running text goes on for up to 32 tokens.

        Example:
            >>> import jaxattn
            >>> changes = {"train.steps": 20, "task.length": 4, "evaluate.examples": 32}
            >>> run = jaxattn.train("window-sum", changes, "checkpoints/sums", progress=False)
            >>> len(run.generate("3 5 6 0 =", step=20).split())
            4
        """
        from jaxattn.runs.answers import typed_answers

        return typed_answers(self, text, [step], [self._records.member(member)], exact).written[0]

    def answers(
        self, step: int, member: int | None = None, *, exact: bool | None = None
    ) -> pd.DataFrame:
        """Let one member answer each evaluation example, as `generate` does.

        Args:
            step: The number of updates so far.
            member: The member's id.
            exact: As in `params`.

        Returns:
            A row for each `example`, with what the member has `written`, its `probability` of that,
            whether it is `correct`, the example's strata, and a file's unused columns.
        """
        from jaxattn.runs.answers import evaluation_answers

        return evaluation_answers(self, step, self._records.member(member), exact)

    def export(
        self,
        step: int,
        member: int | None = None,
        *,
        path: str | os.PathLike,
        exact: bool | None = None,
        format: Format | None = None,
    ) -> Path:
        """Write one member's parameters at one step.

        Args:
            step: The number of updates so far.
            member: The member's id.
            path: A new name. One that ends in `.safetensors` or `.npz` gets that format, with
                dotted names. Any other becomes the folder of an ordinary Orbax checkpoint.
            exact: As in `params`.
            format: `orbax`, `safetensors` or `npz`, if the name does not say. `transformers` writes
                a folder with a tokenizer, from which that library computes the same logits. If no
                standard architecture can express the model, the error names the setting in the way.

        Returns:
            The path that was written.
        """
        target, chosen = export_target(path, format)
        if chosen == "transformers":
            model = self.model(step, member, exact=exact)
            write_for_transformers(target, model, self.member_task(member))
        else:
            write_params(target, chosen, self._flat_params(step, member, exact))
        return target

    def store(self, steps: Iterable[int], members: Iterable[int] | None = None) -> None:
        """Keep steps for good, so that `prune` leaves them. Missing ones are recomputed.

        Args:
            steps: The steps to keep.
            members: Whose steps to keep; by default everyone's. Their whole groups are stored.
        """
        from jaxattn.runs.pruning import keep

        keep(self._history(), self._records.steps_by_group(steps, self._records.members(members)))

    def prune(self, every: int, *, dry_run: bool = False, progress: bool = True) -> Pruned:
        """Delete most stored steps, to free disk. They are recomputed when they are asked for.

        It first trains them again, and deletes only those that come back bit for bit. Their bits
        then depend on this setup. Metrics, logs and phases stay as they are. If pruning is killed
        the run is still whole, and the same call finishes the job.

        Args:
            every: Keep the multiples of this, and a few states to recompute the other steps from.
            dry_run: Only say what it would do if every step comes back. Nothing is recomputed.
            progress: Whether to report on standard error.

        Returns:
            The counts of steps that are `kept`, `dropped`, and kept because they are `unproven`,
            the `freed_bytes`, the `most_steps` of training that recomputing a step takes, and the
            run's `environments`.
        """
        from jaxattn.runs.pruning import prune
        from jaxattn.runs.run_history import RunHistory

        # From the folder alone, since a later reader will not have the settings in memory.
        history = RunHistory(self._records, self._policy, self._history().memo)
        return prune(history, every, dry_run, progress)

    def phases(self, *, locate: bool = True, **thresholds: Any) -> list[Timeline]:
        """Find when each member guessed, followed a shortcut, and solved the task.

        Changed thresholds and unfinished members are tracked afresh. That runs the model to locate
        boundaries, unless its code is not trusted or the steps cannot be recomputed exactly here.
        The timeline's `located` says which happened.

        Args:
            locate: If false, the model is never run, and new boundaries fall on evaluation steps.
            **thresholds: Changes to the `phases` settings for this call, as in `systematic=0.95`,
                `by="depth"`, or `metric="loss", below=1.5`.

        Returns:
            A timeline for each member.
        """
        timelines = timelines_of(self._records, thresholds, self._history, locate)
        self._records.warn_of_corrections()
        warn_of_small_levels(timelines)
        return timelines

    def shortcuts(
        self, members: Iterable[int] | None = None, *, exact: bool | None = None, **thresholds: Any
    ) -> list[Shortcut]:
        """Find which simple rules each member follows, and over which steps.

        The task need not name any heuristic. The rules tried are one constant answer, the token at
        each position, copied or mapped through a table, and the commonest token. A member follows
        one if it gives the rule's answer where that is wrong. It follows several if they explain
        most of its wrong answers between them. The probe `dependence` shows what it reads.

        Args:
            members: The members to examine. By default all.
            exact: As in `params`.
            **thresholds: `heuristic`, the least agreement, and `hold`, as in `phases`.

        Returns:
            A row for each span of evaluations in which a member follows one rule.
        """
        history = self._history().under(exact=exact)
        return shortcuts_of(history, self._records.members(members), thresholds)

    def transitions(self, confidence: float = 0.95, **thresholds: Any) -> xr.Dataset:
        """Sum up the transition step over seeds, for each combination of the other swept settings.

        Args:
            confidence: The level of the interval around the median.
            **thresholds: As in `phases`.

        Returns:
            The `median` step, its interval from `low` to `high` with its `coverage`, and the counts
            of `members`, and of those that are `censored`, `diverged` or `unfinished`.
        """
        from jaxattn.analysis.seeds import median_transitions

        timelines = self.phases(**thresholds)
        warn_of_twins(self._records)
        return median_transitions(timelines, confidence)

    def aligned(
        self,
        offsets: Sequence[int] = range(-500, 501, 10),
        results: xr.Dataset | None = None,
        **thresholds: Any,
    ) -> xr.Dataset:
        """Shift each member's curves so that its transition step is at 0.

        Args:
            offsets: The steps before and after the transition at which to give the curves.
            results: A dataset over member and step, such as `replay` gives. By default `metrics`.
            **thresholds: As in `phases`.

        Returns:
            The same results, over `offset` in place of `step`.
        """
        import xarray as xr

        from jaxattn.analysis.seeds import align

        results = self.metrics if results is None else results
        if not isinstance(results, xr.Dataset) or not {"member", "step"} <= set(results.dims):
            raise InputError("results must be a dataset over member and step, as `replay` gives.")
        timelines = self.phases(**thresholds)
        members = map(self._records.member, results.member.values)
        return align(results, [timelines[member].transition_step for member in members], offsets)

    def replay(
        self,
        probe: Probe | str | Mapping[str, Any] | Sequence[Probe | str | Mapping[str, Any]],
        steps: Iterable[int] | None = None,
        members: Iterable[int] | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        exact: bool | None = None,
        progress: bool = False,
    ) -> xr.Dataset:
        """Apply a probe to the stored weights, whether or not training recorded it.

        Args:
            probe: A `Probe`, a name, settings such as `{"name": "scores", "examples": 64}`, or a
                list of these.
            steps: The steps to measure. By default they are those of `metrics`.
            members: The members to measure. By default all.
            overrides: Settings to run the same weights under, such as longer examples or a mask.
            exact: As in `params`.
            progress: Whether to report on standard error.

        Returns:
            A dataset like `metrics`, over member, step and the probes' own axes. If any step is a
            copy, the coordinate `copy_distance` says how far each is from training's weights.

        Example:
            >>> import jaxattn
            >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
            >>> changes = {"train.steps": 20, "evaluate.examples": 32}
            >>> run = jaxattn.train(settings, changes, "checkpoints/replayed", progress=False)
            >>> run.replay("previous_token", steps=[3, 17]).previous_token.sizes
            Frozen({'member': 1, 'step': 2, 'layer': 1, 'head': 2})
        """
        from jaxattn.runs.measure import measure, read_probes

        probes = read_probes(probe)
        chosen = self._records.members(members)
        history = self._history().under(overrides, exact)
        results = measure(history, probes, steps, chosen, progress)
        history.warn_of_unused_overrides(chosen, probes)
        names = [getattr(history.group(one).config.task, "level_names", {}) for one in chosen]
        if names.count(names[0]) == len(names):
            results = with_level_names(results, names[0])
        return self._marked(results)

    def fork(
        self,
        step: Point | Iterable[Point],
        overrides: Changes = None,
        *,
        out: str | os.PathLike,
        arms: Mapping[str, Changes] | None = None,
        repeats: int | None = None,
        members: Iterable[int] | None = None,
        exact: bool | None = None,
        progress: bool = True,
        tensorboard: bool = False,
        wandb: bool = False,
        shard: str | None = None,
    ) -> Run:
        """Train on from one step in a new folder, under changed settings.

        The optimiser's state is carried over, unless the kind of optimiser changes. Steps keep
        their numbers. The same call again resumes the fork.

        Args:
            step: The step to start from. Text such as `heuristic_end+20` counts from a boundary of
                each parent's phases. A dict or a function gives the step for a parent member's id.
                A list forks at each of its items.
            overrides: The settings to change, in every arm. A sweep gives each parent several
                children. To train past the end of a decaying learning rate, give
                `train.decay_steps` too.
            out: The new run's folder.
            arms: Further changes by name, each of which continues every parent. The arm `control`
                is added. Changes may be a function of the parent member's id. In place of a list of
                heads, `{"probe": "patch"}` takes each parent's top head by that probe, and with
                `"placebo": True` the weakest head of its layer. The key `graft` takes `heads` or
                `weights` from another `step` or `member`.
            repeats: Train each arm this many times, on fresh batches.
            members: The members to continue. By default all.
            exact: As in `params`.
            progress: Whether to report on standard error.
            tensorboard: Whether to log each member under `<out>/tensorboard`.
            wandb: Whether to log each member as a run of Weights & Biases.
            shard: As in `jaxattn.train`.

        Returns:
            The new run. If it began from a copy of the state, its datasets have the attribute
            `origin_distance`.

        Example:
            >>> import jaxattn
            >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
            >>> changes = {"train.steps": 20, "evaluate.examples": 32}
            >>> run = jaxattn.train(settings, changes, "checkpoints/parent", progress=False)
            >>> arms = {"slower": {"train.learning_rate": 1e-4}}
            >>> fork = run.fork(12, arms=arms, out="checkpoints/child", progress=False)
            >>> fork.steps, fork.members
            (range(12, 21), [{'parent': 0, 'arm': 'control'}, {'parent': 0, 'arm': 'slower'}])
        """
        from jaxattn.runs.execute import execute
        from jaxattn.runs.forking.branches import branches_of

        history = self._history().under(exact=exact)
        parents = self._records.members(members)
        branches = branches_of(history, parents, step, overrides, arms, repeats)
        plan = self._plan_fork(branches, RunFolder(out), exact, Shard.read(shard))
        execute(plan, progress, tensorboard, wandb)
        return open_planned(plan)

    def submit_fork(
        self,
        step: Point | Iterable[Point],
        overrides: Changes = None,
        *,
        out: str | os.PathLike,
        arms: Mapping[str, Changes] | None = None,
        repeats: int | None = None,
        members: Iterable[int] | None = None,
        exact: bool | None = None,
        slurm: Mapping[str, Any] | None = None,
        tensorboard: bool = False,
        wandb: bool = False,
    ) -> Submission:
        """Queue what `fork` would train as a Slurm array job, and return at once.

        Steps and heads are chosen here, so that all jobs agree on them.

        Args:
            step: As in `fork`.
            overrides: As in `fork`.
            out: The new run's folder, on a disk that the nodes share, as this run's must be.
            arms: As in `fork`.
            repeats: As in `fork`.
            members: As in `fork`.
            exact: As in `params`.
            slurm: Options for Slurm, as in `jaxattn.submit`.
            tensorboard: Whether the jobs also write logs for TensorBoard.
            wandb: Whether they log each member as a run of Weights & Biases.

        Returns:
            What `jaxattn.submit` returns.
        """
        from jaxattn.runs.forking.branches import branches_of
        from jaxattn.runs.forking.plan import plan_fork
        from jaxattn.runs.submit import queue, require_slurm
        from jaxattn.training.plans.slurm_options import read_slurm_options

        options = read_slurm_options(slurm)
        require_slurm()
        history = self._history().under(exact=exact)
        parents = self._records.members(members)
        branches = branches_of(history, parents, step, overrides, arms, repeats)
        planned = plan_fork(history, branches, RunFolder(out), with_states=False)
        make_plan = partial(self._plan_fork, branches, planned.folder, exact)
        return queue(planned, make_plan, options, tensorboard, wandb)

    def _plan_fork(
        self, branches: Sequence[Branch], folder: RunFolder, exact: bool | None, shard: Shard
    ) -> Plan:
        from jaxattn.runs.forking.plan import plan_fork

        return plan_fork(self._history().under(exact=exact), branches, folder, shard)

    def compare(
        self,
        result: str | xr.DataArray | None = None,
        *,
        step: int | None = None,
        control: str | Mapping[str, Any] = CONTROL,
        members: Iterable[int] | None = None,
        confidence: float = 0.95,
        **thresholds: Any,
    ) -> xr.Dataset:
        """Compare each arm with its own parent's control, or a sweep's members by their seeds.

        Args:
            result: The name of a recorded result, or an array over `member` such as one from
                `replay`. By default the transition step is compared.
            step: The step at which to take the result. By default the last that all members have.
            control: The name of the arm to compare with. For a sweep, the settings of its control,
                as in `{"train.steering.0.strength": 0}`.
            members: The members to compare, with their controls. By default all.
            confidence: The level of the intervals.
            **thresholds: As in `phases`.

        Returns:
            Over `arm`, and `fork_step` if there are several: the mean `delay` in steps, or the
            result's `difference`, its interval from `low` to `high`, the `verdict` that this
            supports, the number of independent `pairs`, and how many of those are `censored`. With
            repeats, it also has `decided_share` and `outcome_share`, each with its interval. The
            attribute `about` says what the pairs are.

        Example:
            >>> import jaxattn
            >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
            >>> changes = {"train.steps": 20, "evaluate.examples": 32}
            >>> run = jaxattn.train(settings, changes, "checkpoints/parent", progress=False)
            >>> arms = {"halted": {"train.learning_rate": 0}}
            >>> fork = run.fork(2, arms=arms, repeats=3, out="checkpoints/arms", progress=False)
            >>> fork.compare("loss").verdict.values.tolist()
            ['same', 'higher']
        """
        from jaxattn.runs.comparing import compare_run

        timelines = self.phases(**thresholds)
        chosen = [timelines[member] for member in self._records.members(members)]
        return compare_run(self, chosen, result, step, control, confidence)

    def batch(self, step: int, member: int | None = None) -> Example:
        """Return the examples that `member` trained on in the update that led to `step`."""
        from jaxattn.runs.attribution.examples import batch_at
        from jaxattn.runtime.workers import worker_devices

        member = self._records.member(member)
        group, _ = self._records.manifest.place(member)
        (step,) = self._records.steps([step], [group])
        if step == self._records.manifest.first_step(group):
            raise InputError(f"No update of this run led to step {step}. Ask for a later one.")
        return batch_at(self._history(), member, step, worker_devices()[0])[1]

    def attribute(
        self,
        start: int,
        stop: int,
        member: int | None = None,
        *,
        target: str | Measure | None = None,
        where: Mapping[str, Any] | None = None,
        exact: bool | None = None,
        progress: bool = False,
    ) -> xr.Dataset:
        """Find how each training example in a window of steps moved a target at its end.

        The target is differentiated back through every update, and the result is checked against
        16 real retrainings. It says what a little more weight on an example would have done in
        this window of this run. It is no advice on a curriculum.

        Args:
            start: The window has the updates after this step.
            stop: The step at which it ends, and the target is measured.
            member: The member's id.
            target: A mean over up to 1,024 evaluation examples: the `loss`, the `hard_loss` on
                those that no shortcut gets right, or the `error`, which is the probability that is
                not on the right answer. By default it is `error` for a table, and else `hard_loss`.
                Or give a function from the model, the task and the examples to one number, which
                JAX can differentiate.
            where: Count only the evaluation examples at these levels, as in `{"depth": 3}`.
            exact: As in `params`.
            progress: Whether to report on standard error.

        Returns:
            Over `row`, each example's `influence`: the target's change for more weight on it. So
            for a loss, an example with a positive one did harm. Rows are those of a table, from 0,
            or else count the window's examples. They come with their `text` and other columns.
            `influence_by_<stratum>` and `influence_by_shortcut` are sums. The check is
            `retraining_correlation`, beside `gradient_product_correlation`. If it fails, every
            influence is NaN, and the attributes `withheld` and `shorter_window` say why, and which
            window holds.

        Example:
            >>> import jaxattn
            >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
            >>> changes = {"train.steps": 20, "evaluate.examples": 32}
            >>> run = jaxattn.train(settings, changes, "checkpoints/parent", progress=False)
            >>> found = run.attribute(10, 20)
            >>> found.influence.sizes["row"], bool(found.retraining_correlation > 0.9)
            (640, True)
        """
        from jaxattn.runs.attribution.attribute import Attribution

        history = self._history().under(exact=exact)
        member = self._records.member(member)
        results = Attribution(history, member, target, where or {}, progress).results(start, stop)
        if "withheld" in results.attrs:
            warnings.warn(results.withheld, stacklevel=2)
        return results

    def explain(
        self,
        members: Iterable[int] | None = None,
        *,
        out: str | os.PathLike | None = None,
        progress: bool = True,
    ) -> Explanation:
        """Say which shortcut each model took, when it learnt the rule, and what caused that.

        It finds the heads that carry the answer, freezes them in forks beside a placebo, and asks
        which kinds of training example moved the model. Members that differ only in their seeds
        are summed up together. Repeating the call reuses the forks and the results.

        Args:
            members: The members to explain. By default all, if there are at most 32.
            out: The folder for the forks and the results. By default it is `explanation` in the
                run's folder, where the report finds it.
            progress: Whether to report on standard error.

        Returns:
            A list with an `Account` for each member, which prints as plain sentences.

        Example:
            >>> import jaxattn
            >>> settings = {"task": {"name": "index", "length": 4}, "model": {"layers": 1}}
            >>> changes = {"train.steps": 2, "train.learning_rate": 1e-6}
            >>> run = jaxattn.train(settings, changes, "checkpoints/explained", progress=False)
            >>> (account,) = run.explain(progress=False)
            >>> account.heads, account.gaps["transition"]
            ([], 'It had not learnt the rule by step 2.')
        """
        from jaxattn.runs.explaining.of_run import explain_run
        from jaxattn.runs.explaining.stored import FOLDER

        return explain_run(self, members, local_path(out or self.path / FOLDER), progress)

    def _marked(self, results: xr.Dataset) -> xr.Dataset:
        """Say why there is no entropy, and if a member was forked from a copy of a state."""
        if "swappable_attention" in results and "entropy" not in results:
            results = results.assign_attrs(left_out=NO_ENTROPY)
        distances = []
        for member in results.member.values:
            origin = self._records.manifest.members[member].origin
            if origin and origin.distance is not None:
                distances.append(origin.distance)
        return results.assign_attrs(origin_distance=max(distances)) if distances else results

    def _with_level_names(self, metrics: xr.Dataset) -> xr.Dataset:
        sets = {member.examples for member in self._records.manifest.members}
        if len(sets) > 1 or not metrics.data_vars:
            return metrics
        return with_level_names(metrics, self._records.examples(0).level_names)

    def _flat_params(self, step: int, member: int | None, exact: bool | None) -> dict[str, Any]:
        member = self._records.member(member)
        group, index = self._records.manifest.place(member)
        steps = self._records.steps([step], [group])
        stored, _ = self._folder.group(group).sources(steps)
        if stored:  # This needs neither JAX nor the user's code.
            block, _ = stored[0]
            table = block.params(steps, [index])
            return {name: array[0, 0, ...].copy() for name, array in table.values.items()}
        from jaxattn.runtime.workers import worker_devices

        history = self._history().under(exact=exact)
        (snapshots,) = history.weights({member: steps}, worker_devices()[0])
        return {name: array[0, ...].copy() for name, array in snapshots.params.items()}

    def _history(self) -> RunHistory:
        from jaxattn.runs.run_history import RunHistory
        from jaxattn.runtime.compiling import Memo

        records = self._records
        self._memo = self._memo or Memo()
        if self._live is None:
            self._live = RunHistory(records, self._policy, self._memo, self._configs)
        return self._live

    def _recorded(self, name: str, table_of: Callable[[int], Table]) -> xr.Dataset:
        groups = range(len(self._records.manifest.groups))
        blocks = [block.stamp() for group in groups for block in self._folder.group(group).blocks()]
        blocks += [(file, 0, file.stat().st_mtime_ns) for file in self.path.glob("sets/added-*")]
        if name not in self._datasets or self._datasets[name][0] != blocks:
            self._datasets[name] = (blocks, self._marked(self._records.dataset(table_of)))
        return self._datasets[name][1].copy(deep=True)
