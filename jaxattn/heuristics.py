"""Which examples a task's heuristics get right. The arrays may be NumPy's or JAX's."""

from typing import Any

import numpy as np

ABSTAIN = -1
"""A heuristic's answer where it has none."""


def at_every_answer(holds: Any, mask: Any) -> Any:
    """For each example, whether something holds at all of its answer positions that count."""
    return (holds | ~mask).all(axis=1)


def are_hard(examples: Any) -> Any:
    """Whether each example is one that no heuristic gets right."""
    is_hard: Any = np.ones(len(examples), bool)
    for guess in examples.heuristics.values():
        is_right = (guess == examples.answer) & (guess != ABSTAIN)
        is_hard = is_hard & ~at_every_answer(is_right, examples.mask)
    return is_hard


def conflicts(examples: Any, heuristic: str) -> Any:
    """Whether each example is one to which the heuristic gives an answer, and a wrong one."""
    guess = examples.heuristics[heuristic]
    answers = at_every_answer(guess != ABSTAIN, examples.mask)
    return answers & ~at_every_answer(guess == examples.answer, examples.mask)
