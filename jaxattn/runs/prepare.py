"""Checking that a plan fits, compiling it, and checking what is stored. Nothing is stored."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.filesize import decimal

from jaxattn.analysis.evidence import Evidence
from jaxattn.analysis.heads import NO_ENTROPY
from jaxattn.analysis.labellers import labeller_for
from jaxattn.conformance.own_code import check_own_code
from jaxattn.runs.records import Records
from jaxattn.runtime.devices import describe_devices, require_allotted_gpu, span_of
from jaxattn.runtime.machine import count_cores
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.settings import users_classes
from jaxattn.store import EvaluationSet
from jaxattn.tasks import Dataset, Task
from jaxattn.tasks.checks import check_heuristics
from jaxattn.training import code_changes
from jaxattn.training.plans import resources
from jaxattn.training.plans.disk_speed import DiskBound, disk_bound
from jaxattn.training.sets.held_out import draw_batch, draw_examples, redraw_examples
from jaxattn.training.sets.judged import compile_sets, draw_sets, further_sets
from jaxattn.training.snapshots import result_shapes

if TYPE_CHECKING:
    from jaxattn.training.group import Group
    from jaxattn.training.plans.plan import Plan

_MOST_SPELT = 40


@dataclass(frozen=True)
class Estimate:
    """What a run will take, as `estimate` finds it.

    Attributes:
        settings: The resolved settings of the whole sweep.
        members: The number of models.
        groups: The number of groups. The members of a group train under one `vmap`.
        compilations: How many times the training step is compiled.
        disk_bytes: The final size of the run folder.
        memory_bytes: The peak memory of the process.
        devices: What it trains on, as in `2 CPU cores`.
        disk_bound: If an accelerator would have to wait for the disk, for how long, and the
            `checkpoint.every` that would free it.
    """

    settings: dict[str, Any]
    members: int
    groups: int
    compilations: int
    disk_bytes: int
    memory_bytes: int
    devices: str = ""
    disk_bound: DiskBound | None = None


class Prepared(NamedTuple):
    estimate: Estimate
    examples: dict[int, EvaluationSet]  # By `Group.examples_index`.
    sets: dict[int, list[EvaluationSet]]  # Those on which phases are judged, likewise.
    groups_at_once: int


def prepare(plan: Plan, progress: bool) -> Prepared:
    """Do all that can refuse a plan, and compile it."""
    reporter = Reporter(progress)
    require_allotted_gpu()
    resources.require_room_for_weights(plan.groups)
    check_own_code(plan)
    resources.require_disk(plan.groups, plan.folder.nearest_existing())
    disk = resources.disk_bytes(plan.groups)
    compilations = len(resources.by_compilation(plan.groups))
    reporter.say(
        f"{plan.folder.path}: members {len(plan.configs)}, compilations {compilations}, "
        f"disk needed {decimal(disk)}."
    )
    if "task.data" in plan.manifest.kept_settings:
        reporter.say(
            "An earlier version stored this run, so it goes on with its own copy of the data."
        )
    origins = [member.origin for member in plan.manifest.members if member.origin]
    distances = [origin.distance for origin in origins if origin.distance is not None]
    if distances:
        reporter.say(
            "This fork begins from a copy of its parent's state, which is off by up to "
            f"{max(distances):.2g} of the weights' norm."
        )
    examples, sets = _compile_and_draw(plan, reporter)
    memory, at_once = resources.plan_memory(plan.unfinished, worker_devices())
    _check_judging(plan, examples, sets, reporter)
    _check_code_unchanged(plan, examples)
    devices = describe_devices(_in_use(plan, at_once))
    if plan.unfinished:
        reporter.say(f"Devices: {devices}.")
    bound = disk_bound(plan.unfinished, worker_devices()[:at_once], plan.folder.nearest_existing())
    if bound:
        reporter.say(bound.describe())
    estimate = Estimate(
        settings=plan.manifest.settings,
        members=len(plan.configs),
        groups=len(plan.groups),
        compilations=compilations,
        disk_bytes=disk,
        memory_bytes=memory,
        devices=devices,
        disk_bound=bound,
    )
    return Prepared(estimate, examples, sets, at_once)


def _in_use(plan: Plan, groups_at_once: int) -> list[Any]:
    """On a CPU, XLA and evaluation use further cores beside those that groups take."""
    devices = worker_devices()
    span = max(span_of(group.config.train.batch_shards) for group in plan.groups)
    return devices if devices[0].platform == "cpu" else devices[: groups_at_once * span]


def _compile_and_draw(
    plan: Plan, reporter: Reporter
) -> tuple[dict[int, EvaluationSet], dict[int, list[EvaluationSet]]]:
    """Compile what is to be trained, and meanwhile draw the evaluation sets that it needs."""
    records = Records(plan.folder, plan.manifest)
    examples = {}
    judged = {}
    in_training = {group.examples_index for group in plan.unfinished}
    compiled = list(resources.by_compilation(plan.unfinished))

    def has_current_sets(group: Group) -> bool:
        """A file that `evaluate.sets` names may have been edited."""
        if group.examples_index not in plan.stored_sets or group.config.named_sets:
            return False
        return records.judged_sets(group.members[0]) is not None

    def draw(index: int, group: Group, device: Any) -> None:
        if index in plan.stored_sets:
            stored = records.examples(group.members[0])
            may_gain = index not in in_training
            examples[index] = redraw_examples(group.programs, stored, device, may_gain)
        else:
            examples[index] = draw_examples(group.programs, device)
            check_heuristics(group.config.task, draw_batch(group.programs, device, turn=0))
        stored_sets = records.judged_sets(group.members[0]) if has_current_sets(group) else None
        judged[index] = stored_sets or draw_sets(group.programs, examples[index], device)
        for one in compiled:
            if one.examples_index == index:
                compile_sets(one, further_sets(one, examples[index], judged[index]), device)

    jobs: list[Callable[[Any], Any]] = []
    for group in compiled:
        functions = [*group.probe_programs(), group.programs.advance(group.size)]
        if not plan.manifest.members[0].origin:
            functions.append(group.programs.initialise(group.size))
        jobs += [function.working_bytes for function in functions]  # That compiles them.
    # A set is drawn unless it is stored, no group trains on, and no own code has to be checked.
    settled = plan.stored_sets - in_training
    for index, group in {group.examples_index: group for group in plan.groups}.items():
        if index not in settled or users_classes(group.config) or not has_current_sets(group):
            jobs.insert(0, partial(draw, index, group))
    # The host's cores compile for an accelerator too. With two more threads than cores, the step,
    # which takes longest, is not left to the end.
    threads = worker_devices()[:1] * (count_cores() + 2)
    with reporter.bar("Compiling", len(jobs)) as advance:
        in_parallel(lambda job, device: (job(device), advance(1)), jobs, threads)
    return examples, judged


def _check_judging(
    plan: Plan,
    examples: dict[int, EvaluationSet],
    sets: dict[int, list[EvaluationSet]],
    reporter: Reporter,
) -> None:
    """Say what the data is, and refuse now any phases that could not be judged after training."""
    kinds = {(one.phases, g.programs): g for g in plan.unfinished for one in g.configs}
    remarks = []
    for (rules, _), group in kinds.items():
        evidence = Evidence(rules.model_copy(update={"by": None}), sets[group.examples_index])
        shapes = result_shapes(group.probe_programs())
        labeller_for(evidence, shapes)
        if "swappable_attention" in shapes and "entropy" not in shapes:
            remarks.append(NO_ENTROPY)
    tasks = {group.examples_index: group.config.task for group in plan.groups}
    finite = {one.describe_data(): index for index, one in examples.items() if one.counts}
    for sentence, index in finite.items():
        if examples[index].counts["overlap"]:
            warnings.warn(sentence, stacklevel=1)
        else:
            remarks.append(sentence)
        remarks += _as_the_model_sees(tasks[index])
    for remark in dict.fromkeys(remarks):
        reporter.say(remark)


def _as_the_model_sees(task: Task) -> list[str]:
    """Two of a table's training examples, token by token."""
    if not isinstance(task, Dataset):
        return []
    batch = task.subset(2, held_out=False)
    lines = []
    for row in range(len(batch)):
        example = batch[row]
        assert example.mask is not None
        first_query = len(example.tokens) - len(example.mask) + example.mask.argmax()
        tokens = example.tokens.reshape(len(example.tokens), -1)[: first_query + 1]
        read = [",".join(task.vocabulary[part] for part in token) for token in tokens]
        answer = [task.outputs[output] for output in example.answer[example.mask]]
        lines.append(f"  It reads {_spelt(read)} and answers {_spelt(answer)}")
    return lines


