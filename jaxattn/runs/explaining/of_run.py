"""`Run.explain`: the five parts of each member's account, in turn."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.analysis.accounts.facts import Account, Cause, Part, When
from jaxattn.analysis.heads import kind_at
from jaxattn.analysis.seeds import by_condition
from jaxattn.analysis.timeline import HeadScores, Timeline
from jaxattn.errors import InputError
from jaxattn.probes import Probe
from jaxattn.runs.explaining import stored
from jaxattn.runs.explaining.behaviour import own_metrics, shortcuts_taken, transition_of
from jaxattn.runs.explaining.carriers import Head, Moment, carrying_heads, scores_of
from jaxattn.runs.explaining.freezing import Trial, causes_of, trial_of
from jaxattn.runs.explaining.kinds import kinds_of
from jaxattn.runs.explaining.parts import Undecided, fields_of, with_fields, with_part
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel
from jaxattn.store import EvaluationSet

if TYPE_CHECKING:
    from jaxattn.runs.run import Run

_MOST_UNASKED = 32


def explain_run(
    run: "Run", members: Iterable[int] | None, folder: Path, progress: bool
) -> Explanation:
    chosen = run._records.members(members)
    if members is None and len(chosen) > _MOST_UNASKED:
        raise InputError(
            f"Explaining trains further forks of each member, and this run has {len(chosen):,}. "
            "Choose some, as in --members 0,1,2,3,4,5."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Give --out.") from None
    timelines = run.phases()
    stamp = stored.run_stamp(run, timelines)
    kept = {tuple(accounts[0].seeds): accounts for accounts in stored.current(folder, stamp)}
    explanation = Explanation()
    for _, seeds in by_condition([timelines[member] for member in chosen]):
        accounts = kept.get(tuple(timeline.member for timeline in seeds))
        accounts = accounts or _explain_seeds(run, seeds, folder, progress)
        stored.store(folder, accounts, stamp)
        explanation += accounts
    return Explanation(sorted(explanation, key=lambda account: account.member))


def _explain_seeds(
    run: "Run", seeds: Sequence[Timeline], folder: Path, progress: bool
) -> list[Account]:
    say = Reporter(progress).say
    members = [timeline.member for timeline in seeds]
    accounts = []
    for timeline in seeds:
        member = timeline.member
        if timeline.last_step is None:
            raise InputError(f"Member {member} has no step saved yet. Train it first.")
        run.member_task(member)  # Code that is not trusted is an error, and no gap in the account.
        account = Account(member=member, seeds=members, timeline=timeline)
        say(f"Member {member}: finding its shortcuts, its heads, and the examples that moved it.")
        accounts.append(_of_one_member(run, account, timeline))
    return _with_causes(run, accounts, folder, progress)


def _of_one_member(run: "Run", account: Account, timeline: Timeline) -> Account:
    """All parts but the causes. Most of their time goes to compiling, so they run side by side."""
    account = with_part(account, "shortcuts", partial(shortcuts_taken, run, timeline))
    finders: dict[Part, Callable[[], Any]] = {
        "data": partial(kinds_of, run, timeline),
        "heads": partial(_heads, run, account, timeline),
        "transition": partial(transition_of, run, timeline),
    }
    found = in_parallel(lambda part, _: fields_of(part, finders[part]), list(finders))
    return reduce(with_fields, found, account)


def _heads(run: "Run", account: Account, timeline: Timeline) -> dict[str, Any]:
    member = timeline.member
    metrics = own_metrics(run, timeline)
    examples = run.member_examples(member)
    moments = _moments(account, timeline, metrics, examples)

    def measure(probe: Probe, step: int) -> xr.Dataset:
        return run.replay(probe, [step], [member]).isel(member=0, step=0)

    def recorded(head: Head, step: int) -> HeadScores | None:
        """Its type is the timeline's, so that every table and figure agrees."""
        scores = scores_of(metrics.sel(step=step), head)
        kind = kind_at(timeline.clear_heads, *head, step)
        return scores.model_copy(update={"clear_as": kind}) if scores else None

    return carrying_heads(measure, moments, examples.answer.dtype.kind != "f", recorded)


def _moments(
    account: Account, timeline: Timeline, metrics: xr.Dataset, examples: EvaluationSet
) -> dict[When, Moment]:
    """The middle of its longest shortcut, or of memorising, and the end if it has moved on."""
    evaluated = metrics.step.values.tolist()
    spans = [(one.start, one.end) for one in account.shortcuts]
    spans += [(one.start, one.end) for one in timeline.phases if one.name == "memorised"]
    moments: dict[When, Moment] = {}
    for start, end in sorted(spans, key=lambda span: span[1] - span[0]):
        within = [step for step in evaluated if start <= step < end]
        if within:
            moments["before"] = Moment(within[len(within) // 2])
    has_moved_on = timeline.outcome not in ("chance", "heuristic", "memorised", "diverged")
    untrained = 0 if timeline.first_step else float(metrics.accuracy[0])
    is_skilled = (
        metrics.accuracy[-1] > max(examples.chance, untrained) + timeline.rules.chance_margin
    )
    if has_moved_on and (is_skilled or timeline.outcome in ("systematic", "narrow")):
        moments["after"] = Moment(evaluated[-1], ("hard",) if examples.heuristics else ())
    return moments


def _with_causes(
    run: "Run", accounts: list[Account], folder: Path, progress: bool
) -> list[Account]:
    """All seeds that can be tested share one fork."""
    trials: dict[int, Trial] = {}
    untestable: dict[int, Undecided] = {}
    for account in accounts:
        try:
            trials[account.member] = trial_of(account)
        except Undecided as reason:
            untestable[account.member] = reason
    if trials:
        Reporter(progress).say("Forking, with the carrying heads frozen, and with a placebo.")
    shared = cache(partial(causes_of, run, list(trials.values()), folder, progress))

    def causes(account: Account) -> list[Cause]:
        if account.member in untestable:
            raise untestable[account.member]
        return shared()[account.member]

    return [with_part(account, "causes", partial(causes, account)) for account in accounts]
