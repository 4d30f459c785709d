"""What the model answers: loss, accuracy, and agreement with each heuristic."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.heuristics import at_every_answer, conflict_tokens, conflicts, guess_mask, hard_tokens
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task
from jaxattn.tasks.checks import per_answer
from jaxattn.tasks.feeding import fed_parts, fed_with, is_next_token_task
from jaxattn.tasks.finite import FiniteTask
from jaxattn.tasks.losses import example_losses

_MOST_LOGITS = 2**26  # In one batch, which a large vocabulary makes smaller.


def answer_logits(model: Model, examples: Example) -> Float[Array, "batch answer output"]:
    """Run the model, and return its logits at the answer positions only."""
    return model(examples, last=examples.answer.shape[1]).logits


def gives_tokens(
    task: Task, logits: Float[Array, "batch answer output"], answer: Shaped[Array, "batch answer"]
) -> Bool[Array, "batch answer"]:
    """Return whether the model gives `answer`, position by position."""
    is_answer = ~jnp.isnan(logits).any(axis=-1)  # The argmax of NaN is the first class.
    return per_answer(task.matches, logits, answer) & is_answer


def gives_answer(
    task: Task,
    logits: Float[Array, "batch answer output"],
    answer: Shaped[Array, "batch answer"],
    examples: Example,
) -> Bool[Array, " batch"]:
    """Return whether the model gives `answer` at every position that counts in `examples`."""
    return at_every_answer(gives_tokens(task, logits, answer), examples.mask)


class Accuracy(Probe):
    """Measure loss and accuracy, and how far the model follows each of the task's shortcuts.

    An example counts as right only if its whole answer is right. The results are:

    - `loss` and `accuracy`: the means over the examples.
    - `loss_uniform`: the loss of guessing evenly among the task's answers, under cross-entropy.
    - `token_accuracy`: the share of all answer positions that are right.
    - `train_accuracy` and `train_token_accuracy`: the same on a finite task's training examples,
      or on a fixed sample of them if they are over 4,096 examples or 65,536 tokens.
    - `accuracy_by_<stratum>`: the accuracy at each value of each of the task's strata.
    - `hard_accuracy`: the accuracy on the examples that no heuristic gets right.
    - `hard_accuracy_by_<stratum>`: the same at each value of each stratum.
    - `heuristic_agreement`: for each heuristic, how often the model gives its answer, among the
      examples on which that answer is wrong. For a sequence, the model is fed the heuristic's
      tokens, so this is what it would write. Where the task is judged by token, so is this. A task
      without heuristics lacks this result.

    A share of no examples is NaN.

    Attributes:
        per_example: Whether to give, for each example, `correct` (the model is right) and `agrees`
            (it gives each heuristic's answer) as well. For answers of several tokens,
            `tokens_right`, `hard_tokens_right` and `tokens_agreeing` count those.
        brief: Whether to leave out the results by stratum and on the training examples.
    """

    name = "accuracy"

    per_example: bool = False
    brief: bool = False

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def judge(batch: Example) -> tuple[Array, Array, dict[str, Array]]:
            logits = answer_logits(model, batch)
            matches = {
                name: gives_tokens(task, logits, guess) for name, guess in batch.heuristics.items()
            }
            is_right = gives_tokens(task, logits, batch.answer)
            return example_losses(task, logits, batch), is_right, matches

        losses, is_right, matches = _in_batches(judge, model, examples)
        mask = jnp.asarray(examples.mask)
        correct = at_every_answer(is_right, mask)
        results: dict[str, Labelled | Array] = {
            "loss": losses.mean(),
            "accuracy": correct.mean(),
            "hard_accuracy": correct.mean(where=examples.are_hard()),
            "token_accuracy": is_right.mean(where=mask),
        }
        if type(task).loss is Task.loss:
            results["loss_uniform"] = jnp.log(task.answer_count)
        if not self.brief:
            results |= _by_stratum(task, examples, correct) | _on_training_examples(model, task)
        if self.per_example:
            results["correct"] = Labelled(correct, ["example"])
        if self.per_example and mask.shape[1] > 1:
            for name, counted in (
                ("tokens_right", mask),
                ("hard_tokens_right", hard_tokens(examples)),
            ):
                results[name] = Labelled(jnp.sum(is_right & counted, axis=1), ["example"])
        if matches:
            results |= self._agreement(model, task, examples, matches)
        return results

    def _agreement(
        self, model: Model, task: Task, examples: Example, matches: dict[str, Array]
    ) -> Measurements:
        """`matches` says where the model gives each guess's token when it is fed the right ones."""
        names = sorted(matches)
        guesses = jnp.stack([examples.heuristics[name] for name in names])
        as_fed = jnp.stack([matches[name] for name in names])
        has_tokens = examples.answer.shape[1] > 1
        written = as_fed
        if has_tokens and examples.answer.dtype.kind != "f":
            written = _fed_each_guess(model, task, examples, guesses, as_fed)
        masks = jax.vmap(guess_mask, (0, None))(guesses, examples.mask)
        agrees = jax.vmap(at_every_answer)(written, masks)
        is_wrong = jnp.stack([conflicts(examples, name) for name in names])
        shares = agrees.mean(axis=1, where=is_wrong)

        by_example = {"agrees": agrees}
        if has_tokens:
            wrong_tokens = jnp.stack([conflict_tokens(examples, name) for name in names])
            by_example["tokens_agreeing"] = jnp.sum(as_fed & wrong_tokens, axis=2)
            is_by_token = task.phase_metric != "accuracy"
            if task.phase_metric is None:
                is_by_token = is_next_token_task(task, examples)
            shares = jnp.where(is_by_token, as_fed.mean(axis=(1, 2), where=wrong_tokens), shares)

        labels = {"heuristic": names}
        results = {"heuristic_agreement": Labelled(shares, ["heuristic"], labels)}
        if self.per_example:
            for name, values in by_example.items():
                results[name] = Labelled(values, ["heuristic", "example"], labels)
        return results


def _in_batches(function: Callable[[Example], Any], model: Model, examples: Example) -> Any:
    logits_of_one = examples.answer.shape[1] * model.signature.output_size
    return examples.in_batches(function, min(128, _MOST_LOGITS // logits_of_one))


def _gives_own_answer(model: Model, task: Task, examples: Example) -> Bool[Array, "batch answer"]:
    def of_batch(batch: Example) -> Array:
        return gives_tokens(task, answer_logits(model, batch), batch.answer)

    return _in_batches(of_batch, model, examples)


def _fed_each_guess(
    model: Model,
    task: Task,
    examples: Example,
    guesses: Shaped[Array, "heuristic batch answer"],
    as_fed: Bool[Array, "heuristic batch answer"],
) -> Bool[Array, "heuristic batch answer"]:
    """Where the model gives each guess's token after the guess's own earlier ones."""
    parts = fed_parts(task, examples)

    def of_guess(guess: Array) -> Array:
        rival = replace(fed_with(task, examples, guess, parts), answer=guess)
        return _gives_own_answer(model, task, rival)

    is_needed = parts.any() & (guesses >= 0).any()
    return jax.lax.cond(is_needed, lambda: jax.lax.map(of_guess, guesses), lambda: as_fed)


def _by_stratum(task: Task, examples: Example, correct: Bool[Array, " batch"]) -> dict[str, Any]:
    results = {}
    is_hard = examples.are_hard()
    for name, values in task.strata.items():
        levels = jnp.array(list(values))[:, None] == examples.strata[name][None]
        for kind, sets in {"accuracy": levels, "hard_accuracy": levels & is_hard[None]}.items():
            by_level = jnp.broadcast_to(correct, sets.shape).mean(axis=1, where=sets)
            results[f"{kind}_by_{name}"] = Labelled(by_level, [name], {name: values})
    return results


def _on_training_examples(model: Model, task: Task) -> dict[str, Any]:
    if not isinstance(task, FiniteTask):
        return {}
    trained = task.training_sample()
    fits = _gives_own_answer(model, task, trained)
    return {
        "train_accuracy": at_every_answer(fits, trained.mask).mean(),
        "train_token_accuracy": fits.mean(where=trained.mask),
    }


class TopAnswers(Probe):
    """Give the model's likeliest output at each answer position of each example."""

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        top = examples.in_batches(lambda batch: answer_logits(model, batch).argmax(axis=-1))
        return {"top_answer": Labelled(top, ["example", "place"])}


class Answer(Probe):
    """Ask the model one typed question, and give the probability of each of its possible answers.

    The results lie along the axis `output`. `probability` is the softmax of the logits at the last
    position. `is_expected` marks the right answer, if the task can work that out from the text, and
    is false everywhere if it cannot.

    Attributes:
        text: The input, in the form that the task's `parse` reads, such as `a=3 b=a #b:` for the
            task `binding`.
    """

    name = "answer"
    text: str

    def unused(self) -> dict[str, str]:
        return {"examples": "the probe answer"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"The probe answer needs classes, and {task.name} has real numbers.")
        example = task.parse(self.text)
        labels = {"output": task.outputs}
        probability = jax.nn.softmax(model(example, last=1).logits[0])
        is_expected = jnp.arange(len(task.outputs)) == jnp.ravel(example.answer)[-1]
        return {
            "probability": Labelled(probability, ["output"], labels),
            "is_expected": Labelled(is_expected, ["output"], labels),
        }
