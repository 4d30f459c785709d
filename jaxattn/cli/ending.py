"""The few lines with which training ends: the finding, and one small table."""

import math
import os
import shlex
import textwrap
from collections import Counter
from collections.abc import Sequence
from statistics import median
from typing import Any

from jaxattn.analysis.accounts.headline import as_text, has_learnt
from jaxattn.analysis.accounts.wording import interval, percent, whole
from jaxattn.analysis.seeds import by_condition, summarise
from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Timeline
from jaxattn.cli.tables import print_table
from jaxattn.heuristics import is_answered
from jaxattn.runs.explaining.summary import Placed, summary_of
from jaxattn.runs.run import Run
from jaxattn.runtime.display import printable
from jaxattn.settings import source_files

_WIDTH = 100
_MOST_LINES = 9
_MOST_ROWS = 8
_MOST_SEEDS = 6


def print_finding(run: Run, timelines: list[Timeline]) -> None:
    """It takes at most 21 lines."""
    for line in finding_lines(as_text(summary_of([Placed(run, timelines)])), timelines):
        print(line)

    conditions = by_condition(timelines)
    has_room = len(conditions) <= _MOST_ROWS
    shown = conditions if has_room else conditions[: _MOST_ROWS - 1]
    rows = [_row(run, settings, seeds) for settings, seeds in shown]
    if not has_room:
        rows.append([f"and {len(conditions) - len(shown)} more", "", "", "", ""])
    columns = ["members", "ends as", "from step", "accuracy", "baseline"]
    print_table(columns, rows)


def finding_lines(summary: str, timelines: Sequence[Timeline]) -> list[str]:
    """A long summary is cut, and never the caveats after it."""
    caveats = [timeline.describe_steering() for timeline in timelines]
    if any(timeline.overlap for timeline in timelines):
        caveats.append("Some held-out examples also occur in training, which flatters the results.")
    caveat_lines = textwrap.wrap(" ".join(dict.fromkeys(filter(None, caveats))), _WIDTH)
    room = _MOST_LINES - len(caveat_lines)
    lines = textwrap.wrap(printable(summary), _WIDTH, max_lines=room, placeholder=" …")
    return lines + caveat_lines


def next_command(run: Run, timelines: Sequence[Timeline]) -> str:
    """It explains the condition in which most seeds learnt the rule, and of those the earliest."""

    def promise(seeds: Sequence[Timeline]) -> tuple[int, int]:
        steps = [timeline.transition_step or 0 for timeline in seeds if has_learnt(timeline)]
        return len(steps), -sum(steps)

    seeds = max((seeds for _, seeds in by_condition(timelines)), key=promise)[:_MOST_SEEDS]
    path = min(str(run.path), os.path.relpath(run.path), key=len)
    words = ["jaxattn", "explain", path]
    if len(seeds) < len(timelines):
        words += ["--members", ",".join(str(timeline.member) for timeline in seeds)]
    if source_files([run.settings]):
        words.append("--trust-code")
    return shlex.join(words)


def _row(run: Run, settings: dict[str, Any], seeds: Sequence[Timeline]) -> list[str]:
    first = seeds[0]
    who = str(first.member) if len(seeds) == 1 else f"{len(seeds)} seeds"
    if settings:
        who += f": {describe_settings(settings)}"
    return [who, *_outcome(seeds), *_accuracy(run, seeds)]


def _outcome(seeds: Sequence[Timeline]) -> list[str]:
    """The commonest outcome, and since when. Over seeds, that is the median transition."""
    ((outcome, count),) = Counter(timeline.outcome for timeline in seeds).most_common(1)
    outcome = outcome.replace("transition", "between phases")
    if len(seeds) > 1:
        summary = summarise(seeds)
        since = ""
        if math.isfinite(summary["median"]):
            since = f"{whole(summary['median'])} ({interval(summary['low'], summary['high'])})"
        return [f"{outcome} ({count} of {len(seeds)})", since]
    (timeline,) = seeds
    if timeline.diverged_step is not None:
        return [outcome, whole(timeline.diverged_step)]
    last = timeline.phases[-1]
    bounds = f" ({interval(*last.start_interval)})" if last.start and last.start_interval else ""
    return [outcome, whole(last.start) + bounds]


def _accuracy(run: Run, seeds: Sequence[Timeline]) -> list[str]:
    """The median at the end, beside the best shortcut's or guessing's. For text it is the loss."""
    examples = run.member_examples(seeds[0].member)
    losses = examples.baselines.get("loss")
    if examples.metric == "loss" and losses:
        name = min(losses, key=losses.__getitem__)
        own = [timeline.last_results.get("loss", math.inf) for timeline in seeds]
        return [f"loss {median(own):.3g}", f"{losses[name]:.3g} ({name})"]
    baselines = {"guessing": examples.chance}
    for name, guesses in examples.heuristics.items():
        baselines[name] = float(is_answered(examples, guesses).mean())
    best = max(baselines, key=baselines.__getitem__)
    accuracies = [timeline.last_results.get("accuracy", 0) for timeline in seeds]
    return [percent(*accuracies), f"{percent(baselines[best])} ({best})"]
