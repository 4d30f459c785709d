"""Simple rules that need nothing from a task, and the test of whether a model follows them.

Every rule reads one feature of the input and maps it to an answer. A right answer says nothing of
how it was found, so rules must explain the model's wrong ones.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxattn.analysis.compound_rules import Rule, compound_feature, fitted_table, promising_rules
from jaxattn.analysis.questions import Questions
from jaxattn.analysis.spans import segment
from jaxattn.analysis.timeline import Shortcut
from jaxattn.heuristics import ABSTAIN
from jaxattn.settings.phases import PhaseRules

if TYPE_CHECKING:
    from jaxattn.examples import Example

_MOST_POSITIONS = 256
_MOST_QUESTIONS = 16_384
_MOST_SCREENED = 4096
_MOST_AT_ONCE = 3
_LEAST_CONFLICTS = 20
_LEAST_EXPLAINED = 10  # Wrong answers that one of several rules must explain by itself.
_STANDARD_ERRORS = 4  # Hundreds of rules are tried at each step.
_LEAST_GAIN = 0.3  # Of the way from the shuffled agreement to 1.
_WITHOUT_EXCEPTION = 0.95
_PRICE_OF_A_TABLE = 0.1  # A table can imitate a copy or a constant, so it must do clearly better.
_COPYING = ("copy", "commonest")  # The other kinds of rule are fitted.

Answers = Int[np.ndarray, " question"]


class Match(NamedTuple):
    """A rule beside a model's answers. `mapping` takes the rule's feature to an output."""

    rule: Rule
    mapping: Int[np.ndarray, " feature"]
    agreement: float
    shuffled: float
    errors_explained: float


class Finder:
    """Tries every rule on a model's answers. It fits on one half, and judges on the other."""

    def __init__(
        self,
        held_out: "Example",
        trained: "Example",
        vocabulary: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        output_of = {text: output for output, text in enumerate(outputs)}
        # A mapping's last entry is for the feature ABSTAIN.
        self._as_output = np.array(
            [*(output_of.get(text, ABSTAIN) for text in vocabulary), ABSTAIN]
        )
        self.vocabulary = vocabulary
        self.outputs = outputs
        self._asked = Questions.of(held_out, _MOST_QUESTIONS)
        self._trained = Questions.of(trained, _MOST_QUESTIONS)
        self._is_judged = self._asked.example % 2 == 1
        places = self._asked.places(_MOST_POSITIONS)
        rules = [Rule("constant"), *(Rule("copy", *place) for place in places), Rule("commonest")]
        rules += [Rule("table", *place) for place in places]
        rules += promising_rules(Questions.of(trained, _MOST_SCREENED), len(vocabulary))
        self._features = {rule: self._feature(self._asked, rule) for rule in rules}
        self._trained_features: dict[Rule, Answers] = {}

    def followed(self, answers: Int[np.ndarray, "example answer"], least: float) -> list[Match]:
        """Several rules that together explain at `least` this share of the wrong answers.

        If there are none, the one rule with the best agreement, if that is at least as high. A
        compound rule counts only where no simple one does.
        """
        said = answers[self._asked.example, self._asked.place]
        tried = [self._match(rule, said) for rule in self._features]
        matches = [match for match in tried if match]
        simple = [match for match in matches if not match.rule.is_compound]
        several = self._several(simple, said, least)
        if several:
            return several
        alone = [match for match in matches if self._holds_alone(match, least)]
        alone.sort(key=lambda one: (one.rule.is_compound, -_priced(one.agreement, one.rule)))
        return alone[:1]

    def answers(self, match: Match, questions: Questions) -> Answers:
        return match.mapping[self._feature(questions, match.rule)]

    def accuracy(self, match: Match) -> float:
        return float(np.mean(self._guess(match) == self._asked.answer))

    def training_accuracy(self, match: Match) -> float:
        return float(np.mean(self.answers(match, self._trained) == self._trained.answer))

    def _guess(self, match: Match) -> Answers:
        return match.mapping[self._features[match.rule]]

    def _feature(self, questions: Questions, rule: Rule) -> Answers:
        """The token that the rule reads, or `ABSTAIN` where there is none."""
        if rule.is_compound:
            return compound_feature(questions, rule, len(self.vocabulary))
        if rule.position is not None:
            return questions.token_at(rule.position, rule.part)
        if rule.kind == "constant":
            return np.zeros(len(questions), int)
        return self._commonest(questions)

    def _commonest(self, questions: Questions) -> Answers:
        """Of the tokens up to the query that are answers. A tie abstains."""
        winners = np.full(len(questions), ABSTAIN)
        for index, example in enumerate(questions.example):
            tokens = questions.tokens[example, : questions.query[index] + 1].ravel()
            counts = np.bincount(tokens[self._as_output[tokens] != ABSTAIN])
            if len(counts) and np.sum(counts == counts.max()) == 1:
                winners[index] = counts.argmax()
        return winners

    def _match(self, rule: Rule, said: Answers) -> Match | None:
        mapping = self._as_output
        if rule.kind not in _COPYING:
            size = len(self.vocabulary) ** (2 if rule.kind == "pair" else 1)
            is_fitted = ~self._is_judged
            mapping = fitted_table(self._features[rule][is_fitted], said[is_fitted], size)
        guess = mapping[self._features[rule]]
        conflicts = self._conflicts(guess)
        if conflicts.sum() < _LEAST_CONFLICTS:
            return None
        agreement, shuffled = self._agreement(rule, guess[conflicts], said[conflicts])
        errors = np.sum(self._is_judged & (said != self._asked.answer))
        explained = agreement * conflicts.sum() / max(errors, 1)
        return Match(rule, mapping, agreement, shuffled, errors_explained=float(explained))

    def _conflicts(self, guess: Answers) -> Bool[np.ndarray, " question"]:
        return self._is_judged & (guess != ABSTAIN) & (guess != self._asked.answer)

    def _holds_alone(self, match: Match, least: float) -> bool:
        conflicts = self._conflicts(self._guess(match)).sum()
        if match.agreement < least or not _is_clear(match.agreement, match.shuffled, conflicts):
            return False
        # Some table roughly fits any untrained model. That is no shortcut, since it does not pay.
        is_fitted = match.rule.kind not in _COPYING
        return not is_fitted or match.agreement >= _WITHOUT_EXCEPTION or self._pays(match)

    def _several(self, matches: Sequence[Match], said: Answers, least: float) -> list[Match]:
        """Each rule in turn explains most of the wrong answers that those before it leave."""
        errors = self._is_judged & (said != self._asked.answer)
        left = errors.copy()
        chosen: list[Match] = []
        candidates = [match for match in matches if match.agreement * len(said) >= _LEAST_EXPLAINED]
        while len(chosen) < _MOST_AT_ONCE:
            gains = [self._gain(match, said, left) for match in candidates]
            ranked = [candidates[index] for index in np.argsort(gains)[::-1] if gains[index]]
            best = next((match for match in ranked if self._pays(match)), None)
            if best is None:
                break
            chosen.append(best)
            left &= self._guess(best) != said
        is_enough = len(chosen) > 1 and left.sum() <= (1 - least) * errors.sum()
        return chosen if is_enough else []

    def _gain(self, match: Match, said: Answers, left: Bool[np.ndarray, " question"]) -> float:
        """The share of the wrong answers `left` that a rule explains, or 0 if that may be luck."""
        guess = self._guess(match)
        within = left & (guess != ABSTAIN)
        hits = np.sum(guess[within] == said[within])
        if hits < _LEAST_EXPLAINED:
            return 0
        agreement, shuffled = self._agreement(match.rule, guess[within], said[within])
        if not _is_clear(agreement, shuffled, within.sum()):
            return 0
        return max(_priced(hits / left.sum(), match.rule), 0)

    def _pays(self, match: Match) -> bool:
        """Whether the rule beats its own answers, shuffled, on the training examples."""
        rule = match.rule
        if rule not in self._trained_features:
            self._trained_features[rule] = self._feature(self._trained, rule)
        guess = match.mapping[self._trained_features[rule]]
        answers = guess != ABSTAIN
        if not answers.any():
            return False
        accuracy, shuffled = self._agreement(rule, guess[answers], self._trained.answer[answers])
        return accuracy - shuffled > _STANDARD_ERRORS * _error(shuffled, answers.sum())

    def _agreement(self, rule: Rule, guess: Answers, other: Answers) -> tuple[float, float]:
        """How often two lists of answers agree, and the mean of that over shuffles."""
        outputs = len(self.outputs)
        shuffled = 1 / outputs
        if rule.kind != "constant":
            pairs = np.bincount(guess, minlength=outputs) @ np.bincount(other, minlength=outputs)
            shuffled = float(pairs) / len(guess) ** 2
        return float(np.mean(guess == other)), float(shuffled)


def _priced(share: float, rule: Rule) -> float:
    return share - _PRICE_OF_A_TABLE if rule.kind == "table" else share


def _error(share: float, count: int) -> float:
    return float(np.sqrt(max(share * (1 - share), 0) / count))


def _is_clear(agreement: float, shuffled: float, count: int) -> bool:
    margin = max(_STANDARD_ERRORS * _error(shuffled, count), _LEAST_GAIN * (1 - shuffled))
    return agreement - shuffled > margin


def followed_rules(
    finder: Finder,
    answers: Int[np.ndarray, "step example answer"],
    steps: Sequence[int],
    member: int,
    rules: PhaseRules,
) -> list[tuple[Shortcut, Match]]:
    """Each span in which a member follows a rule, with the rule as it is typically fitted there."""
    by_step = []
    for at_step in answers:
        matches = {}
        for match in finder.followed(at_step, rules.heuristic):
            constant = finder.outputs[match.mapping[0]] if match.rule.kind == "constant" else None
            matches[match.rule, constant] = match
        by_step.append(matches)

    edges = [*steps, steps[-1] + 1]
    found = []
    for key in dict.fromkeys(key for matches in by_step for key in matches):
        rule, constant = key
        is_followed = [key in matches for matches in by_step]
        for span in segment(is_followed, min(rules.hold, len(steps)), between=False):
            if not span.label:
                continue
            within = [matches[key] for matches in by_step[span.first : span.stop] if key in matches]
            typical = sorted(within, key=lambda match: match.agreement)[(len(within) - 1) // 2]
            shortcut = Shortcut(
                member=member,
                rule=rule.kind,
                position=rule.position,
                part=rule.part,
                answer=constant,
                second_position=rule.other if rule.kind == "pair" else None,
                marker=finder.vocabulary[rule.other or 0] if rule.kind == "neighbour" else None,
                start=edges[span.first],
                end=edges[span.stop],
                agreement=typical.agreement,
                agreement_shuffled=typical.shuffled,
                errors_explained=typical.errors_explained,
                accuracy=finder.accuracy(typical),
                training_accuracy=finder.training_accuracy(typical),
            )
            found.append((shortcut, typical))
    return sorted(found, key=lambda pair: pair[0].start)
