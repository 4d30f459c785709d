"""Which examples a task's heuristics get right. The arrays may be NumPy's or JAX's."""

from typing import Any

import numpy as np

ABSTAIN = -1
"""A heuristic's answer where it has none."""

# A guess that is longer or shorter than the right answer has this wherever it has no token.
OUTSIDE = -2

SHALLOW = "shallow"  # The heuristic that is fitted, and not declared.
# The words for the heuristics that jaxattn adds by itself.
DESCRIPTIONS = {
    SHALLOW: "answering as a linear model of the tokens does",
    "seen_in_training": "recalling the answer to the same input in training",
    "commonest_answer": "always giving the commonest answer",
}


def at_every_answer(holds: Any, mask: Any) -> Any:
    """For each example, whether something holds at all of its answer positions that count."""
    return (holds | ~mask).all(axis=1)


def guess_mask(guess: Any, mask: Any) -> Any:
    """The answer positions that a guess takes up: those of `mask`, unless it has its own length."""
    has_own_length = (guess == OUTSIDE).any(axis=1, keepdims=True)
    return (has_own_length & (guess != OUTSIDE)) | (~has_own_length & mask)


def hard_tokens(examples: Any) -> Any:
    """Whether each answer position counts, and is one that no heuristic gets right."""
    is_hard = examples.mask
    for guess in examples.heuristics.values():
        is_hard = is_hard & ((guess != examples.answer) | (guess == ABSTAIN))
    return is_hard


def is_answered(examples: Any, guess: Any) -> Any:
    """Whether a heuristic's `guess` gets each example right."""
    return at_every_answer((guess == examples.answer) & (guess != ABSTAIN), examples.mask)


def are_hard(examples: Any) -> Any:
    """Whether each example is one that no heuristic gets right."""
    is_hard: Any = np.ones(len(examples), bool)
    for guess in examples.heuristics.values():
        is_hard = is_hard & ~is_answered(examples, guess)
    return is_hard


def conflicts(examples: Any, heuristic: str) -> Any:
    """Whether each example is one to which the heuristic gives an answer, and a wrong one."""
    guess = examples.heuristics[heuristic]
    answers = at_every_answer(guess != ABSTAIN, guess_mask(guess, examples.mask))
    return answers & ~at_every_answer(guess == examples.answer, examples.mask)


def conflict_tokens(examples: Any, heuristic: str) -> Any:
    """The same for each answer position."""
    guess = examples.heuristics[heuristic]
    answers = (guess != ABSTAIN) & (guess != OUTSIDE)
    return examples.mask & answers & (guess != examples.answer)
