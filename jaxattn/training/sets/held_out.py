"""Drawing a task's evaluation set, and comparing it with the one that a run stored."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxattn.analysis.shallow import ShallowModel
from jaxattn.errors import ChangedCodeError, InputError
from jaxattn.examples import Example
from jaxattn.heuristics import ABSTAIN, SHALLOW, at_every_answer
from jaxattn.model import Transformer
from jaxattn.runtime.compiling import Compiled, pinned_numerics
from jaxattn.store import EvaluationSet
from jaxattn.store.evaluation_sets import MOST_CATEGORIES
from jaxattn.tasks import Task
from jaxattn.tasks.checks import check_examples, check_strategies, holds_answers, strategies_of
from jaxattn.tasks.feeding import is_next_token_task
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training.programs import Programs
from jaxattn.training.sets.guesses import guesses_of
from jaxattn.training.step.batches import TRAIN, evaluation_batch, stream_key

_TRAINING_EXAMPLES = 16_384
_TRAINING_TOKENS = 2**20
_SOLVED = 0.98
_LOPSIDED = 0.6  # From this share on, the commonest answer is itself a shortcut.
_STANDARD_ERRORS = 3
_EXAMPLES_PER_CATEGORY = 4
_LONGEST_CATEGORY = 80


def draw_examples(programs: Programs, device: Any) -> EvaluationSet:
    def draw() -> EvaluationSet:
        task = programs.config.task
        batch = draw_batch(programs, device, turn=0)
        check_examples(task, batch)
        examples = as_set(task, batch, text=describe_each(task, batch), **_facts(programs, batch))
        require_no_leak(programs, examples)
        if programs.fits_shallow:
            _, sentence = shallow_model(programs, device)
            examples = replace(with_shallow(programs, examples, device), shallow=sentence)
        return examples

    return programs.once("evaluation set", draw)


def draw_unseen(programs: Programs, device: Any, **facts: Any) -> EvaluationSet:
    """The evaluation examples of a task that was not trained on. No shallow model is fitted."""
    batch = draw_batch(programs, device, turn=0)
    check_examples(programs.config.task, batch)
    return as_set(programs.config.task, batch, **facts)


def describe_each(task: Task, batch: Example) -> list[str]:
    arrays, structure = jax.tree.flatten(batch)  # Once, and not for each example.
    each = (jax.tree.unflatten(structure, rows) for rows in zip(*arrays, strict=True))
    return [task.describe(example) for example in each]


def draw_batch(programs: Programs, device: Any, turn: int) -> Example:
    """The evaluation examples at turn 0, and at each later turn as many others."""
    config = programs.config
    if isinstance(config.task, FiniteTask):
        return evaluation_batch(config, turn)

    def make() -> Compiled:
        def draw(turn: Any) -> Example:
            return evaluation_batch(config, turn)

        return Compiled(draw, np.int32(0), name=programs.name_of("draw"))

    return jax.device_get(programs.once("draw", make)(device, np.int32(turn)))


def training_sample(programs: Programs, device: Any) -> Example:
    """Examples like those that are trained on, for simple models to be fitted or tried on."""
    task = programs.config.task
    size = max(1, min(_TRAINING_EXAMPLES, _TRAINING_TOKENS // programs.signature.token_shape[0]))

    def draw() -> Example:
        if isinstance(task, FiniteTask):
            return task.subset(size, held_out=False)
        return jax.device_get(Compiled(lambda: task.batch(stream_key(TRAIN, 0), size))(device))

    return programs.once("training sample", draw)


def as_set(task: Task, batch: Example, **facts: Any) -> EvaluationSet:
    """The batch with what judging needs to know of its task, so as to do without it."""
    guessing = np.mean(float(len(task.outputs)) ** -np.asarray(batch.mask).sum(axis=1))
    usual = "token_accuracy" if is_next_token_task(task, batch) else "accuracy"
    known: dict[str, Any] = {
        "text": [""] * len(batch),
        "chance": float(guessing if task.chance is None else task.chance),
        "metric": task.phase_metric or usual,
        "level_names": task.level_names if isinstance(task, FiniteTask) else {},
    }
    return EvaluationSet(**vars(batch), **known | facts)


def _facts(programs: Programs, batch: Example) -> dict[str, Any]:
    task = programs.config.task
    facts: dict[str, Any] = {"baselines": task.baseline_results(batch)}
    if programs.has_strategies:
        with pinned_numerics():
            strategies = jax.device_get(jax.jit(lambda x: strategies_of(task, x))(batch))
        check_strategies(task, batch, strategies)
        facts["ideal_strategy"] = task.ideal_strategy
        facts["baselines"] = _with_strategies(facts["baselines"], batch, strategies)
    if isinstance(task, FiniteTask):
        facts["counts"] = {
            "training": task.count(False),
            "held_out": task.count(True),
            "overlap": task.overlap(),
        }
        facts["about"] = task.describe_data()
        facts["categories"] = _categories(task, batch, programs.config.evaluate.seed)
    return facts


def _categories(task: FiniteTask, batch: Example, seed: int) -> dict[str, list[str]]:
    """The columns by which the evaluation examples fall into a few kinds, unless by numbers."""
    places = task.places(len(batch), held_out=True, seed=seed)
    most = min(MOST_CATEGORIES, len(batch) // _EXAMPLES_PER_CATEGORY)
    categories = {}
    for name, cells in task.columns_of(places, held_out=True).items():
        is_other = name not in batch.strata and 1 < len(set(cells)) <= most
        if is_other or name in task.level_names:
            categories[name] = [cell[:_LONGEST_CATEGORY] for cell in cells]
    return categories


def _with_strategies(
    baselines: dict[str, dict[str, float]], batch: Example, strategies: dict[str, np.ndarray]
) -> dict[str, dict[str, float]]:
    """Each strategy's own loss and accuracy stand beside the model's."""
    names = ("loss", "token_accuracy", "accuracy")
    found = baselines | {name: dict(baselines.get(name, {})) for name in names}
    mask = np.asarray(batch.mask)
    answer = np.where(mask, batch.answer, 0)
    for name, probabilities in strategies.items():
        of_answer = np.take_along_axis(probabilities, answer[..., None], axis=-1)[..., 0]
        losses = -np.log(np.maximum(of_answer, 1e-6))
        is_right = probabilities.argmax(axis=-1) == answer
        found["loss"][name] = float(losses.mean(axis=1, where=mask).mean())
        found["token_accuracy"][name] = float(is_right.mean(where=mask))
        found["accuracy"][name] = float(at_every_answer(is_right, mask).mean())
    return found


def shallow_model(programs: Programs, device: Any) -> tuple[ShallowModel | None, str]:
    """The model, unless it is no shortcut, and a sentence on what it does."""

    def fit() -> tuple[ShallowModel | None, str]:
        task = programs.config.task
        trained = training_sample(programs, device)
        kept = max(1, len(trained) - min(len(trained) // 8, 1024))
        model = ShallowModel(trained[:kept], task.vocabulary, len(task.outputs))
        unseen = trained[kept:] if kept < len(trained) else trained
        held_out = draw_batch(programs, device, turn=0)
        is_by_token = as_set(task, held_out).metric == "token_accuracy"

        def accuracy_of(guess: np.ndarray, batch: Example) -> float:
            is_right = guess == batch.answer
            if is_by_token:
                return float(is_right.mean(where=batch.mask))
            return float(at_every_answer(is_right, batch.mask).mean())

        accuracy = accuracy_of(guesses_of(model.answers, task, unseen), unseen)
        on_held_out = accuracy_of(guesses_of(model.answers, task, held_out), held_out)
        if model.training_accuracy == 1 and min(accuracy, on_held_out) >= _SOLVED:
            return None, (
                f"The task is shallow: a linear model that reads {model.describe()} gets "
                f"{on_held_out:.1%} right. So all examples decide."
            )
        commonest = int(np.bincount(trained.answer[trained.mask]).argmax())
        constant = accuracy_of(np.full(unseen.answer.shape, commonest), unseen)
        count = np.asarray(unseen.mask).sum() if is_by_token else len(unseen)
        error = np.sqrt(max(accuracy * (1 - accuracy), 1e-3) / count)
        if accuracy <= constant + _STANDARD_ERRORS * error:
            if constant < _LOPSIDED:
                return None, "A linear model of the tokens finds no shortcut."
            return model, (
                f"The shortcut {SHALLOW} is a linear model. It does no better than always "
                f"answering {task.outputs[commonest]}, which is {constant:.0%} right."
            )
        return model, (
            f"The shortcut {SHALLOW} is a linear model that reads {model.describe()}. It is "
            f"{accuracy:.0%} right on examples like the training ones."
        )

    return programs.once(SHALLOW, fit)


def with_shallow(trained: Programs, examples: EvaluationSet, device: Any) -> EvaluationSet:
    """Add the guesses of the shallow model of the `trained` task. Without one, it abstains."""
    if not trained.fits_shallow:
        return examples
    model, _ = shallow_model(trained, device)
    guesses = np.full(examples.answer.shape, ABSTAIN, np.int32)
    if model:
        guesses = guesses_of(model.answers, trained.config.task, examples.as_batch())
    return replace(examples, heuristics=examples.heuristics | {SHALLOW: guesses})


def require_no_leak(programs: Programs, examples: EvaluationSet) -> None:
    task = programs.config.task
    model = programs.config.model
    is_encoder = isinstance(model, Transformer) and not model.causal
    if is_encoder and holds_answers(task, examples.as_batch()):
        raise InputError(
            f"model.causal=false lets a position see the next token, which in the task {task.name} "
            "is its answer. Keep the model causal, or ask for one label (task.answers=labels)."
        )


def redraw_examples(
    programs: Programs, stored: EvaluationSet, device: Any, may_gain_strata: bool = True
) -> EvaluationSet:
    """Draw the examples again, require them to be the stored ones, and add any new strata.

    Training cannot take more strata, since the blocks that are stored would lack them.
    """
    task = programs.config.task
    drawn = as_set(task, draw_batch(programs, device, turn=0))
    if not stored.is_within(drawn) or not (may_gain_strata or drawn.is_within(stored)):
        raise ChangedCodeError(
            f"Task {task.name} no longer draws this run's examples, so its code has changed. "
            "Restore it, or train in another folder."
        )
    return replace(stored, strata=drawn.strata)


def with_new_strata(programs: Programs, stored: EvaluationSet, device: Any) -> EvaluationSet:
    """A run's examples, with any strata that its task has gained since."""
    if stored.strata.keys() == programs.config.task.strata.keys():
        return stored
    return redraw_examples(programs, stored, device)
