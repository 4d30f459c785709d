"""Simple rules that need nothing from a task, and the test of whether a model follows one.

Every rule reads one feature of the input and maps it to an answer. A model follows a rule if it
gives the rule's answer where that is wrong.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxattn.analysis.spans import segment
from jaxattn.analysis.timeline import Shortcut
from jaxattn.heuristics import ABSTAIN
from jaxattn.settings.phases import PhaseRules

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.examples import Example

Kind = Literal["constant", "copy", "commonest", "table"]
_MOST_POSITIONS = 256
_MOST_QUESTIONS = 16_384
_LEAST_CONFLICTS = 20
_STANDARD_ERRORS = 4  # Hundreds of rules are tried at each step.
_LEAST_GAIN = 0.3  # Of the way from the shuffled agreement to 1.
_WITHOUT_EXCEPTION = 0.95
_PRICE_OF_A_TABLE = 0.1  # A table can imitate a copy or a constant, so it must do clearly better.


class Rule(NamedTuple):
    kind: Kind
    position: int | None = None
    part: int | None = None


class Match(NamedTuple):
    """A rule that a model follows. `mapping` takes the rule's feature to an output."""

    rule: Rule
    mapping: Int[np.ndarray, " feature"]
    agreement: float
    shuffled: float


@dataclass(frozen=True)
class Questions:
    """Each answer position that counts in some examples, with the tokens that it may read."""

    tokens: Int[np.ndarray, "example length part"]
    example: Int[np.ndarray, " question"]
    place: Int[np.ndarray, " question"]  # Along the answer's axis.
    query: Int[np.ndarray, " question"]
    answer: Int[np.ndarray, " question"]

    @classmethod
    def of(cls, batch: "Example", most: int | None = _MOST_QUESTIONS) -> "Questions":
        example, place = (axis[:most] for axis in np.nonzero(np.asarray(batch.mask)))
        tokens = np.asarray(batch.tokens).reshape(*batch.tokens.shape[:2], -1)
        query = tokens.shape[1] - batch.answer.shape[1] + place
        return cls(tokens, example, place, query, np.asarray(batch.answer)[example, place])

    def rules(self) -> list[Rule]:
        """From the end only if the queries differ in position, since else that adds nothing."""
        reach = min(self.tokens.shape[1], _MOST_POSITIONS)
        parts = self.tokens.shape[2]
        is_covered = np.ptp(self.query) == 0 and reach == self.tokens.shape[1]
        positions = [*range(reach), *(() if is_covered else range(-1, -reach - 1, -1))]
        places = [(at, part if parts > 1 else None) for at in positions for part in range(parts)]
        copies, tables = ([Rule(kind, *place) for place in places] for kind in ("copy", "table"))
        return [Rule("constant"), *copies, Rule("commonest"), *tables]

    def feature(self, rule: Rule, as_output: np.ndarray) -> Int[np.ndarray, " question"]:
        """The token that the rule reads, or `ABSTAIN` where there is none."""
        if rule.position is None:
            is_constant = rule.kind == "constant"
            return np.zeros_like(self.query) if is_constant else self._commonest(as_output)
        at = rule.position + (self.query + 1) * (rule.position < 0)
        is_inside = (at >= 0) & (at < self.tokens.shape[1])
        return np.where(
            is_inside, self.tokens[self.example, at * is_inside, rule.part or 0], ABSTAIN
        )

    def _commonest(self, as_output: np.ndarray) -> Int[np.ndarray, " question"]:
        """Of the tokens up to the query that are answers. A tie abstains."""

        def of(tokens: np.ndarray) -> int:
            kinds, counts = np.unique(tokens[as_output[tokens] != ABSTAIN], return_counts=True)
            winners = kinds[counts == counts.max(initial=0)]
            return winners[0] if len(winners) == 1 else ABSTAIN

        seen = (self.tokens[e, : q + 1] for e, q in zip(self.example, self.query, strict=True))
        return np.array(list(map(of, seen)))


