"""What a peer does beside training, in a whole job: it evaluates, and saves every step."""

import os
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_EXAMPLES_AT_ONCE = 256


class Duties(NamedTuple):
    """The evaluation examples and steps, and where and how often to write, as ours does."""

    tokens: Any
    answers: Any
    evaluated: set[int]
    block_length: int
    folder: str


def after_each_step(
    duties: Duties, params: dict[str, Tensor], logits_of: Callable[[Tensor], Tensor]
) -> Callable[[int], None]:
    """Steps are gathered in memory, and each block goes to the disk as one file."""
    batches = torch.tensor(duties.tokens).long().split(_EXAMPLES_AT_ONCE)
    answers = torch.tensor(duties.answers).long()
    block = {name: torch.empty(duties.block_length, *one.shape) for name, one in params.items()}
    results: dict[int, tuple[Tensor, Tensor]] = {}
    last = max(duties.evaluated)

    def evaluate() -> tuple[Tensor, Tensor]:
        logits = torch.cat([logits_of(batch) for batch in batches], dim=1)
        expected = answers.expand(len(logits), -1)
        losses = functional.cross_entropy(logits.mT, expected, reduction="none")
        return losses.mean(dim=1), (logits.argmax(dim=-1) == expected).float().mean(dim=1)

    @torch.no_grad()
    def after_step(step: int) -> None:
        row = (step - 1) % duties.block_length
        for name, weights in params.items():
            block[name][row] = weights
        if step in duties.evaluated:
            results[step] = evaluate()
        if step % duties.block_length == 0 or step == last:
            with tempfile.NamedTemporaryFile(dir=duties.folder, suffix=".pt", delete=False) as file:
                torch.save({"params": block, "results": results}, file)
                file.flush()
                os.fsync(file.fileno())
            results.clear()

    return after_step
