"""A study's results, and the verdict that they give on a paper's finding."""

import json
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

Comparison = Literal[">=", ">", "<=", "<"]
Role = Literal["evidence", "premise", "context"]
Verdict = Literal["reproduced", "partly", "not reproduced", "untested"]
COMPARE = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
EXPECTED = Path(__file__).with_name("expected.json")  # Written by scripts/tables/claims.py.


class Claim(pydantic.BaseModel):
    """One result of a study: a figure that was measured, and whether it meets its threshold.

    Some figures are only reported. They have no `comparison`, `threshold`, `holds` or `expected`.

    Attributes:
        study: The name of the study.
        claim: What was measured, in words.
        measured: The figure, or several by name if they are only reported.
        comparison: How the figure must compare with the threshold, as in `measured >= threshold`.
        threshold: The value with which the figure is compared.
        holds: Whether the comparison is true. It is false if the figure is NaN.
        expected: Whether it held in the recorded runs. A check that is known to fail stays in its
            study. It is None if the check is unsettled: it held at one seed, and failed at another.
        control: What a baseline gets, by its name: shuffled weights, a shortcut or a placebo.
        control_holds: Whether that meets the threshold too.
        finding: The paper's finding that this bears on.
        role: `evidence` counts toward the verdict. A `premise`, such as that the model learnt its
            task, must hold for there to be a verdict. `context` does neither.
        condition: What makes this check easier than the paper's, if anything does.
        verdict: The verdict on the finding, from all of its claims: `reproduced`, `partly`,
            `not reproduced` or `untested`.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    study: str
    claim: str
    measured: float | dict[str, float]
    comparison: Comparison | None = None
    threshold: float | None = None
    holds: bool | None = None
    expected: bool | None = None
    control: dict[str, float] | None = None
    control_holds: bool | None = None
    finding: str | None = None
    role: Role = "context"
    condition: str | None = None
    verdict: Verdict | None = None

    @property
    def is_surprise(self) -> bool:
        """Whether a check failed that should hold, or held though it is known to fail."""
        return self.expected is not None and self.holds != self.expected

    def to_json(self) -> dict[str, Any]:
        """Return it as plain data, with null for NaN and infinity, which JSON lacks."""
        return json.loads(self.model_dump_json())


def recorded_sides(study: str) -> dict[str, bool | None]:
    """Return whether each of a study's checks held at every recorded seed, at none, or at some."""
    return json.loads(EXPECTED.read_text(encoding="utf-8")).get(study, {})


class Judgement(NamedTuple):
    """A verdict, and what keeps it from being `reproduced`."""

    verdict: Verdict
    reasons: list[str]


def judge(claims: Sequence[Claim]) -> Judgement:
    """Return the verdict that these claims give on their finding."""
    unmet = [claim for claim in claims if claim.role == "premise" and not claim.holds]
    if unmet:
        return Judgement("untested", [f"a premise fails: {title(claim)}" for claim in unmet])
    evidence = [claim for claim in claims if claim.role == "evidence"]
    if not evidence:
        return Judgement("untested", ["it has no check"])
    held = [claim for claim in evidence if claim.holds]
    failed = [claim for claim in evidence if not claim.holds]
    conditions = dict.fromkeys(claim.condition for claim in held if claim.condition)
    reasons = [f"holds {condition}" for condition in conditions]
    reasons += [f"fails: {title(claim)}" for claim in failed]
    reasons += [f"its control passes too: {title(claim)}" for claim in held if claim.control_holds]
    reasons += [f"no control: {title(claim)}" for claim in held if not claim.control]
    if failed and all(claim.control_holds for claim in held):
        return Judgement("not reproduced", reasons)
    return Judgement("partly" if reasons else "reproduced", reasons)


def by_finding(claims: Iterable[Claim]) -> dict[str, list[Claim]]:
    """Group claims by their finding. Where two studies bear on one, the later study settles it."""
    groups: dict[str, list[Claim]] = {}
    for claim in claims:
        if not claim.finding:
            continue
        group = groups.setdefault(claim.finding, [])
        if group and group[0].study != claim.study:
            group.clear()
        group.append(claim)
    return groups


def title(claim: Claim) -> str:
    """Return a claim's words, without the number that orders it."""
    return claim.claim.partition(". ")[2] or claim.claim
