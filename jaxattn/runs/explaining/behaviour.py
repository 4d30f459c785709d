"""The parts of an account that its answers tell: the shortcuts that it took, and the rule."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from jaxattn.analysis.accounts.facts import TakenShortcut, Transition
from jaxattn.analysis.accounts.headline import goal_of, has_learnt, state_of
from jaxattn.analysis.accounts.shortcuts import in_words
from jaxattn.analysis.accounts.wording import interval, listed
from jaxattn.analysis.timeline import Phase, Shortcut, Timeline
from jaxattn.errors import InputError, JaxattnError
from jaxattn.heuristics import DESCRIPTIONS
from jaxattn.runs.explaining.parts import Undecided

if TYPE_CHECKING:
    from jaxattn.runs.run import Run

_UNTRAINED = "before training"


def shortcut_words(run: "Run", timelines: list[Timeline]) -> dict[str, str]:
    """The words for each shortcut that names a phase. Without the task's code, some are names."""
    words: dict[str, str] = {}
    for timeline in timelines:
        names = {phase.heuristic for phase in timeline.phases if phase.heuristic} - words.keys()
        if not names:
            continue
        known = DESCRIPTIONS | {rule.describe(): in_words(rule) for rule in timeline.shortcuts}
        with suppress(JaxattnError):
            known |= run.member_task(timeline.member).descriptions
        for name in names:
            parts = [name] if name in known else name.split(" or ")
            words[name] = listed([known.get(part, f"following {part}") for part in parts], "or")
    return words


def shortcuts_taken(run: "Run", timeline: Timeline) -> list[TakenShortcut]:
    """Those that name its phases. If none does, simple rules are searched for."""
    phases = [phase for phase in timeline.phases if phase.heuristic]
    words = shortcut_words(run, [timeline])
    taken = [one for phase in phases for one in _of_phase(run, timeline, phase, words)]
    taken = [one for one in taken if _was_learnt(one, timeline)]
    if taken:
        return taken

    examples = run.member_examples(timeline.member)
    if examples.answer.dtype.kind == "f":
        raise Undecided("Shortcuts are not looked for, since its answers are real numbers.")
    # Some rule fits even an untrained model. That is no shortcut, since it does not pay.
    least = examples.chance + timeline.rules.chance_margin
    found = [one for one in run.shortcuts([timeline.member]) if one.training_accuracy > least]
    taken = [one for one in map(as_taken, found) if _was_learnt(one, timeline)]
    if taken:
        return taken
    raise Undecided("No shortcut was found, among those that the task names and simple rules.")


def _was_learnt(shortcut: TakenShortcut, timeline: Timeline) -> bool:
    """A rule that a model follows from its initial weights on, and no more closely, is luck."""
    if shortcut.start > 0:
        return True
    has_grown = shortcut.strength > shortcut.baseline + timeline.rules.chance_margin
    return shortcut.baseline_name == _UNTRAINED and has_grown


def as_taken(rule: Shortcut) -> TakenShortcut:
    return TakenShortcut(
        name=rule.describe(),
        words=in_words(rule),
        start=rule.start,
        end=rule.end,
        strength=rule.agreement,
        baseline=rule.agreement_shuffled,
        baseline_name="with its answers shuffled",
    )


def _of_phase(
    run: "Run", timeline: Timeline, phase: Phase, words: dict[str, str]
) -> list[TakenShortcut]:
    name = phase.heuristic or ""
    span = {"start": phase.start, "end": phase.end}
    metrics = own_metrics(run, timeline)
    for result, axis in (("heuristic_agreement", "heuristic"), ("strategy_weight", "strategy")):
        if result not in metrics or name not in metrics[axis]:
            continue
        curve = metrics[result].sel({axis: name})
        within = curve.sel(step=slice(phase.start, phase.end - 1)).dropna("step")
        if not within.size:  # The phase is a parent's.
            return []
        baseline = float(curve[0])
        baseline_name = _UNTRAINED
        if timeline.first_step or np.isnan(baseline):
            baseline = run.member_examples(timeline.member).chance
            baseline_name = "for a guess"
        taken = TakenShortcut(
            name=name,
            words=words[name],
            measure="agreement" if axis == "heuristic" else "weight",
            strength=float(within.median()),
            baseline=baseline,
            baseline_name=baseline_name,
            start=phase.start,
            end=phase.end,
        )
        return [taken]
    return [
        as_taken(rule).model_copy(update=span)
        for rule in timeline.shortcuts
        if rule.describe() in name.split(" or ") and rule.start < phase.end
    ]


def own_metrics(run: "Run", timeline: Timeline) -> xr.Dataset:
    metrics = run.metrics.sel(member=timeline.member)
    return metrics.isel(step=metrics.loss.notnull().values)


def transition_of(run: "Run", timeline: Timeline) -> Transition:
    if not has_learnt(timeline):
        raise Undecided(_what_became_of(timeline))
    examples = run.member_examples(timeline.member)
    metrics = own_metrics(run, timeline)
    result = "accuracy"
    which = "the evaluation examples"
    if timeline.unit == "token" or examples.metric != "accuracy":
        result = "token_accuracy"
        which = "the evaluation tokens"
    elif examples.heuristics and np.isfinite(metrics.hard_accuracy[-1]):
        result = "hard_accuracy"
        which = "the examples that no shortcut solves"
    curve = metrics[result]
    if f"{result}_by_set" in metrics:  # These are of the weights alone, without any steering.
        curve = metrics[f"{result}_by_set"].sel(set=examples.name)

    low, high = timeline.phases[-1].start_interval or (None, None)
    return Transition(
        step=timeline.phases[-1].start,
        low=low,
        high=high,
        basis="95% interval for this one seed",
        goal=goal_of([timeline]),
        examples=which,
        accuracy=float(curve[-1]),
        baseline=float(curve[0]),
        baseline_name="at the fork" if timeline.first_step else _UNTRAINED,
        sets=timeline.sets,
        harder=_under_harder_settings(run, timeline),
        chance=examples.chance,
    )


def _what_became_of(timeline: Timeline) -> str:
    text = f"It {state_of(timeline).format(has='has')}"
    if timeline.outcome == "narrow":
        phase = timeline.phases[-1]
        text += f", from step {phase.start:,}"
        if phase.start_interval:
            text += f" (95% interval: {interval(*phase.start_interval)})"
    return f"{text}. {timeline.reason}".strip()


def _under_harder_settings(run: "Run", timeline: Timeline) -> dict[str, float]:
    """The accuracy of the weights alone where no shortcut works, at the worst level."""
    member = timeline.member
    by_level = f"hard_accuracy_by_{timeline.rules.by}"
    unsteered: dict[str, list] = {"train.steering": []} if timeline.describe_steering() else {}
    accuracies = {}
    for name, settings in run.member_task(member).harder_settings.items():
        overrides = {"task": settings} | unsteered
        try:
            results = run.replay(
                "accuracy", [timeline.last_step or 0], [member], overrides=overrides
            )
        except InputError:  # Such as an encoding that has no rows for longer inputs.
            continue
        worst = results.get(by_level, results.hard_accuracy).min()
        if np.isfinite(worst):
            accuracies[name] = float(worst)
    return accuracies
