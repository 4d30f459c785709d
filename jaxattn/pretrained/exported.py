"""What one of our own exports says of its task, and prompts in that task's notation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from jaxattn import tasks
from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.pretrained.prompts import Prompt
from jaxattn.runtime.compiling import pinned_numerics
from jaxattn.settings.base import validate
from jaxattn.tasks import Task
from jaxattn.tasks.finite import example_batch

_PROMPTS = 32


@dataclass(frozen=True)
class Exported:
    """What an export's config.json says of the task that it learnt.

    Attributes:
        outputs: The tokens that it can answer with.
        task: The task, if it is built in, answers with tokens, and needs no data file.
    """

    outputs: tuple[int, ...]
    task: Task | None

    def respell(self, prompt: Prompt) -> Prompt:
        """Rewrite a prompt from the notation of reports and `ask` into the export's tokens."""
        if self.task is None:
            return prompt
        example = self._parse(self.task, prompt.text)
        answer = prompt.answer
        if answer is None and self._answer_follows_arrow:
            answer = prompt.text.partition("->")[2].strip() or None
            worked_out = int(np.ravel(example.answer)[0])
            if answer is None and worked_out != ABSTAIN:
                answer = self.task.outputs[worked_out]
        if isinstance(answer, str):
            answer = " " + " ".join(_answer_words(self.task, answer))
        return replace(prompt, text=_as_text(self.task, example.tokens), answer=answer)

    def prompts(self) -> list[Prompt]:
        """Return held-out examples of the task, each cut before its first answer."""
        assert self.task is not None
        examples = self._examples
        return [_as_prompt(self.task, examples[row]) for row in range(len(examples))]

    @cached_property
    def _examples(self) -> Example:
        def draw(key: jax.Array) -> Example:
            assert self.task is not None
            return example_batch(self.task, key, _PROMPTS, held_out=True)

        with pinned_numerics(), jax.core.eval_context():  # A model may be called under `jit`.
            examples = jax.jit(draw)(jax.random.key(0))
            return jax.device_get(examples)

    @cached_property
    def _answer_follows_arrow(self) -> bool:
        """Otherwise the text before the arrow already holds the answer, as it is fed back."""
        assert self.task is not None
        example = self._examples[0]
        described = self._parse(self.task, self.task.describe(example))
        offset = len(example.tokens) - len(example.answer)
        first_query = offset + int(np.argmax(np.asarray(example.mask)))
        return len(described.tokens) == first_query + 1

    def _parse(self, task: Task, text: str) -> Example:
        with jax.core.eval_context():
            try:
                return jax.device_get(task.parse(text))
            except InputError as error:
                problem = error
            try:  # The tokenizer's own notation is every task's default.
                return jax.device_get(Task.parse(task, text))
            except InputError:
                pass
        raise InputError(
            f"This model learnt the task {task.name}, and cannot read {text[:40]!r}. {problem} "
            f"A prompt looks like {task.describe(self._examples[0])!r:.200}."
        )


def export_entries(task: Task, outputs: Sequence[int]) -> dict[str, Any]:
    """Return the entries of a config.json from which `read_exported` reads."""
    entries: dict[str, Any] = {"output_token_ids": list(outputs)}
    if type(task) in _built_in_tasks().values():
        answer = jax.eval_shape(lambda: task.sample(jax.random.key(0)).answer)
        if np.issubdtype(answer.dtype, np.integer):  # A number to regress on is no token.
            entries["jaxattn_task"] = task.to_dict()
    return entries


def read_exported(config: Mapping[str, Any]) -> Exported | None:
    """Read what a config.json says of its task, or return None if it is no export of ours.

    A config can name only a built-in task, and so no code or data file.
    """
    outputs = config.get("output_token_ids")
    if not isinstance(outputs, list) or not all(isinstance(token, int) for token in outputs):
        return None
    written = config.get("jaxattn_task")
    task = None
    if isinstance(written, dict):
        kind = _built_in_tasks().get(str(written.get("name")))
        if kind is not None:
            settings = {key: written[key] for key in kind.model_fields if key in written}
            task = validate(kind, settings)
    return Exported(outputs=tuple(outputs), task=task)


def _built_in_tasks() -> dict[str, type[Task]]:
    kinds = {}
    for name in tasks.__all__:
        kind = getattr(tasks, name)
        is_task = isinstance(kind, type) and issubclass(kind, Task) and kind is not Task
        if is_task and "path" not in kind.model_fields:
            kinds[kind.name] = kind
    return kinds


def _as_text(task: Task, tokens: Int[np.ndarray, "length *parts"]) -> str:
    vocabulary = task.vocabulary
    words = []
    for token in tokens:
        words.append(",".join(vocabulary[part] for part in np.atleast_1d(token)))
    return " ".join(words)


def _answer_words(task: Task, answer: str) -> list[str]:
    """Reports write a number's digits without spaces."""
    outputs = set(task.outputs)
    words: list[str] = []
    for word in answer.split():
        if word not in outputs and set(word) <= outputs:
            words.extend(word)
        else:
            words.append(word)
    return words


def _as_prompt(task: Task, example: Example) -> Prompt:
    """The answer goes on for as long as the example feeds each of its tokens back."""
    offset = len(example.tokens) - len(example.answer)
    mask = np.asarray(example.mask)
    first = int(np.argmax(mask))
    words = [task.outputs[example.answer[first]]]
    for index in range(first + 1, len(example.answer)):
        position = offset + index
        fed_back = _as_text(task, example.tokens[position : position + 1])
        if not mask[index] or fed_back != words[-1]:
            break
        words.append(task.outputs[example.answer[index]])
    text = _as_text(task, example.tokens[: offset + first + 1])
    return Prompt(text=text, answer=" " + " ".join(words))
