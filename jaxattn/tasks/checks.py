"""Checking a task against its contract, so that a slip is an error and not a strange curve."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.heuristics import OUTSIDE
from jaxattn.positions import Pairs
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks.contract import Task


def check_task(task: Task, examples: int = 512) -> None:
    """Check that a task keeps the contract of `Task`, without training on it.

    It draws training and evaluation examples, and checks that they depend on the key and on nothing
    else, that their shapes are right, and that tokens, answers, strata and relation labels are in
    range. It also checks that the heuristics do not solve every example, and that `loss` and
    `matches` give a value for each answer position.

    Args:
        task: An instance of the task, as in `MyTask()`.
        examples: How many examples of each kind to draw.

    Raises:
        InputError: Describing the first fault that is found.

    Example:
        >>> import jax
        >>> from jaxattn import Example, InputError, Task, check_task
        >>> class Sum(Task):
        ...     @property
        ...     def vocabulary(self):
        ...         return ["0", "1"]
        ...
        ...     def sample(self, key):
        ...         bits = jax.random.bernoulli(key, shape=(2,)).astype(int)
        ...         return Example(tokens=bits, answer=bits.sum())
        >>> try:
        ...     check_task(Sum())
        ... except InputError as error:
        ...     print(str(error).rpartition(": ")[2])
        answer 2 is outside the outputs, 0 to 1.
    """
    if not isinstance(task, Task):
        raise InputError(f"check_task needs a task, as in MyTask(), not {task!r:.80}.")
    if not isinstance(examples, int) or examples < 1:
        raise InputError(f"examples must be a whole number from 1 up, not {examples!r:.80}.")

    def draw(held_out: bool) -> Example:
        # A new function each time: tracing twice is what exposes Python's own randomness.
        sample = jax.jit(partial(task.batch, size=examples, held_out=held_out))
        return jax.device_get(sample(seeded_key(0)))

    training = draw(held_out=False)
    training_again = draw(held_out=False)
    held_out = draw(held_out=True)
    if not jax.tree.all(jax.tree.map(np.array_equal, training, training_again)):
        raise InputError(f"Task {task.name}: sample must take all its randomness from `key`.")
    check_examples(task, training, held_out=False)
    check_examples(task, held_out)
    check_heuristics(task, held_out)
    task.describe(held_out[0])
    check_strategies(task, held_out, jax.device_get(strategies_of(task, held_out)))
    logits = jnp.zeros((*training.answer.shape, len(task.outputs)))
    for method in (task.loss, task.matches):
        per_answer(method, logits, jnp.asarray(training.answer))


def per_answer(method: Callable, logits: jax.Array, answer: jax.Array) -> jax.Array:
    """Call a task's `loss` or `matches`, and refuse a result that would broadcast wrongly."""
    result = method(logits, answer)
    if jnp.shape(result) != answer.shape:
        raise InputError(
            f"A task's `{method.__name__}` must give a value for each answer position, of shape "
            f"{answer.shape}, not {jnp.shape(result)}."
        )
    return result


def check_examples(task: Task, examples: Example, held_out: bool = True) -> None:
    """Make the checks that need only a batch. Every run applies them to its evaluation set."""
    # Each check may rely on those before it, so only the first problem is looked for.
    problem = next(_example_problems(task, examples), None)
    if problem is None and held_out:
        problem = next(_strata_problems(task, examples), None)
    if problem is not None:
        raise InputError(f"Task {task.name}: {problem}.")


def strategies_of(task: Task, examples: Example) -> dict[str, jax.Array]:
    """Return the task's strategies for a batch, in the task's own order."""
    shape = (examples.answer.shape[1], len(task.outputs))

    def of_one(example: Example) -> OrderedDict:
        strategies = OrderedDict(task.strategies(example))
        for name, probabilities in strategies.items():
            if jnp.shape(jnp.atleast_2d(probabilities)) != shape:
                raise InputError(
                    f"Task {task.name}: the strategy {name} needs the axes (answer, output), here "
                    f"{shape}, and has {jnp.shape(probabilities)}."
                )
            strategies[name] = jnp.atleast_2d(probabilities).astype(jnp.float32)
        return strategies

    return jax.vmap(of_one)(examples)


