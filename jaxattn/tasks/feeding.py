"""In a sequence, each answer is the next input. This puts another answer's tokens there.

A model that gives each of a guess's tokens when it is fed the ones before would write that guess.
The arrays may be NumPy's or JAX's.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxattn.examples import ABSTAIN, Example
from jaxattn.heuristics import guess_mask
from jaxattn.tasks.contract import Task


def fed_parts(task: Task, examples: Example) -> Any:
    """For each part of a token, whether it holds the answer before it throughout the batch."""
    is_fed = _is_followed(examples.mask)
    holds = _next_inputs(examples) == as_tokens(task, examples.answer)[:, :-1, None]
    return (holds | ~is_fed[..., None]).all(axis=(0, 1)) & is_fed.any()


def is_next_token_task(task: Task, examples: Example) -> Any:
    """Whether the examples ask for the next token at every position."""
    if examples.answer.shape != examples.tokens.shape or examples.answer.dtype.kind == "f":
        return np.False_
    assert examples.mask is not None
    return examples.mask[:, 0].all() & fed_parts(task, examples).any()


def fed_with(task: Task, examples: Example, guess: Any, parts: Any) -> Example:
    """The examples with the `guess` in those `parts` of their tokens that hold the answers."""
    xp = guess.__array_namespace__()
    guessed = as_tokens(task, guess)[:, :-1]
    is_fed = _is_followed(guess_mask(guess, examples.mask)) & (guessed != ABSTAIN)
    is_replaced = is_fed[..., None] & parts[None, None]
    tail = xp.where(is_replaced, guessed[..., None], _next_inputs(examples))
    tokens = examples.tokens.reshape(*examples.tokens.shape[:2], -1)
    joined = xp.concat([tokens[:, : tokens.shape[1] - tail.shape[1]], tail], axis=1)
    return replace(examples, tokens=joined.reshape(examples.tokens.shape).astype(tokens.dtype))


def _is_followed(mask: Any) -> Any:
    """Whether each answer but the last position's counts, and has another one after it."""
    later = mask[:, :0:-1].cumsum(axis=1)[:, ::-1]
    return mask[:, :-1] & (later > 0)


def _next_inputs(examples: Example) -> Any:
    tokens = examples.tokens.reshape(*examples.tokens.shape[:2], -1)
    return tokens[:, tokens.shape[1] - examples.answer.shape[1] + 1 :]


def as_tokens(task: Task, answers: Any) -> Any:
    """`ABSTAIN` for an output that is no token, and for the two negative marks of a guess."""
    token_of = {text: token for token, text in enumerate(task.vocabulary)}
    table = [*(token_of.get(text, ABSTAIN) for text in task.outputs), ABSTAIN, ABSTAIN]
    return answers.__array_namespace__().asarray(table, dtype="int32")[answers]
