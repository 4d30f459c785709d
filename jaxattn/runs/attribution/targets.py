"""The number whose causes are sought."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.errors import InputError, suggest
from jaxattn.examples import Example
from jaxattn.heuristics import are_hard
from jaxattn.model import Model
from jaxattn.runs.run_history import RunHistory
from jaxattn.store import Arrays
from jaxattn.tasks import Dataset, Task
from jaxattn.tasks.losses import example_losses
from jaxattn.training.config import Config
from jaxattn.training.influence import Target

Measure = Callable[[Model, Task, Example], Any]
_NAMES = ("loss", "hard_loss", "error")
_MOST_EXAMPLES = 1024


def usual_target(task: Task) -> str:
    """A file's held-out labels may be wrong too, and those would rule an unbounded loss."""
    return "error" if isinstance(task, Dataset) else "hard_loss"


def target_examples(
    history: RunHistory, member: int, target: str | Measure, where: Mapping[str, Any], device: Any
) -> Example:
    """The evaluation examples that count."""
    if not callable(target) and target not in _NAMES:
        raise InputError(f"There is no target {target!r}. {suggest(str(target), _NAMES)}")
    examples = history.examples(member, device)
    counts = are_hard(examples) if target == "hard_loss" else np.ones(len(examples), bool)
    level_names = history.records.examples(member).level_names
    for stratum, level in where.items():
        if stratum not in examples.strata:
            raise InputError(
                f"The task has no stratum '{stratum}'. {suggest(stratum, examples.strata)}"
            )
        levels = _as_words(examples.strata[stratum], level_names.get(stratum))
        if str(level) not in levels:
            raise InputError(
                f"No example has {stratum}={level}. {suggest(str(level), set(levels))}"
            )
        counts = counts & (levels == str(level))
    if not counts.any():
        raise InputError(
            "No evaluation example counts toward this target. Use loss, on all levels."
        )
    return examples[np.flatnonzero(counts)[:_MOST_EXAMPLES]]


def _as_words(levels: np.ndarray, names: list[str] | None) -> np.ndarray:
    return np.array(names)[levels] if names else levels.astype(str)


def compiled_target(
    history: RunHistory, member: int, target: str | Measure, examples: Example, device: Any
) -> Target:
    programs = history.group(member, device).programs
    job: Any = target
    measure: Any = target
    if not callable(target):
        job, measure = (
            ("mean error", _mean_error) if target == "error" else ("mean loss", _mean_loss)
        )

    def value(config: Config, params: Arrays, step: Any, examples: Example) -> Any:
        model = programs.model(config, params, step)
        found = measure(model, config.task, examples)
        if getattr(found, "shape", None) != () or found.dtype.kind != "f":
            raise InputError("The target must give one real number, such as a mean loss.")
        return found

    function = jax.value_and_grad(value, argnums=1)
    program = programs.for_one_member(job, function, programs.param_shapes, np.int32(0), examples)
    numbers, examples = program.placed(device, (history.config(member).numbers(), examples))
    return lambda params, step: program(device, numbers, params, np.int32(step), examples)


def _mean_loss(model: Model, task: Task, examples: Example) -> Float[Array, ""]:
    return _losses(model, task, examples).mean()


def _mean_error(model: Model, task: Task, examples: Example) -> Float[Array, ""]:
    """Under cross-entropy, the probability that is not on the right answer."""
    return -jnp.expm1(-_losses(model, task, examples)).mean()


def _losses(model: Model, task: Task, examples: Example) -> Float[Array, " example"]:
    @jax.checkpoint  # So that the gradient keeps no activations from batch to batch.
    def losses(batch: Example) -> Float[Array, " batch"]:
        answers = batch.answer.shape[1]
        return example_losses(task, model(batch, last=answers).logits[:, -answers:], batch)

    return examples.in_batches(losses)