def _spelt(tokens: list[str]) -> str:
    if len(tokens) > _MOST_SPELT:
        tokens = [*tokens[: _MOST_SPELT // 2], "…", *tokens[-_MOST_SPELT // 2 :]]
    return "·".join(tokens)


def _check_code_unchanged(plan: Plan, examples: dict[int, EvaluationSet]) -> None:
    """Whatever is stored must be what these settings and the user's code give today."""

    def check(group: Group, device: Any) -> None:
        batch = examples[group.examples_index].as_batch()
        if plan.lacks_manifest:
            code_changes.check_origin(group, batch, device)
        else:
            code_changes.check_recorded(group, batch, device)
            code_changes.check_update(group, device)

    begun = [group for group in plan.groups if group.folder.blocks()]
    # Every group, since a control with a strength of 0 hides an edit. A shard takes its own
    # groups, and of the others' only the furthest in each compilation.
    by_progress = sorted(begun, key=lambda group: len(group.folder.blocks()))
    chosen = {*plan.own, *resources.by_compilation(by_progress)}
    with_own_code = [group for group in begun if group in chosen and users_classes(group.config)]
    in_parallel(check, begun if plan.lacks_manifest else with_own_code)
    for group in plan.own:
        plan.memo(group.check_key, lambda: None)
