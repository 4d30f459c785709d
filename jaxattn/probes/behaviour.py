"""What the model answers: loss, accuracy, and agreement with each heuristic."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task
from jaxattn.tasks.checks import per_answer


def answer_logits(model: Model, examples: Example) -> Float[Array, "batch answer output"]:
    return model(examples, last=examples.answer.shape[1]).logits


def example_losses(
    task: Task, logits: Float[Array, "batch answer output"], examples: Example
) -> Float[Array, " batch"]:
    """Each example's mean loss over the answer positions that count."""
    mask = jnp.asarray(examples.mask)
    losses = jnp.where(mask, per_answer(task.loss, logits, examples.answer), 0)
    return losses.sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)


def _everywhere(holds: Shaped[Array, "batch answer"], examples: Example) -> Bool[Array, " batch"]:
    return jnp.all(holds | ~jnp.asarray(examples.mask), axis=1)


def gives_answer(
    task: Task,
    logits: Float[Array, "batch answer output"],
    answer: Shaped[Array, "batch answer"],
    examples: Example,
) -> Bool[Array, " batch"]:
    """Whether the model gives `answer` at every position that counts in `examples`."""
    is_answer = ~jnp.isnan(logits).any(axis=-1)  # The argmax of NaN is the first class.
    return _everywhere(per_answer(task.matches, logits, answer) & is_answer, examples)


def conflict_sets(examples: Example) -> tuple[Bool[Array, " batch"], dict[str, Array]]:
    """The examples that no heuristic gets right, and those on which each gives a wrong answer."""
    hard, conflicts = jnp.ones(len(examples), bool), {}
    for name, guess in examples.heuristics.items():
        answers = _everywhere(jnp.asarray(guess != ABSTAIN), examples)
        right = answers & _everywhere(jnp.asarray(guess == examples.answer), examples)
        hard, conflicts[name] = hard & ~right, answers & ~right
    return hard, conflicts


class Accuracy(Probe):
    """Held-out loss and accuracy. An example is right only if its whole answer is.

    Gives `loss`, `accuracy`, `accuracy_by_<stratum>`, `hard_accuracy` on the examples that no
    heuristic gets right, and `heuristic_agreement` on each heuristic's conflict set. A share of no
    examples is NaN.

    Attributes:
        per_example: Also give `correct` and `agrees` for each example.
    """

    name = "accuracy"
    per_example: bool = False

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def judge(batch: Example) -> tuple[Array, Array, dict[str, Array]]:
            logits = answer_logits(model, batch)
            agrees = {
                k: gives_answer(task, logits, guess, batch) for k, guess in batch.heuristics.items()
            }
            correct = gives_answer(task, logits, batch.answer, batch)
            return example_losses(task, logits, batch), correct, agrees

        losses, correct, agrees = examples.in_batches(judge)
        hard, conflicts = conflict_sets(examples)
        results: dict[str, Labelled | Array] = {
            "loss": losses.mean(),
            "accuracy": correct.mean(),
            "hard_accuracy": correct.mean(where=hard),
        }
        for name, values in task.strata.items():
            shares = [correct.mean(where=examples.strata[name] == value) for value in values]
            results[f"accuracy_by_{name}"] = Labelled(jnp.stack(shares), [name], {name: values})
        if self.per_example:
            results["correct"] = Labelled(correct, ["example"])
        if names := sorted(agrees):
            labels = {"heuristic": names}
            shares = [agrees[name].mean(where=conflicts[name]) for name in names]
            results["heuristic_agreement"] = Labelled(jnp.stack(shares), ["heuristic"], labels)
            if self.per_example:
                stacked = jnp.stack([agrees[name] for name in names])
                results["agrees"] = Labelled(stacked, ["heuristic", "example"], labels)
        return results


class Answer(Probe):
    """The `probability` of each output after one typed input, and whether each `is_expected`."""

    name = "answer"
    text: str

    def idle(self) -> dict[str, str]:
        return {"examples": "the probe answer"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"The probe answer needs classes, and {task.name} has real numbers.")
        example, labels = task.parse(self.text), {"output": task.outputs}
        probability = jax.nn.softmax(model(example, last=1).logits[0])
        is_expected = jnp.arange(len(task.outputs)) == jnp.ravel(example.answer)[-1]
        return {
            "probability": Labelled(probability, ["output"], labels),
            "is_expected": Labelled(is_expected, ["output"], labels),
        }
