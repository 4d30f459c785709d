"""The sets on which phases are judged: drawing them, and measuring the weights alone on them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.heuristics import are_hard
from jaxattn.probes import Accuracy, Probe, Strategies
from jaxattn.probes.head_scores.swap_probe import SwapProbe
from jaxattn.runtime.compiling import Compiled
from jaxattn.store import EvaluationSet, Table
from jaxattn.store.evaluation_sets import HARD, HELD_OUT, LIKE_TRAINING
from jaxattn.tasks import Task
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training.group import Group
from jaxattn.training.plans.overrides import require_untrained_examples
from jaxattn.training.programs import Programs
from jaxattn.training.sets.held_out import (
    as_set,
    draw_batch,
    draw_examples,
    draw_unseen,
    with_shallow,
)
from jaxattn.training.snapshots import Snapshots, snapshots_in
from jaxattn.training.step.batches import FRESH, stream_key

_MOST_TURNS = 32  # Of drawing as many examples as the evaluation set has.
_MOST_REPEATS = 0.05  # A sampler that repeats itself more often has shown training all it has.


def draw_sets(programs: Programs, examples: EvaluationSet, device: Any) -> list[EvaluationSet]:
    """The run's own `examples` come first, with a shallow model's guesses if they lack them."""
    config = programs.config
    task = config.task
    held_out = replace(examples, text=[""] * len(examples))
    if programs.fits_shallow and not examples.shallow:
        held_out = replace(draw_examples(programs, device), text=held_out.text)

    if isinstance(task, FiniteTask):
        parts = task.held_out_parts(config.evaluate.examples, config.evaluate.seed)
        further = [as_set(task, batch, name=name, role="shifted") for name, batch in parts.items()]
        fresh = task.like_training(config.evaluate.examples)
        if fresh is not None:
            further.append(as_set(task, fresh, name=LIKE_TRAINING))
        role = "fresh" if task.has_random_split else "shifted"
        held_out = replace(held_out, role="pooled" if parts else role)
    elif task.trained_levels is not None:
        further = []
        held_out = replace(
            held_out,
            role="shifted",
            difficulty=task.difficulty_stratum,
            trained_levels=list(task.trained_levels),
        )
    elif config.has_own_task and type(task).sample_held_out is not Task.sample_held_out:
        further = [_like_training(programs, held_out, device)]
        held_out = replace(held_out, role="shifted")
    else:
        further = []
    further += [_named_set(programs, name, changes, device) for name, changes in config.named_sets]
    sets = [held_out, *(with_shallow(programs, one, device) for one in further)]
    sets += _more_hard_examples(programs, held_out, device)
    _require_distinct_names(sets)
    return sets


def _like_training(programs: Programs, held_out: EvaluationSet, device: Any) -> EvaluationSet:
    config = programs.config

    def draw() -> Example:
        return config.task.batch(stream_key(FRESH, config.evaluate.seed), config.evaluate.examples)

    examples = as_set(config.task, jax.device_get(Compiled(draw)(device)), name=LIKE_TRAINING)
    repeats = 1 - examples.are_distinct().mean()
    if repeats > _MOST_REPEATS and examples.tokens.shape[1:] == held_out.tokens.shape[1:]:
        return replace(examples, role="trained")
    return examples


def _named_set(
    programs: Programs, name: str, changes: dict[str, Any], device: Any
) -> EvaluationSet:
    trained = programs.config
    # Once a file is read, its examples need nothing of it.
    kept = {} if changes.keys() & set(getattr(trained.task, "reading_keys", ())) else changes
    try:
        config = trained.for_set(changes, programs.signature.lengths)
        changed = Programs.of(config, programs.once)
        changed.require_weights_of(programs)
        require_untrained_examples(trained, config)
        return draw_unseen(changed, device, name=name, role="shifted", changes=kept)
    except ValueError as error:
        raise InputError(f"evaluate.sets.{name}: {error}") from None


def _more_hard_examples(
    programs: Programs, held_out: EvaluationSet, device: Any
) -> list[EvaluationSet]:
    """Draw on, for each level that has under half the hard examples that are wanted."""
    config = programs.config
    task = config.task
    if held_out.metric != "accuracy" or held_out.role == "pooled":
        return []
    stratum = task.difficulty_stratum
    levels = list(task.strata[stratum]) if stratum else [0]

    def hard_at_each_level(examples: EvaluationSet) -> list[np.ndarray]:
        level_of = examples.strata[stratum] if stratum else 0
        return [np.flatnonzero(are_hard(examples) & (level_of == level)) for level in levels]

    wanted = min(config.evaluate.hard_count, 2 * config.evaluate.examples // len(levels))
    found = np.array([len(rows) for rows in hard_at_each_level(held_out)])
    lacking = np.where(found < wanted / 2, wanted - found, 0)
    batches = []
    for turn in range(1, _MOST_TURNS + 1):
        if not lacking.any():
            break
        batch = draw_batch(programs, device, turn)
        if not len(batch):
            break
        examples = with_shallow(programs, as_set(task, batch), device)
        each = zip(hard_at_each_level(examples), lacking, strict=True)
        chosen = [rows[:count] for rows, count in each]
        batches.append(examples.as_batch()[np.concatenate(chosen)])
        lacking -= [len(rows) for rows in chosen]
    if not sum(map(len, batches)):
        return []
    joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    return [as_set(task, joined, name=HARD, role="hard")]


def _require_distinct_names(sets: Sequence[EvaluationSet]) -> None:
    names = [examples.name for examples in sets]
    for examples in sets[1:]:
        is_reserved = examples.name in (HELD_OUT, HARD, LIKE_TRAINING)
        if examples.role == "shifted" and (is_reserved or names.count(examples.name) > 1):
            raise InputError(f"The name '{examples.name}' is taken. Give that set another.")


def probes_for(
    programs: Programs, examples: EvaluationSet, in_full: bool = True
) -> tuple[Probe, ...]:
    """`in_full`, the run's own examples get all that may decide phases: any result but a score."""
    accuracy, *others = programs.recorded_probes
    strategies = [probe for probe in others if isinstance(probe, Strategies)]
    if examples.name == HELD_OUT and in_full:
        return accuracy, *(probe for probe in others if not isinstance(probe, SwapProbe))
    if examples.name == HELD_OUT:
        return accuracy, *strategies
    if examples.role in ("hard", "rule"):
        strategies = []
    return Accuracy(per_example=True, brief=True), *strategies


