"""The tables that commands print of a run's members."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from jaxattn.analysis.setting_names import describe_settings, describe_value, short_key
from jaxattn.analysis.timeline import Phase, Shortcut, Timeline
from jaxattn.cli.tables import MOST_COLUMNS, MOST_HEADS, WHAT_IS_CLEAR, print_table
from jaxattn.runtime.display import printable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from jaxattn.runs.prepare import Estimate

_MOST_SPANS = 6
_MOST_POSITIONS = 8


def print_estimate(estimate: "Estimate") -> None:
    """Print what a run would take."""
    cells = {
        "members": estimate.members,
        "groups": estimate.groups,
        "compilations": estimate.compilations,
        "memory": decimal(estimate.memory_bytes),
        "disk": decimal(estimate.disk_bytes),
        "devices": estimate.devices,
    }
    print_table(list(cells), [list(cells.values())])


def print_timelines(timelines: Sequence[Timeline]) -> None:
    """Print each member's phases and last results, and the rules that they were judged by."""
    columns = ["member", "phase", "steps", "start, 95%", "heads that stand clear", "outcome"]
    print_table(columns, map(_timeline_row, timelines), lines=True)
    _print_interventions(timelines)
    _print_last_results(timelines)
    _print_last_by_level(timelines)
    _print_last_scores(timelines)
    _print_caveats(timelines)


def _timeline_row(timeline: Timeline) -> list[str]:
    settings = describe_settings(timeline.settings, "\n")
    return [
        f"{timeline.member}\n{settings}",
        "\n".join(_phase_name(phase) for phase in timeline.phases),
        "\n".join(f"{phase.start}-{phase.end - 1}" for phase in timeline.phases),
        "\n".join(_interval(phase.start_interval) for phase in timeline.phases),
        _clear_heads(timeline),
        _outcome(timeline),
    ]


def _phase_name(phase: Phase) -> str:
    return f"{phase.name} ({phase.heuristic})" if phase.heuristic else phase.name


def _interval(interval: tuple[int, int] | None) -> str:
    return f"{interval[0]}-{interval[1]}" if interval else ""


def _clear_heads(timeline: Timeline) -> str:
    """The longest spans, in the order of their starts."""
    longest = sorted(timeline.clear_heads, key=lambda span: span.start - span.end)[:_MOST_SPANS]
    lines = []
    for span in sorted(longest, key=lambda span: span.start):
        line = f"L{span.layer}H{span.head} {span.kind} {span.start}-{span.end - 1}"
        is_pure = any(
            (pure.layer, pure.head, pure.kind, pure.is_clear)
            == (span.layer, span.head, span.kind, True)
            and span.start < pure.end <= span.end
            for pure in timeline.pure_heads
        )
        lines.append(f"{line}, pure" if is_pure else line)
    if len(timeline.clear_heads) > len(lines):
        lines.append(f"and {len(timeline.clear_heads) - len(lines)} more")
    return "\n".join(lines)


def _outcome(timeline: Timeline) -> str:
    if timeline.diverged_step is not None:
        return f"diverged at {timeline.diverged_step}"
    if timeline.phases and not timeline.finished:
        return f"{timeline.outcome} so far"
    return timeline.outcome


def _print_interventions(timelines: Sequence[Timeline]) -> None:
    members_by_row: dict[tuple, list[str]] = {}
    for timeline in timelines:
        for change in timeline.interventions:
            row = (change.name, f"{change.strength:g}", change.start, change.end)
            members_by_row.setdefault(row, []).append(str(timeline.member))
    if members_by_row:
        rows = [[*row, ", ".join(members)] for row, members in members_by_row.items()]
        print_table(["in training", "strength", "from step", "to step", "members"], rows)


