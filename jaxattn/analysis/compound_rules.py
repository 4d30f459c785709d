"""Cues that no one position shows: two positions together, or a marker's neighbour.

There are too many to try at every step, so only those that pay most on the training examples are.
"""

from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxattn.analysis.questions import Questions
from jaxattn.heuristics import ABSTAIN

_REACH = 32  # Positions from each end.
_MOST_TOKENS = 256
_OFFSETS = (1, -1, 2, -2)
_MOST_KEPT = 8
_LEAST_GAIN = 0.1  # In accuracy, over the tables of single positions.
_SOLVED = 0.99


class Rule(NamedTuple):
    """A `pair` also reads the position `other`. A `neighbour` lies `position` after that token."""

    kind: Literal["constant", "copy", "commonest", "table", "pair", "neighbour"]
    position: int | None = None
    part: int | None = None
    other: int | None = None

    @property
    def is_compound(self) -> bool:
        return self.other is not None


def compound_feature(questions: Questions, rule: Rule, tokens: int) -> Int[np.ndarray, " question"]:
    """A number below `tokens` squared, or `ABSTAIN` where there is nothing to read."""
    assert rule.position is not None and rule.other is not None
    if rule.kind == "pair":
        first = questions.token_at(rule.position, None)
        second = questions.token_at(rule.other, None)
        return np.where((first == ABSTAIN) | (second == ABSTAIN), ABSTAIN, first * tokens + second)
    is_marker = questions.tokens[..., 0] == rule.other
    marker = is_marker.argmax(axis=1)[questions.example]
    at = marker + rule.position
    is_seen = is_marker.any(axis=1)[questions.example] & (at >= 0)
    is_seen &= np.maximum(at, marker) <= questions.query
    neighbours = questions.tokens[questions.example, np.where(is_seen, at, 0), 0]
    return np.where(is_seen, neighbours.astype(np.int32), ABSTAIN)


def promising_rules(trained: Questions, tokens: int) -> list[Rule]:
    """One that solves the task is no shortcut."""
    if tokens > _MOST_TOKENS or trained.tokens.shape[2] > 1 or len(trained) < 2:
        return []
    alone = {}
    for position, _ in trained.places(_REACH):
        alone[position] = _accuracy(trained.token_at(position, None), trained)
    to_beat = {}
    for first, second in combinations(alone, 2):
        to_beat[Rule("pair", first, other=second)] = max(alone[first], alone[second])
    for marker in np.unique(trained.tokens).tolist():
        for offset in _OFFSETS:
            to_beat[Rule("neighbour", offset, other=marker)] = max(alone.values())

    gains = {}
    for rule, baseline in to_beat.items():
        accuracy = _accuracy(compound_feature(trained, rule, tokens), trained)
        if baseline + _LEAST_GAIN <= accuracy < _SOLVED:
            gains[rule] = accuracy - baseline
    return sorted(gains, key=lambda rule: -gains[rule])[:_MOST_KEPT]


def fitted_table(
    feature: Int[np.ndarray, " question"], answers: Int[np.ndarray, " question"], size: int
) -> Int[np.ndarray, " feature"]:
    """The commonest answer for each value of a feature. A last entry is for `ABSTAIN`."""
    outputs = answers.max(initial=0) + 1
    is_read = feature != ABSTAIN
    codes = feature[is_read] * np.int64(outputs) + answers[is_read]
    pairs, counts = np.unique(codes, return_counts=True)
    values, commonest = np.divmod(pairs[np.argsort(-counts, kind="stable")], outputs)
    values, firsts = np.unique(values, return_index=True)
    table = np.full(size + 1, ABSTAIN)
    table[values] = commonest[firsts]
    return table


def _accuracy(feature: Int[np.ndarray, " question"], trained: Questions) -> float:
    """Of a table that is fitted on one half of the questions, on the other."""
    half = len(trained) // 2
    table = fitted_table(feature[:half], trained.answer[:half], size=int(feature.max()) + 1)
    return float(np.mean(table[feature[half:]] == trained.answer[half:]))
