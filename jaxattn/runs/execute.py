"""Carrying out a plan. Nothing is written until every check has passed."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxattn.errors import Interrupted, MismatchError, StorageError
from jaxattn.runs.caveats import warn_of_twins
from jaxattn.runs.prepare import Estimate, Prepared, prepare
from jaxattn.runs.records import Records
from jaxattn.runs.run_history import RunHistory
from jaxattn.runs.set_results import add_missing_results
from jaxattn.runs.tracking import track
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, stop_on_signals, worker_devices
from jaxattn.settings import CodePolicy
from jaxattn.store import Contents, Manifest, busy, describe_environment, writing
from jaxattn.training.loggers import Logbook, TensorBoard, WeightsAndBiases
from jaxattn.training.loop import train_blocks
from jaxattn.training.plans.hosts import together
from jaxattn.training.plans.plan import Plan
from jaxattn.training.sets.judged import further_sets

if TYPE_CHECKING:
    from jaxattn.analysis.timeline import Timeline
    from jaxattn.training.group import Group


def execute(plan: Plan, progress: bool, tensorboard: bool = False, wandb: bool = False) -> Estimate:
    """Prepare the plan, train its unfinished groups, and find each member's phases."""
    path = plan.folder.path
    reporter = Reporter(progress)
    logbooks = []
    if tensorboard:
        logbooks.append(Logbook(TensorBoard(plan.folder)))
    if wandb:
        logbooks.append(Logbook(WeightsAndBiases(plan.folder)))
    if plan.stored or plan.lacks_manifest:
        with writing(path, plan.shard):
            pass  # Refuses a second writer before it spends time compiling.
    prepared = prepare(plan, progress)
    history = RunHistory(Records(plan.folder, plan.manifest), CodePolicy(), plan.memo, plan.configs)
    with writing(path, plan.shard, partial(_describe, plan, prepared)), stop_on_signals() as stop:
        try:
            with together(path, stop):
                _train(plan, prepared, stop, reporter, logbooks)
                members = [member for group in plan.own for member in group.members]
                store_timelines(history, members, stop, reporter)
        finally:
            for logbook in logbooks:
                logbook.close(wait=not stop.is_set())
    if stop.is_set():
        raise Interrupted(f"Stopped and saved in {path}. Repeat the command to resume.")
    warn_of_twins(history.records)
    return prepared.estimate


def _train(
    plan: Plan,
    prepared: Prepared,
    stop: threading.Event,
    reporter: Reporter,
    logbooks: list[Logbook],
) -> None:
    def log(group: Group, is_last: bool = False) -> None:
        for logbook in logbooks:
            logbook.follow(group, is_last)

    def write(group: Group, block: Contents) -> None:
        group.folder.write(block)
        log(group)

    def train(group: Group, device: Any) -> None:
        pending: list[Future] = []  # At most one block waits for the writer, so memory stays flat.
        own = prepared.examples[group.examples_index]
        further = further_sets(group, own, prepared.sets[group.examples_index])
        for block in train_blocks(group, device, own.as_batch(), further, stop, on_steps):
            if pending:
                pending.pop().result()
            pending.append(writer.submit(write, group, block))
        if pending:
            pending.pop().result()
        log(group, is_last=True)

    for group in plan.own:
        if not group.gaps():
            log(group, is_last=True)
    total = sum(
        len(group.members) * (last - max(first - 1, group.first_step))
        for group in plan.unfinished
        for first, last in group.gaps()
    )
    # One writer thread: Orbax does not expect saves to overlap.
    with ThreadPoolExecutor(1) as writer, reporter.bar("Training", total) as on_steps:
        in_parallel(train, plan.unfinished, worker_devices()[: prepared.groups_at_once], stop)


def store_timelines(
    history: RunHistory, members: Sequence[int], stop: threading.Event, reporter: Reporter
) -> None:
    """Track and store the timeline of each of these members that lacks a sound one."""
    records = history.records
    missing = [member for member in members if records.stored_timeline(member) is None]

    def store(timeline: Timeline) -> None:
        records.store_timeline(timeline)
        advance(1)

    def add_results(number: int, device: Any) -> None:
        with suppress(MismatchError):  # The timeline then says what was not tested.
            add_missing_results(history, number, device)

    rules = {member: records.rules(member) for member in missing}
    located = {member for member in missing if history.config(member).evaluate.locate}
    with reporter.bar("Locating phases", 0 if stop.is_set() else len(missing)) as advance:
        if not stop.is_set():
            in_parallel(add_results, list(records.by_group(missing)))
        track(records, rules, history, located, store, stop)


def _describe(plan: Plan, prepared: Prepared, is_alone: bool) -> None:
    """Write the manifest and the examples, unless another shard has just done so."""
    folder = plan.folder
    manifest = plan.manifest
    found = plan.folder.existing_manifest()
    if found and _layout(found) == _layout(manifest):
        manifest = manifest.model_copy(update={"id": found.id, "environments": found.environments})
    elif not is_alone:
        raise busy(folder.path)
    elif found != plan.stored:
        raise StorageError(f"Another process has just written to {folder.path}. Try again.")
    here = describe_environment(worker_devices()[0].device_kind)
    if (plan.unfinished or plan.lacks_manifest) and here not in manifest.environments:
        manifest = manifest.model_copy(update={"environments": [*manifest.environments, here]})
    if is_alone:
        begun = {
            member for group in plan.groups if group.folder.blocks() for member in group.members
        }
        everyone = range(max(len(plan.configs), len(found.members) if found else 0))
        # Without a manifest, nothing says which release or thresholds made the timelines.
        folder.remove_derived(m for m in everyone if plan.lacks_manifest or m not in begun)
    folder.write_manifest(manifest)
    for data in plan.data:
        folder.write_data(data)
    sources = {member.examples: member.examples_source for member in manifest.members}
    for index in prepared.examples.keys() - plan.stored_sets:
        prepared.examples[index].write(folder.examples_path(index), sources[index])
    of_index = {member.examples: member for member in manifest.members}
    for index, sets in prepared.sets.items():
        stored = folder.read_sets(index, of_index[index].sets_source) or []
        if [examples.key for examples in stored] != [examples.key for examples in sets]:
            folder.write_sets(index, of_index[index].sets_source, sets)


def _layout(manifest: Manifest) -> dict[str, Any]:
    return manifest.model_dump(mode="json", include={"members", "groups"})