def _print_last_results(timelines: Sequence[Timeline]) -> None:
    """Members go across, a few at a time, since results have long names."""
    measured = [timeline for timeline in timelines if timeline.last_results]
    for start in range(0, len(measured), MOST_COLUMNS):
        shown = measured[start : start + MOST_COLUMNS]
        names = dict.fromkeys(name for timeline in shown for name in timeline.last_results)
        rows = []
        for name in names:
            figures = [f"{timeline.last_results.get(name, math.nan):.4g}" for timeline in shown]
            rows.append([name, *figures])
        members = [f"member {timeline.member}" for timeline in shown]
        print_table(["at the last step", *members], rows)


def _print_last_by_level(timelines: Sequence[Timeline]) -> None:
    """Members go across, where they were tried on the same examples."""
    by_examples: dict[tuple, list[Timeline]] = {}
    for timeline in timelines:
        levels = [
            (one.stratum, one.level, one.examples, f"{one.baseline:.2f}")
            for one in timeline.last_by_level
        ]
        if levels:
            by_examples.setdefault(tuple(levels), []).append(timeline)
    for described, alike in by_examples.items():
        for start in range(0, len(alike), MOST_COLUMNS):
            shown = alike[start : start + MOST_COLUMNS]
            rows = [
                [*level, *(f"{timeline.last_by_level[at].accuracy:.2f}" for timeline in shown)]
                for at, level in enumerate(described)
            ]
            members = [f"member {timeline.member}" for timeline in shown]
            print_table(["last accuracy by", "level", "examples", "best shortcut", *members], rows)


def _print_last_scores(timelines: Sequence[Timeline]) -> None:
    """Of a model with many heads, only those that stand clear are listed."""
    titles = ["head", "positional (shuffled)", "symbolic (shuffled)", "stands clear"]
    rows = []
    for timeline in timelines:
        heads = timeline.last_scores
        if not heads:
            continue
        clear = [head for head in heads if head.clear_as]
        listed = heads if len(heads) <= MOST_HEADS else clear
        lines = [
            [
                f"L{head.layer}H{head.head}",
                f"{head.positional:.2f} ({head.positional_shuffled:.2f})",
                f"{head.symbolic:.2f} ({head.symbolic_shuffled:.2f})",
                f"as {head.clear_as}" if head.clear_as else "no",
            ]
            for head in listed
        ]
        label = f"{timeline.member}\n{len(clear)} of {len(heads)} clear"
        rows.append([label, *_stacked(lines, len(titles))])
    if rows:
        print_table(["member, last step", *titles], rows, lines=True)
        print(WHAT_IS_CLEAR)


def _stacked(lines: Sequence[Sequence[str]], columns: int) -> list[str]:
    """Join several lines of a table into the cells of one row."""
    return ["\n".join(line[column] for line in lines) for column in range(columns)]


def _print_caveats(timelines: Sequence[Timeline]) -> None:
    judged = [timeline for timeline in timelines if timeline.phases]
    sentences = [timeline.data for timeline in judged]
    sentences += [timeline.shallow for timeline in judged]
    sentences += [timeline.describe_rule() for timeline in judged]
    sentences += [timeline.describe_steering() for timeline in judged]
    for sentence in dict.fromkeys(sentences):
        if sentence:
            print(printable(sentence))
    members_by_remark: dict[str, list[str]] = {}
    for timeline in judged:
        members_by_remark.setdefault(timeline.describe_outcome(), []).append(str(timeline.member))
    for remark, members in members_by_remark.items():
        if remark:
            print(printable(f"Member {', '.join(members)}: {remark}"))
    if not all(timeline.located for timeline in judged):
        print("Some boundaries are at the next evaluation: the steps between were not replayed.")
    if any(timeline.copy_distance for timeline in timelines):
        print("Some boundaries were located on close copies of steps that are not stored.")