class Finder:
    """Tries every rule on a model's answers. It fits on one half, and judges on the other."""

    def __init__(
        self,
        held_out: "Example",
        trained: "Example",
        vocabulary: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        places = {text: output for output, text in enumerate(outputs)}
        # A mapping's last entry is for the feature ABSTAIN.
        self.as_output = np.array([*(places.get(text, ABSTAIN) for text in vocabulary), ABSTAIN])
        self.outputs = len(outputs)
        self.held_out = held_out
        self.asked = Questions.of(held_out)
        self.trained = Questions.of(trained)
        self.is_judged = self.asked.example % 2 == 1
        self.features = {r: self.asked.feature(r, self.as_output) for r in self.asked.rules()}

    def best(self, answers: Int[np.ndarray, "example answer"], least: float) -> Match | None:
        """The rule that explains the answers best, if its agreement is at `least` this."""
        said = answers[self.asked.example, self.asked.place]
        found = (self._match(rule, said, least) for rule in self.features)
        return max(
            filter(None, found),
            key=lambda one: one.agreement - _PRICE_OF_A_TABLE * (one.rule.kind == "table"),
            default=None,
        )

    def guesses(self, match: Match) -> Int[np.ndarray, "example answer"]:
        """The rule's answers to the held-out examples, as a heuristic gives them."""
        every = Questions.of(self.held_out, None)
        feature = every.feature(match.rule, self.as_output)
        guesses = np.zeros(self.held_out.answer.shape, int)
        guesses[every.example, every.place] = match.mapping[feature]
        return guesses

    def accuracy(self, match: Match) -> float:
        return float(np.mean(match.mapping[self.features[match.rule]] == self.asked.answer))

    def _match(self, rule: Rule, said: Int[np.ndarray, " question"], least: float) -> Match | None:
        feature = self.features[rule]
        is_fitted = rule.kind in ("constant", "table")
        mapping = self._fit(feature, said, ~self.is_judged) if is_fitted else self.as_output
        guess = mapping[feature]
        conflicts = self.is_judged & (guess != ABSTAIN) & (guess != self.asked.answer)
        if conflicts.sum() < _LEAST_CONFLICTS:
            return None
        agreement, shuffled, error = self._agreement(rule, guess[conflicts], said[conflicts])
        margin = max(_STANDARD_ERRORS * error, _LEAST_GAIN * (1 - shuffled))
        if agreement < least or agreement - shuffled <= margin:
            return None
        # Some table roughly fits any untrained model. That is no shortcut, since it does not pay.
        if is_fitted and agreement < _WITHOUT_EXCEPTION and not self._pays(rule, mapping):
            return None
        return Match(rule, mapping, agreement, shuffled)

    def _fit(
        self, feature: np.ndarray, said: np.ndarray, within: Bool[np.ndarray, " question"]
    ) -> Int[np.ndarray, " feature"]:
        """For each value of the feature, the model's commonest answer."""
        within = within & (feature != ABSTAIN)
        codes = feature[within] * np.int64(self.outputs) + said[within]
        pairs, counts = np.unique(codes, return_counts=True)
        values, answers = np.divmod(pairs[np.argsort(-counts, kind="stable")], self.outputs)
        values, firsts = np.unique(values, return_index=True)
        mapping = np.full(len(self.as_output), ABSTAIN)
        mapping[values] = answers[firsts]
        return mapping

    def _pays(self, rule: Rule, mapping: np.ndarray) -> bool:
        guess = mapping[self.trained.feature(rule, self.as_output)]
        answers = guess != ABSTAIN
        if not answers.any():
            return False
        accuracy, shuffled, error = self._agreement(
            rule, guess[answers], self.trained.answer[answers]
        )
        return accuracy - shuffled > _STANDARD_ERRORS * error

    def _agreement(self, rule: Rule, guess: np.ndarray, other: np.ndarray) -> tuple[float, ...]:
        """How often two sets of answers agree, the mean of that over shuffles, and its error."""
        shares = (np.bincount(one, minlength=self.outputs) / len(one) for one in (guess, other))
        shuffled = 1 / self.outputs if rule.kind == "constant" else float(np.dot(*shares))
        error = np.sqrt(max(shuffled * (1 - shuffled), 0) / len(guess))
        return float(np.mean(guess == other)), shuffled, float(error)


def followed_rules(
    finder: Finder, answers: "xr.DataArray", member: int, outputs: Sequence[str], rules: PhaseRules
) -> tuple[list[Shortcut], dict[str, np.ndarray]]:
    """The spans in which a member's answers follow one rule, and each rule's own answers."""
    steps = answers.step.values.tolist()
    edges = [*steps, steps[-1] + 1]
    matches = [finder.best(at_step, rules.heuristic) for at_step in answers.values]

    def label_of(match: Match | None) -> tuple[Rule, str | None] | None:
        if match is None:
            return None
        return match.rule, outputs[match.mapping[0]] if match.rule.kind == "constant" else None

    shortcuts = []
    guesses: dict[str, np.ndarray] = {}
    for span in segment(list(map(label_of, matches)), min(rules.hold, len(steps))):
        if span.label is None:
            continue
        rule, answer = span.label
        within = [m for m in matches[span.first : span.stop] if m and label_of(m) == span.label]
        typical = sorted(within, key=lambda match: match.agreement)[(len(within) - 1) // 2]
        shortcut = Shortcut(
            member=member,
            rule=rule.kind,
            position=rule.position,
            part=rule.part,
            answer=answer,
            start=edges[span.first],
            end=edges[span.stop],
            agreement=typical.agreement,
            agreement_shuffled=typical.shuffled,
            accuracy=finder.accuracy(typical),
        )
        shortcuts.append(shortcut)
        guesses.setdefault(shortcut.describe(), finder.guesses(typical))
    return shortcuts, guesses