def check_strategies(task: Task, examples: Example, strategies: dict[str, np.ndarray]) -> None:
    if task.ideal_strategy is not None and task.ideal_strategy not in strategies:
        raise InputError(
            f"Task {task.name}: ideal_strategy is '{task.ideal_strategy}', which is not among its "
            f"strategies {list(strategies)}."
        )
    for name, probabilities in strategies.items():
        counted = probabilities[np.asarray(examples.mask)]
        if (counted < 0).any() or not np.allclose(counted.sum(axis=-1), 1, atol=1e-3):
            raise InputError(
                f"Task {task.name}: the strategy {name} must give probabilities that add up to 1 "
                "at each answer, and not logits or counts."
            )


def check_heuristics(task: Task, examples: Example) -> None:
    """Require some examples that no heuristic gets right, since phases are judged on those."""
    # A user's table is what it is. Its phases say if too few of its examples are hard.
    if not examples.are_hard().any() and not hasattr(task, "table"):
        raise InputError(
            f"Task {task.name}: its heuristics get every example right, so no model can be told "
            "from them. Make the task harder, or drop a heuristic."
        )


def holds_answers(task: Task, batch: Example) -> bool:
    """Return whether each answer but the last is the next input, as in next-token prediction."""
    mask = np.asarray(batch.mask)
    later_answers = np.cumsum(mask[:, :0:-1], axis=1)[:, ::-1]
    is_checked = mask[:, :-1] & (later_answers > 0)
    if batch.answer.dtype.kind == "f" or not is_checked.any():
        return False

    size, length = batch.tokens.shape[:2]
    answer_length = batch.answer.shape[1]
    parts = batch.tokens.reshape(size, length, -1)
    next_inputs = parts[:, 1 - answer_length :]
    output_ids = {text: output for output, text in enumerate(task.outputs)}
    as_output = np.array([output_ids.get(text, ABSTAIN) for text in task.vocabulary])
    is_fed_back = (as_output[next_inputs] == batch.answer[:, :-1, None]).any(axis=-1)
    return bool(is_fed_back[is_checked].all())


def _example_problems(task: Task, examples: Example) -> Iterator[str]:
    tokens = examples.tokens
    answer = examples.answer
    mask = np.asarray(examples.mask)
    if tokens.dtype.kind not in "iu" or tokens.ndim not in (2, 3):
        yield "tokens must be integers of shape (length,) or (length, parts)"
    if answer.ndim != 2 or answer.shape[1] > tokens.shape[1]:
        yield "the answer must be a scalar, or a vector no longer than the tokens"
    unanswered = np.sum(~mask.any(axis=1))
    if unanswered:
        yield (
            f"{unanswered} of {len(tokens)} examples have no answer, so the sampler cannot make "
            "what its settings ask for. Ask for less depth, or allow longer examples"
        )
    yield from _range_problems("token", tokens, len(task.vocabulary), "vocabulary")
    if answer.dtype.kind in "iu":
        yield from _range_problems("answer", answer, len(task.outputs), "outputs")
        for name, guess in examples.heuristics.items():
            guesses = guess[mask & (guess != ABSTAIN) & (guess != OUTSIDE)]
            yield from _range_problems(
                f"heuristic {name}'s answer", guesses, len(task.outputs), "outputs"
            )
    if len(tokens) > 1 and (tokens == tokens[:1]).all():
        yield "every example is the same. Draw it from `key`"
    yield from _relation_problems(task, examples)


def _relation_problems(task: Task, examples: Example) -> Iterator[str]:
    relation = task.relation
    if not relation:
        return

    @jax.jit  # One compilation is quicker than one for each operation.
    def highest_label(positions: jax.Array, scale: jax.Array | None) -> jax.Array:
        return relation(Pairs.of(positions, positions, scale)).max()

    positions = np.arange(examples.tokens.shape[1])
    scales = None if examples.scale is None else np.unique(examples.scale)
    if int(highest_label(positions, scales)) >= relation.count:
        yield f"a relation label is outside the relation's count, 0 to {relation.count - 1}"


def _strata_problems(task: Task, examples: Example) -> Iterator[str]:
    if set(examples.strata) != set(task.strata):
        yield f"examples have strata {list(examples.strata)} but `strata` has {list(task.strata)}"
    for name, values in examples.strata.items():
        if values.ndim != 1 or not np.isin(values, task.strata[name]).all():
            yield f"stratum {name} must be a scalar from {list(task.strata[name])}"


def _range_problems(
    what: str, values: np.ndarray | jax.Array, size: int, range_name: str
) -> Iterator[str]:
    outside = values[(values < 0) | (values >= size)]
    if outside.size:
        yield f"{what} {outside[0]} is outside the {range_name}, 0 to {size - 1}"
