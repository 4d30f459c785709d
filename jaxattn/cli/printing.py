"""Tables for the terminal."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from jaxattn.analysis.heads import clear_as
from jaxattn.analysis.timeline import (
    Phase,
    Shortcut,
    Timeline,
    describe_settings,
    describe_value,
    short_key,
)
from jaxattn.runtime.display import printable
from jaxattn.settings.phases import CLEARANCE

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.runs.prepare import Estimate

_MOST_HEADS = 12
_MOST_COLUMNS = 6
_WHAT_IS_CLEAR = (
    f"A head stands clear if it is {CLEARANCE:g} standard deviations more positional, or more "
    "symbolic, than it is with its query and key weights shuffled."
)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], lines: bool = False) -> None:
    # Cells hold the user's own names, and standard output lets no escape code through.
    console = Console(markup=False, emoji=False, highlight=False, color_system=None)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_lines=lines)
    for column in columns:
        table.add_column(printable(column), overflow="fold")
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console.print(table)


def print_estimate(estimate: "Estimate") -> None:
    counts = estimate.members, estimate.groups, estimate.compilations
    sizes = decimal(estimate.memory_bytes), decimal(estimate.disk_bytes)
    titles = ["members", "groups", "compilations", "memory", "disk", "devices"]
    print_table(titles, [[*counts, *sizes, estimate.devices]])


def print_timelines(timelines: Sequence[Timeline]) -> None:
    rows = [
        [
            f"{timeline.member}\n" + describe_settings(timeline.settings, "\n"),
            "\n".join(_phase_name(phase) for phase in timeline.phases),
            "\n".join(f"{phase.start}-{phase.end - 1}" for phase in timeline.phases),
            "\n".join(_span(phase.start_interval) for phase in timeline.phases),
            _pure_heads(timeline),
            _outcome(timeline),
        ]
        for timeline in timelines
    ]
    columns = ["member", "phase", "steps", "start, 95%", "pure heads", "outcome"]
    print_table(columns, rows, lines=True)
    _print_interventions(timelines)
    _print_last_results(timelines)
    _print_last_scores(timelines)
    judged = [timeline for timeline in timelines if timeline.phases]
    sentences = [*(one.data for one in judged), *(one.describe_rule() for one in judged)]
    sentences += [one.describe_steering() for one in judged]
    for sentence in filter(None, dict.fromkeys(sentences)):
        print(sentence)
    if any(timeline.phases and not timeline.located for timeline in timelines):
        print("Some boundaries are at the next evaluation: the steps between were not replayed.")
    if any(timeline.copy_distance for timeline in timelines):
        print("Some boundaries were located on close copies of steps that are not stored.")


def _print_interventions(timelines: Sequence[Timeline]) -> None:
    members: dict[tuple, list[int]] = {}
    for timeline in timelines:
        for one in timeline.interventions:
            row = one.name, f"{one.strength:g}", one.start, one.end
            members.setdefault(row, []).append(timeline.member)
    if members:
        rows = [[*row, ", ".join(map(str, own))] for row, own in members.items()]
        print_table(["in training", "strength", "from step", "to step", "members"], rows)


def _print_last_results(timelines: Sequence[Timeline]) -> None:
    """Members go across, a few at a time, since results have long names."""
    measured = [timeline for timeline in timelines if timeline.last_results]
    for start in range(0, len(measured), _MOST_COLUMNS):
        some = measured[start : start + _MOST_COLUMNS]
        rows = [
            [name, *(f"{one.last_results.get(name, math.nan):.4g}" for one in some)]
            for name in dict.fromkeys(name for one in some for name in one.last_results)
        ]
        print_table(["at the last step", *(f"member {one.member}" for one in some)], rows)


def print_shortcuts(found: Sequence[Shortcut], members: Mapping[int, Mapping[str, Any]]) -> None:
    rows = []
    for member, swept in members.items():
        cells = [
            [
                one.describe(),
                f"{one.start}-{one.end - 1}",
                f"{one.agreement:.2f} ({one.agreement_shuffled:.2f})",
                f"{one.accuracy:.2f}",
            ]
            for one in found
            if one.member == member
        ]
        columns = map("\n".join, zip(*cells or [["none", "", "", ""]], strict=True))
        rows.append([f"{member}\n{describe_settings(swept, chr(10))}".strip(), *columns])
    titles = ["member", "rule", "steps", "agreement (shuffled)", "the rule's accuracy"]
    print_table(titles, rows, lines=True)
    print("Agreement is how often a member gives the rule's answer where that is wrong.")
    print("Positions count from 0, or back from the answering position, which is -1.")


def _print_last_scores(timelines: Sequence[Timeline]) -> None:
    """Of a model with many heads, only those that stand clear are listed."""
    rows = []
    for timeline in (one for one in timelines if one.last_scores):
        heads = timeline.last_scores
        clear = [head for head in heads if head.clear_as]
        cells = [
            [
                f"L{head.layer}H{head.head}",
                f"{head.positional:.2f} ({head.positional_shuffled:.2f})",
                f"{head.symbolic:.2f} ({head.symbolic_shuffled:.2f})",
                f"as {head.clear_as}" if head.clear_as else "no",
            ]
            for head in (heads if len(heads) <= _MOST_HEADS else clear)
        ]
        columns = ["\n".join(cell[column] for cell in cells) for column in range(4)]
        rows.append([f"{timeline.member}\n{len(clear)} of {len(heads)} clear", *columns])
    if rows:
        titles = ["head", "positional (shuffled)", "symbolic (shuffled)", "stands clear"]
        print_table(["member, last step", *titles], rows, lines=True)
        print(_WHAT_IS_CLEAR)


def print_clear_heads(clearance: "xr.DataArray") -> None:
    """Name the heads that stand furthest clear of their shuffled control, of each kind."""
    heads = clearance.transpose("layer", "head").to_series().sort_values(key=abs, ascending=False)
    for kind in ("positional", "symbolic"):
        names = [f"L{at[0]}H{at[1]}" for at, value in heads.items() if clear_as(value) == kind]
        listed = ", ".join(names[:_MOST_HEADS])
        if len(names) > _MOST_HEADS:
            listed += ", ..."
        print(f"Clear as {kind}: {len(names)} of {len(heads)} heads. {listed}".strip())
    print(_WHAT_IS_CLEAR)


def _phase_name(phase: Phase) -> str:
    return f"{phase.name} ({phase.heuristic})" if phase.heuristic else phase.name


def _span(interval: tuple[int, int] | None) -> str:
    return f"{interval[0]}-{interval[1]}" if interval else ""


def _pure_heads(timeline: Timeline) -> str:
    return "\n".join(
        f"L{head.layer}H{head.head} {head.kind} {head.start}-{head.end - 1}"
        + {True: ", clear", False: ", as shuffled", None: ""}[head.is_clear]
        for head in sorted(timeline.pure_heads, key=lambda head: head.start)
    )


def _outcome(timeline: Timeline) -> str:
    if timeline.diverged_step is not None:
        return f"diverged at {timeline.diverged_step}"
    unfinished = timeline.phases and not timeline.finished
    return timeline.outcome + (" so far" if unfinished else "")


def print_transitions(table: "xr.Dataset") -> None:
    keys = [str(key) for key in table.coords if key != "condition"]
    rows = [
        [
            *("" if row[key] != row[key] else describe_value(row[key]) for key in keys),
            _step(row["median"]),
            f"{_step(row['low'])} to {_step(row['high'])} ({row['coverage']:.0%})",
            row["members"],
            row["censored"],
            row["unfinished"],
        ]
        for row in table.to_dataframe().to_dict("records")
    ]
    print_table(
        [
            *map(short_key, keys),
            "median transition",
            "interval",
            "members",
            "censored",
            "unfinished",
        ],
        rows,
    )


def print_scales(accuracy: "xr.DataArray", timelines: Sequence[Timeline]) -> None:
    from jaxattn.analysis.seeds import final_by_condition

    rows = [
        [name, *(f"{share:.2f}" for share in seeds.median("member", skipna=False).values)]
        for name, seeds in final_by_condition(accuracy, timelines).items()
    ]
    print_table(["median exact match", *(f"scale {n}" for n in accuracy.scale.values)], rows)


def print_answers(answers: "xr.Dataset", swept: Sequence[dict[str, Any]]) -> None:
    outputs = answers.output.values
    members = answers.member.values

    def cell(probability: Any) -> str:
        known = [pair for pair in zip(probability, outputs, strict=True) if not math.isnan(pair[0])]
        return "{1} ({0:.0%})".format(*max(known)) if known else ""

    by_step = answers.probability.transpose("step", "member", "output").values
    rows = [[step, *map(cell, row)] for step, row in zip(answers.step.values, by_step, strict=True)]
    print_table(["step", *(f"{m}: {describe_settings(swept[m])}" for m in members)], rows)
    for expected in outputs[(answers.is_expected == 1).any(["member", "step"]).values]:
        print(f"The right answer is {expected}.")


def _step(value: float) -> str:
    return (
        "unknown" if math.isnan(value) else "not reached" if math.isinf(value) else f"{value:.10g}"
    )


def print_series(results: "xr.Dataset") -> None:
    """A row for each result: its value at each step, or that of the entry that ends strongest."""
    import numpy as np

    from jaxattn.analysis.highlights import highlights

    own = results.isel(member=0)
    shown = sorted({*np.linspace(0, own.sizes["step"] - 1, 6).round().astype(int)})
    rows = []
    for name, lines in highlights(own, most=1).items():
        for label, line in lines.items():
            figures = [f"{value:.3g}" for value in line.values[shown]]
            rows.append([name.replace("_", " "), "" if label == name else label, *figures])
    print_table(["result", "of", *(f"step {step}" for step in own.step.values[shown])], rows)
