"""What the model answers: loss, accuracy, and agreement with each heuristic."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.heuristics import at_every_answer, conflicts
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task
from jaxattn.tasks.checks import per_answer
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
      examples on which that answer is wrong. A task without heuristics lacks this result.

    A share of no examples is NaN.

    Attributes:
        per_example: Whether to give, for each example, `correct` (the model is right) and `agrees`
            (it gives each heuristic's answer) as well.
    """

    name = "accuracy"
    per_example: bool = False

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def judge(batch: Example) -> tuple[Array, Array, dict[str, Array]]:
            logits = answer_logits(model, batch)
            agrees = {
                k: gives_answer(task, logits, guess, batch) for k, guess in batch.heuristics.items()
            }
            is_right = gives_tokens(task, logits, batch.answer)
            return example_losses(task, logits, batch), is_right, agrees

        logits_of_one = examples.answer.shape[1] * model.signature.output_size
        size = min(128, _MOST_LOGITS // logits_of_one)
        losses, is_right, agrees = examples.in_batches(judge, size)
        correct = at_every_answer(is_right, examples.mask)
        hard = examples.are_hard()
        results: dict[str, Labelled | Array] = {
            "loss": losses.mean(),
            "accuracy": correct.mean(),
            "hard_accuracy": correct.mean(where=hard),
            "token_accuracy": is_right.mean(where=jnp.asarray(examples.mask)),
        }
        if type(task).loss is Task.loss:
            results["loss_uniform"] = jnp.log(task.answer_count)
        if isinstance(task, FiniteTask):
            trained = task.training_sample()
            fits = trained.in_batches(lambda batch: judge(batch)[1])
            results["train_accuracy"] = at_every_answer(fits, trained.mask).mean()
            results["train_token_accuracy"] = fits.mean(where=trained.mask)
        for name, values in task.strata.items():
            levels = jnp.array(list(values))[:, None] == examples.strata[name][None]
            for kind, sets in {"accuracy": levels, "hard_accuracy": levels & hard[None]}.items():
                by_level = jnp.broadcast_to(correct, sets.shape).mean(axis=1, where=sets)
                results[f"{kind}_by_{name}"] = Labelled(by_level, [name], {name: values})
        if self.per_example:
            results["correct"] = Labelled(correct, ["example"])
        names = sorted(agrees)
        if names:
            labels = {"heuristic": names}
            shares = [agrees[name].mean(where=conflicts(examples, name)) for name in names]
            results["heuristic_agreement"] = Labelled(jnp.stack(shares), ["heuristic"], labels)
            if self.per_example:
                stacked = jnp.stack([agrees[name] for name in names])
                results["agrees"] = Labelled(stacked, ["heuristic", "example"], labels)
        return results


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
