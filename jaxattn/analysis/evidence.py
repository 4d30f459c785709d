"""What a verdict rests on: the sets of examples, and the tests that they allow.

A *unit* is a whole answer, or where phases go by token, one of its tokens.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxattn.analysis.levels import require_stratum
from jaxattn.heuristics import SHALLOW, are_hard, conflict_tokens, conflicts, hard_tokens
from jaxattn.settings.phases import AUTO, PhaseRules
from jaxattn.store import EvaluationSet
from jaxattn.store.evaluation_sets import HARD, HELD_OUT

if TYPE_CHECKING:
    import xarray as xr

ENOUGH = 20  # Units. Fewer cannot show an accuracy of 90%.
_LEAST_CONFLICTS = 10
_AMPLE_CONFLICTS = 50
_STANDARD_ERRORS = 3
_NUMBERS_AT_ONCE = 2**23

Results = Mapping[str, "xr.Dataset"]  # One member's, over `step`, by the name of the set.
Counts = Mapping[str, Float[np.ndarray, "sample example"]]  # How often each example is drawn.
Shares = Float[np.ndarray, "sample step"]


@dataclass(frozen=True, eq=False)
class Subset:
    """Some units of some sets, on which one result is averaged.

    Attributes:
        name: What they are, for a reader.
        result: The result that counts each example's units, such as `correct`.
        sizes: For each set, how many units each of its examples has here.
        count: How many different units that makes.
        is_fresh: Whether they are like the training examples.
        heuristic: The entry of a result that has one for each heuristic. Without it, any counts.
    """

    name: str
    result: str
    sizes: dict[str, np.ndarray]
    count: int
    is_fresh: bool = False
    heuristic: str | None = None

    def share(self, results: Results, counts: Counts) -> Shares:
        """The share of the units that the result counts, or NaN if none is drawn."""
        counted = np.zeros((1, 1))
        total = np.zeros((1, 1))
        for name, sizes in self.sizes.items():
            values = results[name][self.result].values
            if self.heuristic:
                names = results[name].indexes["heuristic"]
                values = values[:, names.get_loc(self.heuristic)]
            elif values.ndim == 3:
                values = values.max(axis=1)
            drawn = counts[name].compress(sizes > 0, axis=1)
            # These are whole numbers, which float32 sums exactly.
            parts = in_parts(values.compress(sizes > 0, axis=1))
            counted = counted + np.hstack([drawn @ part.T for part in parts])
            total = total + (drawn @ sizes[sizes > 0].astype(np.float32))[:, None]
        with np.errstate(invalid="ignore"):
            return counted / total


@dataclass(frozen=True, eq=False)
class Evidence:
    """The first of the `sets` is the run's own. The `untested` ones could not be measured."""

    rules: PhaseRules
    sets: Sequence[EvaluationSet]
    untested: Sequence[str] = field(default_factory=list)

    @property
    def held_out(self) -> EvaluationSet:
        return self.sets[0]

    @property
    def metric(self) -> str:
        return self.held_out.metric if self.rules.metric == AUTO else self.rules.metric

    @property
    def is_by_token(self) -> bool:
        return self.metric != "accuracy" and self.held_out.has_sequences

    @property
    def samples(self) -> list[EvaluationSet]:
        """The sets that are drawn as they come, and not chosen for being hard or trained on."""
        return [examples for examples in self.sets if examples.role in ("fresh", "shifted")]

    @cached_property
    def overall_tests(self) -> list[Subset]:
        """All of each set."""
        tests = []
        for examples in self.samples:
            sizes = {examples.name: self._sizes(examples)}
            tests.append(self._subset(examples.name, "right", sizes, examples.role == "fresh"))
        return tests

    @cached_property
    def hard_tests(self) -> list[Subset]:
        """The hard units of each set at each level, and those of all small levels together."""
        tests = [test for examples in self.samples for test in self._by_level(examples)]
        for is_fresh in (True, False):
            small = [test for test in tests if test.count < ENOUGH and test.is_fresh == is_fresh]
            pooled = self._pooled("the small levels", small, is_fresh)
            if len(small) > 1 and pooled.count >= ENOUGH:
                tests.append(pooled)
        for examples in self.sets:
            if examples.role == "rule":
                sizes = {examples.name: self._hard_sizes(examples)}
                name = f"the examples that {examples.name} gets wrong"
                tests.append(self._subset(name, "hard", sizes, self.held_out.role == "fresh"))
        return [test for test in tests if test.count]

    @cached_property
    def hard_count(self) -> int:
        return sum(test.count for examples in self.samples for test in self._by_level(examples))

    @cached_property
    def held_out_levels(self) -> dict[int, int]:
        """How many hard units decide at each level of the run's own set."""
        if self.rules.by is None:
            return {}
        levels = np.unique(self.held_out.strata[self.rules.by]).tolist()
        tests = self._by_level(self.held_out)
        return {level: test.count for level, test in zip(levels, tests, strict=True)}

    @cached_property
    def fresh(self) -> Subset:
        """All that is like the training examples, and is not among them."""
        sizes = {}
        for examples in self.samples:
            is_fresh = self._are_fresh(examples)
            if "seen_in_training" in examples.heuristics:
                is_fresh &= (examples.heuristics["seen_in_training"] < 0).all(axis=1)
            if is_fresh.any():
                sizes[examples.name] = self._sizes(examples) * is_fresh
        return self._subset("fresh examples", "right", sizes, is_fresh=True)

    @cached_property
    def heuristics(self) -> dict[str, Subset]:
        """Where each heuristic is wrong. Declared ones come first, and the shallow model last."""
        declared = {name for examples in self.samples for name in examples.heuristics} - {SHALLOW}
        subsets = {name: self._where_wrong(name) for name in sorted(declared)}
        for examples in self.sets:
            if examples.role == "rule":
                subsets[examples.name] = self._where_all_are_wrong(examples)
        subsets[SHALLOW] = self._where_wrong(SHALLOW)
        return {name: one for name, one in subsets.items() if one.count >= _LEAST_CONFLICTS}

    def where_right(self, wrong: Subset) -> Subset:
        """The other units of the sets in which a heuristic has these `wrong` answers."""
        by_name = {examples.name: examples for examples in self.sets}
        sizes = {name: self._sizes(by_name[name]) * (one == 0) for name, one in wrong.sizes.items()}
        return self._subset("", "right", sizes)

    def bar(self, test: Subset) -> float:
        """The share that passes. A few units fail only if they are clearly below the threshold."""
        if test.count >= ENOUGH:
            return self.rules.systematic
        return self.clearly_below(test)

    def clearly_below(self, test: Subset) -> float:
        threshold = self.rules.systematic
        variance = max(threshold * (1 - threshold), 0.01) / test.count
        return threshold - _STANDARD_ERRORS * variance**0.5

    @cached_property
    def ceiling(self) -> float:
        """The best accuracy that is possible, as far as is known."""
        examples = self.held_out
        of_strategies = examples.baselines.get(self.metric, {})
        if examples.ideal_strategy in of_strategies:
            return of_strategies[examples.ideal_strategy]
        if self.is_by_token or examples.answer.dtype.kind == "f":
            return 1.0
        # Equal inputs with different answers cannot all be got right.
        inputs = examples.input_numbers()
        rows = np.column_stack([inputs, np.where(examples.mask, examples.answer, 0)])
        pairs, counts = np.unique(rows, axis=0, return_counts=True)
        best = np.zeros(inputs.max() + 1)
        np.maximum.at(best, pairs[:, 0], counts)
        return float(best.sum() / len(examples))

    @property
    def doubt(self) -> str:
        """Why no member can be called systematic, or nothing if one can."""
        if self.untested:
            return (
                f"The model was not run on {' and '.join(self.untested)}. Let phases be located "
                "where the run was trained, and trust its code if it has any."
            )
        if self.ceiling < self.rules.systematic:
            return (
                f"The best possible {self.metric} is {self.ceiling:.2f}, so "
                f"{self.rules.systematic:g} cannot be reached. Set phases.systematic lower, or "
                "judge by the loss."
            )
        if self.hard_count < ENOUGH:
            return (
                f"Only {self.hard_count} different examples are left that no shortcut gets right, "
                f"and a verdict needs {ENOUGH}. Evaluate on more, or on harder ones."
            )
        return ""

    def _by_level(self, examples: EvaluationSet) -> list[Subset]:
        parts = [examples]
        if examples.name == HELD_OUT:
            parts += [other for other in self.sets if other.name == HARD]
        hard = {part.name: self._hard_sizes(part) for part in parts}
        stratum = self.rules.by
        require_stratum(self.held_out, stratum)
        if stratum is None or stratum not in examples.strata:
            is_fresh = bool(self._are_fresh(examples).all())
            return [self._subset(f"the hard examples of {examples.name}", "hard", hard, is_fresh)]

        tests = []
        for level in np.unique(examples.strata[stratum]).tolist():
            sizes = {part.name: hard[part.name] * (part.strata[stratum] == level) for part in parts}
            is_fresh = bool(self._are_fresh(examples)[examples.strata[stratum] == level].all())
            name = f"the hard examples of {examples.name} at {stratum} {level}"
            tests.append(self._subset(name, "hard", sizes, is_fresh))
        return tests

    def _are_fresh(self, examples: EvaluationSet) -> np.ndarray:
        if examples.trained_levels is not None and examples.difficulty in examples.strata:
            return np.isin(examples.strata[examples.difficulty], examples.trained_levels)
        return np.full(len(examples), examples.role == "fresh")

    def _sizes(self, examples: EvaluationSet) -> np.ndarray:
        return examples.mask.sum(axis=1) if self.is_by_token else np.ones(len(examples), int)

    def _hard_sizes(self, examples: EvaluationSet) -> np.ndarray:
        if self.is_by_token:
            return hard_tokens(examples).sum(axis=1)
        return are_hard(examples).astype(int)

    def _conflicts(self, heuristic: str, sets: Sequence[EvaluationSet]) -> Subset:
        sizes = {}
        for examples in sets:
            if heuristic not in examples.heuristics:
                continue
            if self.is_by_token:
                sizes[examples.name] = conflict_tokens(examples, heuristic).sum(axis=1)
            else:
                sizes[examples.name] = conflicts(examples, heuristic).astype(int)
        return replace(self._subset(heuristic, "agrees", sizes), heuristic=heuristic)

    def _where_wrong(self, heuristic: str) -> Subset:
        """Further hard examples lean toward the rare levels, so they only make up for a lack."""
        sampled = self._conflicts(heuristic, self.samples)
        if sampled.count >= _AMPLE_CONFLICTS:
            return sampled
        further = [examples for examples in self.sets if examples.role == "hard"]
        return self._conflicts(heuristic, [*self.samples, *further])

    def _where_all_are_wrong(self, examples: EvaluationSet) -> Subset:
        each = [self._conflicts(name, [examples]) for name in examples.heuristics]
        sizes = np.min([one.sizes[examples.name] for one in each], axis=0)
        return self._subset(examples.name, "agrees", {examples.name: sizes})

    def _pooled(self, name: str, tests: Sequence[Subset], is_fresh: bool) -> Subset:
        sizes: dict[str, np.ndarray] = {}
        for test in tests:
            for of_set, own in test.sizes.items():
                sizes[of_set] = sizes.get(of_set, 0) + own
        return self._subset(name, "hard", sizes, is_fresh)

    def _subset(
        self, name: str, counted: str, sizes: dict[str, np.ndarray], is_fresh: bool = False
    ) -> Subset:
        results = {"right": "correct", "hard": "correct", "agrees": "agrees"}
        if self.is_by_token:
            results = {"right": "tokens_right", "hard": "hard_tokens_right"}
            results["agrees"] = "tokens_agreeing"
        count = 0
        for examples in self.sets:
            if examples.name in sizes:
                # A table's repeats are one fact. A sampler's are its own distribution.
                is_counted = examples.are_distinct() if self.held_out.counts else True
                count += int(np.sum(sizes[examples.name] * is_counted))
        return Subset(name, results[counted], sizes, count, is_fresh)


def in_parts(rows: np.ndarray) -> Iterator[Float[np.ndarray, "row example"]]:
    """A few rows at a time as floats, so that memory stays small with many examples."""
    size = max(1, _NUMBERS_AT_ONCE // max(1, rows.shape[1]))
    for start in range(0, len(rows), size):
        yield rows[start : start + size].astype(np.float32)


def each_once(results: Results) -> Counts:
    return {name: np.ones((1, one.sizes["example"]), np.float32) for name, one in results.items()}
