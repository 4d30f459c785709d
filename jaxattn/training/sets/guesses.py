"""The answers of a fitted rule to a batch of examples, as a heuristic gives them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from jaxattn.analysis.questions import Questions
from jaxattn.examples import Example
from jaxattn.tasks import Task
from jaxattn.tasks.feeding import fed_parts, fed_with, is_next_token_task

_QUESTIONS_AT_ONCE = 8192


def guesses_of(
    answers_to: Callable[[Questions], np.ndarray], task: Task, examples: Example
) -> Int[np.ndarray, "example answer"]:
    """Where it writes a sequence, the rule reads its own tokens and not the right ones."""
    mask = np.asarray(examples.mask)
    guesses = np.zeros(mask.shape, np.int32)
    parts = fed_parts(task, examples)
    is_written = parts.any() and not is_next_token_task(task, examples)
    for place in np.flatnonzero(mask.any(axis=0)):
        seen = fed_with(task, examples, guesses, parts) if is_written else examples
        asked = replace(seen, mask=mask & (np.arange(mask.shape[1]) == place)[None])
        for start in range(0, len(asked), _QUESTIONS_AT_ONCE):
            questions = Questions.of(asked[start : start + _QUESTIONS_AT_ONCE])
            if len(questions):
                guesses[start + questions.example, place] = answers_to(questions)
    return guesses
