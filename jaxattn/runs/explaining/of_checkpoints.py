"""`Checkpoints.explain`: the parts of an account that need no training."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy import stats

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.analysis.accounts.facts import Account, Part, TakenShortcut, Transition, When
from jaxattn.analysis.accounts.wording import counted, percent
from jaxattn.analysis.rules import Finder, followed_rules
from jaxattn.probes import Accuracy, Probe
from jaxattn.probes.behaviour import TopAnswers
from jaxattn.runs.explaining import stored
from jaxattn.runs.explaining.behaviour import as_taken
from jaxattn.runs.explaining.carriers import Moment, carrying_heads
from jaxattn.runs.explaining.parts import Undecided, with_part
from jaxattn.runs.measure import measure
from jaxattn.runtime.progress import Reporter
from jaxattn.settings.phases import PhaseRules

if TYPE_CHECKING:
    from jaxattn.runs.checkpoints.series import Checkpoints

_RULES = PhaseRules(hold=1)  # Checkpoints lie far apart.
_RISK = 0.001  # That guessing passes for skill.
_NEEDS_TRAINING: dict[Part, str] = dict.fromkeys(
    ("causes", "data"), "This needs the model to be trained again, which checkpoints do not allow."
)


def explain_checkpoints(series: "Checkpoints", progress: bool) -> Explanation:
    say = Reporter(progress).say
    say("Its answers at each checkpoint.")
    answers = series.replay(Accuracy(), progress=progress).isel(member=0)
    top = measure(replace(series._history), [TopAnswers()], None, None, progress)
    answers["top_answer"] = top.top_answer.isel(member=0).variable
    account = Account(member=0, gaps=_NEEDS_TRAINING)
    account = with_part(account, "shortcuts", partial(_shortcuts, series, answers))
    account = with_part(account, "transition", partial(_transition, series, answers))
    say("The heads that carry its answer.")
    account = with_part(account, "heads", partial(_heads, series, account, answers))
    if series.path:
        stored.store(series.path / stored.FOLDER, [account], stored.series_stamp(series))
    return Explanation([account])


def _shortcuts(series: "Checkpoints", answers: xr.Dataset) -> list[TakenShortcut]:
    task = series.task
    finder = Finder(series.examples, series.examples, task.vocabulary, task.outputs)
    said = answers.top_answer.transpose("step", ...).values.astype(int)
    found = followed_rules(finder, said, series.steps, 0, _RULES)
    least = 1 / task.answer_count + _RULES.chance_margin
    taken = [as_taken(rule) for rule, _ in found if rule.accuracy > least]
    if not taken:
        prompts = counted(len(series.examples), "prompt")
        raise Undecided(
            f"No simple rule was found on {prompts}. Finding one takes a hundred or so."
        )
    return taken


def _transition(series: "Checkpoints", answers: xr.Dataset) -> Transition:
    if not series.task.has_answers:
        raise Undecided("The prompts have no answers, so there is no rule to judge. Give some.")
    steps = series.steps
    accuracy = answers.accuracy.values
    prompts = f"the {counted(len(series.examples), 'prompt')}"
    goal = f"reached {percent(_RULES.systematic)} on {prompts}"
    failing = np.flatnonzero(~(accuracy >= _RULES.systematic))
    if not len(failing):
        raise Undecided(f"It had {goal} at its first checkpoint already.")
    if failing[-1] == len(steps) - 1:
        raise Undecided(
            f"It had not {goal} by step {steps[-1]:,}. It gets {percent(accuracy[-1])} right, "
            f"against {percent(accuracy[0])} at the first checkpoint."
        )
    return Transition(
        step=steps[failing[-1] + 1],
        low=steps[failing[-1]] + 1,
        high=steps[failing[-1] + 1],
        basis="as far as checkpoints tell",
        goal=goal,
        examples="them",
        accuracy=accuracy[-1],
        baseline=accuracy[0],
        baseline_name="at the first checkpoint",
    )


def _heads(series: "Checkpoints", account: Account, answers: xr.Dataset) -> dict[str, Any]:
    """Only at checkpoints that beat guessing: the last one, and the last before any transition."""
    tokens = int(np.asarray(series.examples.mask).sum())
    right = np.round(answers.token_accuracy.fillna(0).values * tokens).astype(int)
    by_luck = stats.binom.sf(right - 1, tokens, 1 / series.task.answer_count)
    skilled = [step for step, risk in zip(series.steps, by_luck, strict=True) if risk < _RISK]
    moments: dict[When, Moment] = {}
    turn = account.transition.step if account.transition else 0
    earlier = [step for step in skilled if step < turn]
    if earlier:
        moments["before"] = Moment(earlier[-1])
    if series.steps[-1] in skilled:
        moments["after"] = Moment(series.steps[-1])

    def at_step(probe: Probe, step: int) -> xr.Dataset:
        return measure(replace(series._history), [probe], [step], None).isel(member=0, step=0)

    return carrying_heads(at_step, moments, has_classes=True)
