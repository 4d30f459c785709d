"""A column of text as numbered tokens, kept in batches so that it takes little memory."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Bool, Integer

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN
from jaxattn.store.task_data import narrowed
from jaxattn.tasks.data.arrays import MOST_IDS
from jaxattn.tasks.data.tables import Texts, in_batches

ByRow = Integer[np.ndarray, " row"]
Rows = Bool[np.ndarray, " row"]


class TokenColumn:
    """One column's tokens, numbered in the order in which they were first seen."""

    def __init__(
        self,
        texts: Texts,
        split: Callable[[list[str]], Sequence[Sequence[str]]] = lambda texts: list(zip(texts)),
        advance: Callable[[int], None] = lambda rows: None,
    ) -> None:
        seen: dict[str, int] = defaultdict(itertools.count().__next__)
        self._batches = []
        for batch in in_batches(texts):
            cut = split(batch)
            ids = np.fromiter(map(seen.__getitem__, itertools.chain.from_iterable(cut)), np.uint32)
            self._batches.append((narrowed(ids), np.fromiter(map(len, cut), np.int32)))
            advance(len(batch))
            if len(seen) > MOST_IDS:
                raise InputError(
                    f"a column has over {MOST_IDS:,} different tokens or labels. Cut it into "
                    "smaller ones, as with task.tokenizer=characters task.answers=sequences."
                )
        self.tokens = list(seen)
        self.lengths = np.concatenate([lengths for _, lengths in self._batches])

    def ids(self) -> ByRow:
        """Each row's number, in a column that was not cut."""
        return np.concatenate([ids for ids, _ in self._batches])

    def tokens_before_the_last(self) -> list[str]:
        occurs = np.zeros(len(self.tokens), bool)
        for ids, lengths in self._batches:
            occurs[np.delete(ids, lengths.cumsum() - 1)] = True
        return list(itertools.compress(self.tokens, occurs))

    def put(self, array: np.ndarray, names: Sequence[str], starts: ByRow, ends: ByRow) -> None:
        """Write each row's tokens from its start up to its end. One not in `names` abstains."""
        places = {name: place for place, name in enumerate(names)}
        renumbered = np.array([places.get(token, ABSTAIN) for token in self.tokens], np.int32)
        first_row = 0
        for ids, lengths in self._batches:
            rows = first_row + np.repeat(np.arange(len(lengths)), lengths)
            offsets = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
            columns = starts[rows] + offsets
            fits = columns < ends[rows]
            array[rows[fits], columns[fits]] = renumbered[ids[fits]]
            first_row += len(lengths)
