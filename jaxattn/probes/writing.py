"""What a model writes when it is fed its own likeliest tokens."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.model import Model
from jaxattn.probes.behaviour import answer_logits
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task
from jaxattn.tasks.feeding import as_tokens, fed_parts, fed_with, is_next_token_task
from jaxattn.tasks.finite import example_batch

_SAMPLED_EXAMPLES = 256
_MOST_RUNNING_TOKENS = 32  # Running text has no end of its own.
Outputs = Int[Array, "batch place"]


class Generate(Probe):
    """Decode greedily: let the model write whole answers, each token after its own earlier ones.

    `written` has the outputs along the axis `place`, and -1 where there is none.
    `written_probability` is the model's probability of all of them. `run.generate` and
    `run.answers` give the same as text.

    Attributes:
        text: One input, in the form that the task's `parse` reads. Without it, the results are
            over the axis `example` too.
    """

    name = "generate"
    text: str | None = None

    def unused(self) -> dict[str, str]:
        return {} if self.text is None else {"examples": "text"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        if examples.answer.dtype.kind == "f":
            raise InputError(f"Generating needs classes, and {task.name} has real numbers.")
        if self.text is None:
            written, probability = write(model, task, examples, fed_parts(task, examples))
            return {
                "written": Labelled(written, ["example", "place"]),
                "written_probability": Labelled(probability, ["example"]),
            }
        with jax.core.eval_context():  # These decide shapes, so they may not be traced.
            key = jax.random.key(0)
            sample = jax.device_get(example_batch(task, key, _SAMPLED_EXAMPLES, held_out=True))
            typed = _with_room(model, task, jax.device_get(task.parse(self.text)), sample)
        written, probability = _decode(model, task, typed, jnp.asarray(fed_parts(task, sample)))
        return {"written": Labelled(written[0], ["place"]), "written_probability": probability[0]}


def write(
    model: Model, task: Task, examples: Example, parts: Bool[Array, " part"]
) -> tuple[Outputs, Float[Array, " batch"]]:
    """Answer each of the examples. `parts` says which parts of a token hold the last answer."""
    if task.end_output is not None:
        examples = _with_room_for_any_answer(model, task, examples)
    return examples.in_batches(lambda batch: _decode(model, task, batch, parts))


def as_text(task: Task, written: np.ndarray) -> str:
    """Return one answer from `Generate` as text. One that was cut short ends in an ellipsis."""
    outputs = written[written >= 0].astype(int).tolist()
    text = task.describe_answer(outputs)
    if outputs and task.end_output not in (None, outputs[-1]):
        return f"{text} …"
    return text


def _decode(
    model: Model, task: Task, examples: Example, parts: Bool[Array, " part"]
) -> tuple[Outputs, Float[Array, " batch"]]:
    """Feed all of the last guess at once, until it stays the same.

    Each pass settles at least one more token, so that is greedy decoding, and often in few passes.
    """
    examples = jax.tree.map(jnp.asarray, examples)
    mask = jnp.asarray(examples.mask)

    def answer(batch: Example) -> tuple[Outputs, Float[Array, " batch"]]:
        logits = answer_logits(model, batch)
        outputs = logits.argmax(axis=-1)
        # Nothing can follow an output that is no token, such as the end marker.
        is_last = mask & parts.any() & (as_tokens(task, outputs) == ABSTAIN)
        counts = mask & (jnp.cumsum(is_last, axis=1) == is_last)
        probability = jax.nn.softmax(logits).max(axis=-1).prod(axis=1, where=counts)
        return jnp.where(counts & ~jnp.isnan(probability)[:, None], outputs, ABSTAIN), probability

    if mask.shape[1] == 1:
        return answer(examples)

    def is_unsettled(state: tuple) -> Bool[Array, ""]:
        passes, earlier, (guess, _) = state
        return (passes == 0) | ((passes < mask.shape[1]) & (guess != earlier).any())

    def feed(state: tuple) -> tuple:
        passes, _, (guess, _) = state
        return passes + 1, guess, answer(fed_with(task, examples, guess, parts))

    nothing = jnp.full(mask.shape, ABSTAIN)
    start = (0, nothing, (nothing, jnp.zeros(len(mask))))
    _, _, settled = jax.lax.while_loop(is_unsettled, feed, start)
    return settled


def _with_room(model: Model, task: Task, typed: Example, sample: Example) -> Example:
    """Return a batch of the `typed` input, which asks for as many outputs as its answer needs."""
    length = len(typed.tokens)
    assert sample.mask is not None
    count = min(length, int(sample.mask.sum(axis=1).max()))
    added = 0
    if fed_parts(task, sample).any():
        count = task.answer_length(typed) or _usual_length(task, length, sample)
        added = _fitting(model, typed[None], count - 1)
        count = added + 1
    if added and typed.tokens.ndim > 1:
        raise InputError(
            f"The tokens of {task.name} have several parts, of which the model writes only one. "
            "See its answers to the evaluation examples instead, with run.answers."
        )
    tokens = _padded(typed.tokens[None], added)
    scale = None if typed.scale is None else jnp.reshape(typed.scale, 1)
    return Example(tokens, jnp.zeros((1, count), int), jnp.ones((1, count), bool), scale)


def _usual_length(task: Task, length: int, sample: Example) -> int:
    """How many answers the examples have from the last of `length` tokens on."""
    mask = np.asarray(sample.mask)
    offset = sample.tokens.shape[1] - mask.shape[1]
    if is_next_token_task(task, sample):
        return int(np.clip(sample.tokens.shape[1] + 1 - length, 1, _MOST_RUNNING_TOKENS))
    firsts = offset + mask.argmax(axis=1)
    lasts = offset + mask.shape[1] - 1 - mask[:, ::-1].argmax(axis=1)
    for is_alike in (firsts == length - 1, (firsts < length) & (lasts >= length - 1)):
        if is_alike.any():
            return int(lasts[is_alike].max()) + 2 - length
    return int(mask.sum(axis=1).max())


def _with_room_for_any_answer(model: Model, task: Task, examples: Example) -> Example:
    """A model may end its answer later than the example does."""
    longest = task.answer_length(examples[0]) or 1
    added = _fitting(model, examples[:1], longest - 1)
    first = jnp.argmax(jnp.asarray(examples.mask), axis=1)[:, None]
    places = jnp.arange(examples.answer.shape[1] + added)[None]
    mask = (places >= first) & (places < first + longest)
    tokens = _padded(examples.tokens, added)
    return replace(
        examples, tokens=tokens, answer=jnp.zeros(mask.shape, int), mask=mask, heuristics={}
    )


def _fitting(model: Model, batch: Example, added: int) -> int:
    """How many of the `added` tokens the model can take. A table of positions may end sooner."""

    def run(tokens: Array) -> Array:
        return replace(model, steering=None, edits=())(tokens, scale=1, last=1).logits

    length = batch.tokens.shape[1]
    shape = 1, length + added, *batch.tokens.shape[2:]
    try:
        jax.eval_shape(run, jax.ShapeDtypeStruct(shape, jnp.int32))
    except InputError:
        return int(np.clip(max(model.signature.lengths) - length, 0, added))
    return added


def _padded(tokens: Int[Array | np.ndarray, "batch length *part"], added: int) -> Array:
    return jnp.pad(tokens, [(0, 0), (0, added), *[(0, 0)] * (tokens.ndim - 2)])