def print_shortcuts(
    shortcuts: Sequence[Shortcut], members: Mapping[int, Mapping[str, Any]]
) -> None:
    """Print the rules that were found for each of `members`, which gives their swept settings."""
    titles = ["rule", "steps", "agreement (shuffled)", "errors explained", "the rule's accuracy"]
    rows = []
    for member, swept in members.items():
        lines = [
            [
                shortcut.describe(),
                f"{shortcut.start}-{shortcut.end - 1}",
                f"{shortcut.agreement:.2f} ({shortcut.agreement_shuffled:.2f})",
                f"{shortcut.errors_explained:.2f}",
                f"{shortcut.accuracy:.2f}",
            ]
            for shortcut in shortcuts
            if shortcut.member == member
        ]
        if not lines:
            lines = [["none", "", "", "", ""]]
        settings = describe_settings(swept, "\n")
        label = f"{member}\n{settings}".strip()
        rows.append([label, *_stacked(lines, len(titles))])
    print_table(["member", *titles], rows, lines=True)
    print("Agreement is how often a member gives the rule's answer where that is wrong.")
    print("Positions count from 0, or back from the answering position, which is -1.")


def print_dependence(results: "xr.Dataset") -> None:
    """Print the positions on which each member's answers depend most, from `dependence`."""
    steps = results.step.values.tolist()
    rows = []
    for member in results.member.values:
        own = results.sel(member=member).dropna("position", how="all")
        highest = own.dependence.max("step").to_series()
        lines = []
        for position in sorted(highest.nlargest(_MOST_POSITIONS).index):
            at = own.sel(position=position)
            shares = [*at.dependence.values, at.dependence_possible.max().item()]
            lines.append([str(position), *(f"{share:.2f}" for share in shares)])
        rows.append([member, *_stacked(lines, len(steps) + 2)])
    columns = ["member", "position", *(f"step {step}" for step in steps), "at most"]
    print_table(columns, rows, lines=True)
    print(
        "This is the share of answers that change when that position has another example's token."
    )


def print_transitions(table: "xr.Dataset") -> None:
    """Print what `Run.transitions` returns, with a row for each condition."""
    keys = [str(key) for key in table.coords if key != "condition"]
    rows = [
        [
            *(_setting(row[key]) for key in keys),
            _step(row["median"]),
            f"{_step(row['low'])} to {_step(row['high'])} ({row['coverage']:.0%})",
            row["members"],
            row["censored"],
            row["unfinished"],
        ]
        for row in table.to_dataframe().to_dict("records")
    ]
    titles = ["median transition", "interval", "members", "censored", "unfinished"]
    print_table([*map(short_key, keys), *titles], rows)


def _setting(value: Any) -> str:
    """A setting is NaN in a condition that does not sweep it."""
    if isinstance(value, float) and math.isnan(value):
        return ""
    return describe_value(value)


def _step(value: float) -> str:
    if math.isnan(value):
        return "unknown"
    if math.isinf(value):
        return "not reached"
    return f"{value:.10g}"


def print_scales(accuracy: "xr.DataArray", timelines: Sequence[Timeline]) -> None:
    """Print each condition's final accuracy by scale, as the median of its seeds."""
    from jaxattn.analysis.seeds import final_by_condition

    rows = []
    for condition, seeds in final_by_condition(accuracy, timelines).items():
        medians = seeds.median("member", skipna=False).values
        rows.append([condition, *(f"{median:.2f}" for median in medians)])
    scales = [f"scale {scale}" for scale in accuracy.scale.values]
    print_table(["median exact match", *scales], rows)


def print_answers(
    answers: "pd.DataFrame", swept: Sequence[dict[str, Any]], right: Sequence[str]
) -> None:
    """Print each member's answer at each step, and the `right` one if it is known."""
    given = answers.dropna()
    cells = given.written + given.probability.map(" ({:.0%})".format).astype(str)
    table = answers.assign(cell=cells).pivot(index="step", columns="member", values="cell")
    members = [f"{member}: {describe_settings(swept[member])}" for member in table.columns]
    print_table(["step", *members], table.fillna("").itertuples())
    for answer in right:
        print(printable(f"The right answer is {answer}."))
