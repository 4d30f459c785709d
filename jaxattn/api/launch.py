"""Starting, resuming and extending a run. Nothing is written until every check has passed."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
from rich.filesize import decimal

from jaxattn.analysis.caveats import has_false_outcome, warn_of_twins
from jaxattn.analysis.records import Records
from jaxattn.analysis.replay import Replayer
from jaxattn.analysis.tracker import track
from jaxattn.api.preflight import check_settings, rehearse_results
from jaxattn.api.progress import Reporter
from jaxattn.errors import InputError, Interrupted, StorageError
from jaxattn.settings.components import CodePolicy, users_classes
from jaxattn.store.blocks import State
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.store.folder import RunFolder
from jaxattn.store.locks import busy, writing
from jaxattn.store.manifest import Manifest, Origin, describe_environment
from jaxattn.store.shards import WHOLE, Shard
from jaxattn.tasks.checks import check_heuristics
from jaxattn.training import audit, budget
from jaxattn.training.cohort import Cohort
from jaxattn.training.devices import worker_devices
from jaxattn.training.family import as_examples
from jaxattn.training.loop import GroupTrainer
from jaxattn.training.planning import Wanted, extend, without_untrained
from jaxattn.training.program import Programs, stack
from jaxattn.training.tensorboard import TensorBoardLog
from jaxattn.training.workers import in_parallel, stop_on_signals


@dataclass(frozen=True)
class Estimate:
    """What a run will take. `disk_bytes` is its final size, and `memory_bytes` its peak."""

    settings: dict[str, Any]
    members: int
    groups: int
    compilations: int
    disk_bytes: int
    memory_bytes: int


@dataclass(frozen=True)
class Request:
    """The members that the user wants in a folder, and the state from which new ones begin."""

    wanted: Sequence[Wanted]
    settings: dict[str, Any]
    swept_keys: list[str]
    origin: Origin | None = None
    forked_state: Callable[[Wanted, State, Any], State] | None = None


class Launch:
    def __init__(
        self,
        request: Request,
        folder: RunFolder,
        programs: Programs,
        progress: bool,
        shard: Shard = WHOLE,
    ) -> None:
        self.request, self.folder, self.programs, self.shard = request, folder, programs, shard
        self.reporter = Reporter(progress)
        self.stored = folder.existing_manifest()
        # Groups whose blocks no manifest describes. They must prove to be of this request.
        self.unclaimed = [] if self.stored else folder.groups_with_blocks()
        if self.stored and self.stored.origin != request.origin:
            kind = "a fork" if self.stored.origin else "a run"
            raise InputError(
                f"{folder.path} holds {kind} with another origin. Repeat the command that made it, "
                "or choose another folder."
            )
        before = self.stored or Manifest(origin=request.origin)
        try:
            manifest, self.members = extend(before, request.wanted, programs)
        except InputError as refusal:
            before = without_untrained(before, list(map(folder.group, range(len(before.groups)))))
            try:
                manifest, self.members = extend(before, request.wanted, programs)
            except InputError:
                raise refusal from None
        check_settings([member.config for member in request.wanted], bool(request.origin))
        groups = [
            before.groups[at] for at in folder.groups_with_blocks() if at < len(before.groups)
        ]
        indices = {before.members[group.members[0]].examples for group in groups}
        self.stored_sets = {index for index in indices if folder.examples_path(index).exists()}
        swept_keys = list(dict.fromkeys([*before.swept_keys, *request.swept_keys]))
        self.manifest = manifest.model_copy(
            update={"settings": request.settings, "swept_keys": swept_keys}
        )
        self.cohorts = [self._cohort(index) for index in range(len(manifest.groups))]
        if self.unclaimed and self.unclaimed[-1] >= len(self.cohorts):
            raise InputError(
                f"{folder.path} has no run.json, and more members than this command asks for. "
                "Repeat the command that made it."
            )
        self.own = [cohort for index, cohort in enumerate(self.cohorts) if shard.owns(index)]
        self.unfinished = [cohort for cohort in self.own if cohort.gaps()]
        self.examples: dict[int, EvaluationSet] = {}
        self.at_once = 1

    def prepare(self) -> Estimate:
        """Check that the run fits, and compile it."""
        budget.require_room_for_weights(self.cohorts)
        budget.require_disk(self.cohorts, self.folder.nearest_existing())
        disk = budget.disk_bytes(self.cohorts)
        compilations = len({id(cohort.program) for cohort in self.cohorts})
        self.reporter.say(
            f"{self.folder.path}: members {len(self.members)}, compilations {compilations}, "
            f"disk needed {decimal(disk)}."
        )
        rehearse_results(self.manifest, self.cohorts)
        self._compile()
        memory, self.at_once = budget.plan_memory(self.unfinished, worker_devices())
        self._audit()
        sizes = len(self.members), len(self.cohorts), compilations
        return Estimate(self.manifest.settings, *sizes, disk, memory)

    def run(self, tensorboard: bool = False) -> Estimate:
        board = TensorBoardLog(self.folder.path / "tensorboard") if tensorboard else None
        if self.stored or self.unclaimed:
            with writing(self.folder.path, self.shard):
                pass  # Refuses a second writer before it spends time compiling.
        estimate = self.prepare()
        with writing(self.folder.path, self.shard, self._describe), stop_on_signals() as stop:
            self._train(stop, board)
            self._find_phases(stop)
        if stop.is_set():
            raise Interrupted(
                f"Stopped and saved in {self.folder.path}. Repeat the command to resume."
            )
        warn_of_twins(Records(self.folder, self.manifest))
        return estimate

    def _cohort(self, index: int) -> Cohort:
        group = self.manifest.groups[index]
        configs = [self.members[member].config for member in group.members]
        program = self.programs.program(self.programs.family(configs[0]), group.size)
        history = self.manifest.first_step, self.manifest.earlier_releases
        return Cohort(group.members, configs, program, self.folder.group(index), *history)

    def _examples_of(self, cohort: Cohort) -> int:
        return self.manifest.members[cohort.members[0]].examples

    def _compile(self) -> None:
        programs = dict.fromkeys(cohort.program for cohort in self.unfinished)
        sets = {
            index: cohort
            for cohort in self.cohorts
            if (index := self._examples_of(cohort)) not in self.stored_sets
            or cohort.program in programs
            or users_classes(cohort.config)
        }
        jobs: list[Callable[[Any], Any]] = [
            function.executable
            for program in programs
            for function in (
                program.advance,
                program.measurer(program.recorded_probes),
                program.initialise,
            )
        ]
        jobs += [partial(self._draw_examples, index, cohort) for index, cohort in sets.items()]
        with self.reporter.bar("Compiling", len(jobs)) as advance:
            in_parallel(lambda job, _: (job(worker_devices()[0]), advance(1)), jobs)

    def _draw_examples(self, index: int, cohort: Cohort, device: Any) -> None:
        family = cohort.program.family
        if index in self.stored_sets:
            stored = Records(self.folder, self.manifest).examples(cohort.members[0])
            is_done = all(self._examples_of(one) != index for one in self.unfinished)
            family.checked(stored, device, grown=is_done)
        self.examples[index] = family.evaluation_set(device)
        check_heuristics(cohort.config.task, as_examples(self.examples[index]))

    def _audit(self) -> None:
        """Whatever is stored must be what these settings and the user's code give today."""

        def check(cohort: Cohort, device: Any) -> None:
            examples = as_examples(self.examples[self._examples_of(cohort)])
            if self.unclaimed:
                state = self._first_state(cohort, device)
                first = cohort.program.first_stretch(
                    device, cohort.numbers, state, cohort.first_step
                )
                audit.check_origin(cohort, first.log, examples, device)
            else:
                audit.check_recorded(cohort, examples, device)
                audit.check_update(cohort, device)

        begun = [cohort for cohort in self.cohorts if cohort.folder.blocks()]
        # Every group, since a control with a strength of 0 hides an edit. A shard takes its own
        # groups, and of the others' only the furthest with each program.
        by_progress = sorted(begun, key=lambda cohort: len(cohort.folder.blocks()))
        furthest = {cohort.program: cohort for cohort in by_progress}
        chosen = {cohort.folder.path for cohort in (*self.own, *furthest.values())}
        with_own_code = [c for c in begun if c.folder.path in chosen and users_classes(c.config)]
        in_parallel(check, begun if self.unclaimed else with_own_code)
        self.programs.audited.update((cohort.folder.path, cohort.program) for cohort in self.own)

    def _describe(self, is_alone: bool) -> None:
        """Write the manifest and the examples, unless another shard has just done so."""
        found = self.folder.existing_manifest()
        if found and _layout(found) == _layout(self.manifest):
            shared = {"id": found.id, "environments": found.environments}
            self.manifest = self.manifest.model_copy(update=shared)
        elif not is_alone:
            raise busy(self.folder.path)
        elif found != self.stored:
            raise StorageError(
                f"Another process has just written to {self.folder.path}. Try again."
            )
        environment = describe_environment(worker_devices()[0].device_kind)
        if (self.unfinished or self.unclaimed) and environment not in self.manifest.environments:
            environments = [*self.manifest.environments, environment]
            self.manifest = self.manifest.model_copy(update={"environments": environments})
        if is_alone:
            begun = {m for cohort in self.cohorts if cohort.folder.blocks() for m in cohort.members}
            everyone = range(max(len(self.members), len(found.members) if found else 0))
            # Without a manifest, nothing says which release or thresholds made the timelines.
            self.folder.remove_derived(m for m in everyone if self.unclaimed or m not in begun)
        self.folder.write_manifest(self.manifest)
        sources = {member.examples: member.examples_source for member in self.manifest.members}
        for index in self.examples.keys() - self.stored_sets:
            self.examples[index].write(self.folder.examples_path(index), sources[index])

    def _first_state(self, cohort: Cohort, device: Any) -> State:
        state = cohort.program.initial_state(device, cohort.numbers)
        if (forked := self.request.forked_state) is None:
            return state
        return stack(
            [
                forked(self.members[member], jax.tree.map(itemgetter(lane), state), device)
                for lane, member in enumerate(cohort.members)
            ]
        )

    def _train(self, stop: threading.Event, board: TensorBoardLog | None) -> None:
        if board:
            for cohort in self.own:
                board.rewrite(cohort)
        total = sum(
            len(cohort.members) * (last - max(first - 1, cohort.first_step))
            for cohort in self.unfinished
            for first, last in cohort.gaps()
        )
        # One writer thread: Orbax does not expect saves to overlap.
        with ThreadPoolExecutor(1) as writer, self.reporter.bar("Training", total) as advance:

            def train(cohort: Cohort, device: Any) -> None:
                examples = as_examples(self.examples[self._examples_of(cohort)])
                on_block = board.add if board else lambda *_: None
                trainer = GroupTrainer(
                    cohort, device, examples, self._first_state, writer, stop, advance, on_block
                )
                trainer.train()

            in_parallel(train, self.unfinished, worker_devices()[: self.at_once], stop)

    def _find_phases(self, stop: threading.Event) -> None:
        records = Records(self.folder, self.manifest)
        configs = {member: wanted.config for member, wanted in enumerate(self.members)}
        replayer = Replayer(records, CodePolicy(), self.programs, configs)
        own = [member for cohort in self.own for member in cohort.members]
        stored = {member: records.stored_timeline(member) for member in own}
        members = [m for m, got in stored.items() if not got or has_false_outcome(records, got)]
        with self.reporter.bar("Locating phases", 0 if stop.is_set() else len(members)) as advance:

            def locate(member: int, device: Any) -> None:
                if not stop.is_set():
                    timeline = track(records, member, records.rules(member), replayer, device)
                    records.store_timeline(timeline)
                    advance(1)

            in_parallel(locate, members)


def _layout(manifest: Manifest) -> dict[str, Any]:
    return manifest.model_dump(mode="json", include={"members", "groups", "origin"})
