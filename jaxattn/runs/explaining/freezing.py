"""Whether the carrying heads caused the transition: forks that freeze them, or a placebo."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxattn.analysis.accounts.facts import Account, Cause
from jaxattn.analysis.timeline import Timeline
from jaxattn.runs.explaining.parts import Undecided, require_transition

if TYPE_CHECKING:
    from jaxattn.runs.run import Run

PAIRS = 5  # Fewer seeds than this are repeated on fresh batches.
_EVALUATIONS = 50
_COMPARISONS = (("frozen", "control"), ("placebo", "control"), ("frozen", "placebo"))


class Trial(NamedTuple):
    """One member's part in the experiment: its fork step, and the heads that each arm freezes."""

    timeline: Timeline
    start: int
    arms: dict[str, list[str]]


def trial_of(account: Account) -> Trial:
    """The fork begins where the shortcut ends, and at the latest halfway to the transition."""
    timeline = account.timeline
    assert timeline
    turn = require_transition(timeline)
    carriers = [carrier.name for carrier in account.heads if carrier.when == "after"]
    if not carriers:
        raise Undecided("No head was frozen, since none was found to carry the answer.")
    shares = account.shares["after"]
    idle = sorted(shares.keys() - set(carriers), key=lambda name: (abs(shares[name]), name))
    if not idle:
        carriers, idle = carriers[:1], carriers[1:]
    if not idle:
        raise Undecided("The model has only one head, so there is no placebo to compare it with.")

    carriers = carriers[: len(idle)]
    placebos: list[str] = []
    for carrier in carriers:
        left = [name for name in idle if name not in placebos]
        in_its_layer = [name for name in left if _place(name)[0] == _place(carrier)[0]]
        placebos.append((in_its_layer or left)[0])
    halfway = (timeline.first_step + turn) // 2
    start = max(timeline.first_step, min(timeline.heuristic_end or 0, halfway))
    return Trial(timeline, start, {"frozen": carriers, "placebo": placebos})


def _place(name: str) -> list[int]:
    return [int(number) for number in name.removeprefix("L").split("H")]


def causes_of(
    run: "Run", trials: Sequence[Trial], folder: Path, progress: bool
) -> dict[int, list[Cause]]:
    """Fork the seeds of one condition. A fork that is in `folder` already is used again."""
    by_member = {trial.timeline.member: trial for trial in trials}
    settings = run.member_settings(trials[0].timeline.member)
    overrides = _overrides(trials, settings)
    has_fresh_batches = settings["train"]["batch"] != "all" and not settings["train"]["fixed_batch"]
    repeats = math.ceil(PAIRS / len(trials)) if has_fresh_batches and len(trials) < PAIRS else None
    arms = {
        arm: {
            member: {"train.steering": _steering(run, trial, arm)}
            for member, trial in by_member.items()
        }
        for arm in ("frozen", "placebo")
    }
    starts = {member: trial.start for member, trial in by_member.items()}

    request = json.dumps([run._records.manifest.id, starts, overrides, arms, repeats])
    name = f"freeze-{min(by_member)}-{hashlib.sha256(request.encode()).hexdigest()[:8]}"
    fork = run.fork(
        starts,
        overrides,
        arms={arm: changes.__getitem__ for arm, changes in arms.items()},
        repeats=repeats,
        members=by_member,
        out=folder / name,
        progress=progress,
    )
    causes: dict[int, list[Cause]] = {member: [] for member in by_member}
    for arm, against in _COMPARISONS:
        row = fork.compare(control=against).sel(arm=arm)
        figures: dict[str, Any] = {"arm": arm, "against": against, "fork": name}
        for key in ("delay", "low", "high"):
            figures[key] = float(row[key]) if math.isfinite(row[key]) else None
        for key in ("verdict", "pairs", "censored"):
            figures[key] = row[key].item()
        for member, trial in by_member.items():
            span = {"start": trial.start, "stop": overrides["train.steps"]}
            causes[member].append(Cause(heads=trial.arms[arm], **span, **figures))
    return causes


def _overrides(trials: Sequence[Trial], settings: dict[str, Any]) -> dict[str, Any]:
    """The forks train for twice as long as the slowest parent needed, and record little."""
    latest = max(trial.timeline.transition_step or 0 for trial in trials)
    gap = max(1, 2 * latest // _EVALUATIONS)
    stop = min(settings["train"]["steps"], 2 * latest + trials[0].timeline.rules.hold * gap)
    # The comparison allows for steps that are rounded to evaluations. Locating them costs more.
    overrides: dict[str, Any] = {
        "train.steps": stop,
        "checkpoint.every": gap,
        "evaluate.every": gap,
        "evaluate.growth": 0,
        "evaluate.locate": False,
    }
    if not trials[0].timeline.criterion:  # A criterion may be a probe's result.
        overrides["evaluate.probes"] = []
    return overrides


def _steering(run: "Run", trial: Trial, arm: str) -> list[dict[str, Any]]:
    own = run.member_settings(trial.timeline.member)["train"].get("steering", [])
    return [*own, {"name": "freeze", "heads": [_place(name) for name in trial.arms[arm]]}]
