"""The shortcut that nobody named: a softmax regression on which tokens stand where.

It has a weight for each token at each position, and for each token's count. What it gets wrong is
hard, after Clark et al. (arXiv 1909.03683) and Le Bras et al. (arXiv 2002.04108).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Int

from jaxattn.analysis.questions import Questions, describe_place
from jaxattn.heuristics import ABSTAIN

if TYPE_CHECKING:
    from scipy import sparse

    from jaxattn.examples import Example

_REACH = 32  # Positions from each end.
_MOST_QUESTIONS = 16_384
_MOST_LOGITS = 2**19  # Questions times outputs.
_MOST_WEIGHTS = 2**20
_MOST_COUNTED = 2**22  # Tokens that are counted, over all questions.
_PENALTY = 1e-4
_WEAK_PENALTY = 1e-8
_NEARLY_SOLVED = 0.95
_MOST_NAMED = 3
_LEAST_NAMED_SHARE = 0.3  # Of the strongest feature's effect.


class ShallowModel:
    """It is fitted on training examples as it is made.

    Attributes:
        training_accuracy: The share of those examples' answer positions that it gets right.
    """

    def __init__(self, trained: "Example", vocabulary: Sequence[str], outputs: int) -> None:
        most = min(_MOST_QUESTIONS, _MOST_COUNTED // trained.tokens[0].size)
        questions = Questions.of(trained, max(256, min(most, _MOST_LOGITS // outputs)))
        self._vocabulary = vocabulary
        self._places = questions.places(_REACH)
        self._columns = self._useful_columns(questions, _MOST_WEIGHTS // outputs)
        features = self._features(questions)[:, self._columns]
        start = np.zeros((len(self._columns) + 1, outputs))
        self._weights = _fitted(features, questions.answer, _PENALTY, start)
        self.training_accuracy = float(np.mean(self.answers(questions) == questions.answer))
        if _NEARLY_SOLVED <= self.training_accuracy < 1:
            # A rule such as a threshold on a sum needs large weights.
            weights = _fitted(features, questions.answer, _WEAK_PENALTY, self._weights)
            accuracy = np.mean(_logits(features, weights).argmax(axis=1) == questions.answer)
            if accuracy == 1:
                self._weights = weights
                self.training_accuracy = 1.0
        self._effects = self._effect_of_each_feature(features)

    def answers(self, questions: Questions) -> Int[np.ndarray, " question"]:
        features = self._features(questions)[:, self._columns]
        size = max(1, 8 * _MOST_LOGITS // self._weights.shape[1])
        parts = [features[start : start + size] for start in range(0, len(questions), size)]
        return np.concatenate([_logits(part, self._weights).argmax(axis=1) for part in parts])

    def describe(self) -> str:
        """What moves its logits most, as in `position 0 and the count of x`."""
        names = sorted(self._effects, key=lambda name: -self._effects[name])
        strongest = max(self._effects.values(), default=0)
        strong = [name for name in names if self._effects[name] >= _LEAST_NAMED_SHARE * strongest]
        named = strong[:_MOST_NAMED]
        if len(strong) > _MOST_NAMED:
            named.append(f"{len(strong) - _MOST_NAMED} more")
        if len(named) < 2:
            return named[0] if named else "nothing"
        return f"{', '.join(named[:-1])} and {named[-1]}"

    def _features(self, questions: Questions) -> "sparse.csr_array":
        """A block of columns for each place, and last one for the counts."""
        from scipy import sparse

        size = len(self._vocabulary)
        counted, tokens = questions.seen_tokens()
        rows = [counted]
        columns = [len(self._places) * size + tokens]
        for block, place in enumerate(self._places):
            tokens = questions.token_at(*place)
            (present,) = np.nonzero(tokens != ABSTAIN)
            rows.append(present)
            columns.append(block * size + tokens[present])
        entries = (np.concatenate(rows), np.concatenate(columns))
        shape = (len(questions), (len(self._places) + 1) * size)
        return sparse.csr_array((np.ones(len(entries[0]), np.float32), entries), shape=shape)

    def _useful_columns(self, questions: Questions, most: int) -> Int[np.ndarray, " column"]:
        """The commonest that vary. A token that has one position needs no count."""
        features = self._features(questions)
        totals = features.sum(axis=0).reshape(len(self._places) + 1, -1)
        is_useful = totals > 1
        is_useful[:-1] &= totals[:-1] < len(questions)
        is_useful[-1] &= totals[-1] > totals[:-1].max(axis=0)
        by_frequency = np.argsort(-totals.ravel(), kind="stable")
        return np.sort(by_frequency[is_useful.ravel()[by_frequency]][:most])

    def _effect_of_each_feature(self, features: "sparse.csr_array") -> dict[str, float]:
        """How far each place, and each token's count, moves the logits between questions."""
        blocks, tokens = np.divmod(self._columns, len(self._vocabulary))
        sample = features[:2048].tocsc()
        names = np.array([self._name(*column) for column in zip(blocks, tokens, strict=True)])
        effects = {}
        for name in dict.fromkeys(names.tolist()):
            (columns,) = np.nonzero(names == name)
            logits = sample[:, columns] @ self._weights[columns]
            effects[name] = float(np.abs(logits - logits.mean(axis=0)).mean())
        return effects

    def _name(self, block: int, token: int) -> str:
        if block < len(self._places):
            return describe_place(*self._places[block])
        return f"the count of {self._vocabulary[token]}"


def _logits(features: "sparse.csr_array", weights: np.ndarray) -> Float[np.ndarray, "row output"]:
    """The last row of the weights is the bias."""
    return features @ weights[:-1] + weights[-1]


def _fitted(
    features: "sparse.csr_array",
    answers: Int[np.ndarray, " question"],
    penalty: float,
    start: Float[np.ndarray, "feature output"],
) -> Float[np.ndarray, "feature output"]:
    from scipy import optimize, special

    rows = np.arange(len(answers))
    features = features.astype(float)
    transposed = features.T.tocsr()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(start.shape)
        log_probabilities = special.log_softmax(_logits(features, weights), axis=1)
        errors = np.exp(log_probabilities)
        errors[rows, answers] -= 1
        errors /= len(answers)
        loss = penalty / 2 * np.sum(weights[:-1] ** 2) - log_probabilities[rows, answers].mean()
        gradient = np.vstack([transposed @ errors + penalty * weights[:-1], errors.sum(axis=0)])
        return loss, gradient.ravel()

    options = {"maxiter": 150, "ftol": 1e-6, "gtol": 1e-8}
    found = optimize.minimize(
        loss_and_gradient, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return found.x.reshape(start.shape)