def group_for(group: Group, examples: EvaluationSet) -> Group:
    """The group under a set's task settings, and without any steering that helps it."""
    if not examples.changes and not group.config.is_helped:
        return group

    def make() -> Group:
        lengths = group.programs.signature.lengths
        configs = [config.for_set(examples.changes, lengths) for config in group.configs]
        programs = Programs.of(configs[0], group.programs.once)
        return replace(group, configs=configs, programs=programs)

    return group.once(repr(examples.changes), make)


def further_sets(
    group: Group, own: EvaluationSet, sets: Sequence[EvaluationSet]
) -> Sequence[EvaluationSet]:
    """Those of the `sets` that training's results on its `own` examples do not stand for."""
    return sets[1:] if sets[0].key == own.key and not group.config.is_helped else sets


def compile_sets(group: Group, sets: Sequence[EvaluationSet], device: Any) -> None:
    """Compile what `evaluate_sets` will run, so that training does not wait for it."""
    for examples in sets:
        probes = probes_for(group.programs, examples)
        for program in group_for(group, examples).probe_programs(probes, examples.as_batch()):
            program.working_bytes(device)  # That compiles it.


def measure_set(
    group: Group,
    examples: EvaluationSet,
    snapshots: Snapshots,
    device: Any,
    probes: Sequence[Probe] | None = None,
) -> Table:
    """A row of results for each snapshot, with a member axis of one."""
    probes = probes or probes_for(group.programs, examples)
    return group_for(group, examples).apply(probes, snapshots, examples.as_batch(), device)


def evaluate_sets(group: Group, sets: Sequence[EvaluationSet], params: Table, device: Any) -> Table:
    """All members' results on each set at each step of `params`, as a block stores them."""
    if not sets or not len(params.steps):
        return Table.join([])
    snapshots = snapshots_in(params, group.members)
    tables = {}
    for examples in sets:
        rows = measure_set(group, examples, snapshots, device)
        tables[examples.key] = rows.by_step(len(group.members))
    return Table.side_by_side(tables)
