"""A batch of examples as single questions: one for each answer position that counts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Int

from jaxattn.heuristics import ABSTAIN

if TYPE_CHECKING:
    from jaxattn.examples import Example


@dataclass(frozen=True)
class Questions:
    """Each question has its example, its `place` along the answer's axis, and its query."""

    tokens: Int[np.ndarray, "example length part"]
    example: Int[np.ndarray, " question"]
    place: Int[np.ndarray, " question"]
    query: Int[np.ndarray, " question"]
    answer: Int[np.ndarray, " question"]

    @classmethod
    def of(cls, batch: "Example", most: int | None = None) -> "Questions":
        example, place = np.argwhere(np.asarray(batch.mask))[:most].T
        tokens = np.asarray(batch.tokens).reshape(*batch.tokens.shape[:2], -1)
        return cls(
            tokens=tokens,
            example=example,
            place=place,
            query=tokens.shape[1] - batch.answer.shape[1] + place,
            answer=np.asarray(batch.answer)[example, place],
        )

    def __len__(self) -> int:
        return len(self.example)

    def places(self, most: int) -> list[tuple[int, int | None]]:
        """The (position, part) pairs that a rule may read.

        Positions count from 0, and if that adds anything, also back from the query at -1.
        """
        _, length, parts = self.tokens.shape
        reach = min(length, most)
        positions = list(range(reach))
        if np.ptp(self.query) or reach < length:
            positions += range(-1, -reach - 1, -1)
        each = range(parts) if parts > 1 else [None]
        return [(position, part) for position in positions for part in each]

    def token_at(self, position: int, part: int | None) -> Int[np.ndarray, " question"]:
        """`ABSTAIN` where the position lies before the start, or after the query."""
        at = np.full(len(self), position) if position >= 0 else self.query + 1 + position
        is_seen = (at >= 0) & (at <= self.query)
        tokens = self.tokens[self.example, np.where(is_seen, at, 0), part or 0]
        return np.where(is_seen, tokens.astype(np.int32), ABSTAIN)

    def seen_tokens(self) -> tuple[Int[np.ndarray, " entry"], Int[np.ndarray, " entry"]]:
        """Every token up to each query, as the question's number and the token."""
        is_seen = np.arange(self.tokens.shape[1])[None] <= self.query[:, None]
        question, position = np.nonzero(is_seen)
        tokens = self.tokens[self.example[question], position]
        return np.repeat(question, tokens.shape[1]), tokens.ravel().astype(np.int32)


def describe_place(position: int, part: int | None) -> str:
    return f"position {position}" if part is None else f"position {position}, part {part}"
