"""Tables for the terminal."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from jaxattn.analysis.timeline import Phase, Timeline, describe_settings, describe_value, short_key

if TYPE_CHECKING:
    import xarray as xr

    from jaxattn.api.preparation import Estimate
    from jaxattn.studies.claims import Claim


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], lines: bool = False) -> None:
    # No markup: cells hold the user's own names.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    table = Table(box=box.HORIZONTALS if lines else box.SIMPLE_HEAD, show_lines=lines)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def print_estimate(estimate: "Estimate") -> None:
    counts = estimate.members, estimate.groups, estimate.compilations
    sizes = decimal(estimate.memory_bytes), decimal(estimate.disk_bytes)
    print_table(["members", "groups", "compilations", "memory", "disk"], [[*counts, *sizes]])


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
    if any(timeline.phases and not timeline.located for timeline in timelines):
        print("Some boundaries are at the next evaluation: the steps between were not replayed.")


def _phase_name(phase: Phase) -> str:
    return f"{phase.name} ({phase.heuristic})" if phase.heuristic else phase.name


def _span(interval: tuple[int, int] | None) -> str:
    return f"{interval[0]}-{interval[1]}" if interval else ""


def _pure_heads(timeline: Timeline) -> str:
    return "\n".join(
        f"L{head.layer}H{head.head} {head.kind} {head.start}-{head.end - 1}"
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
    outputs, members = answers.output.values, answers.member.values

    def cell(probability: Any) -> str:
        known = [pair for pair in zip(probability, outputs, strict=True) if not math.isnan(pair[0])]
        return "{1} ({0:.0%})".format(*max(known)) if known else ""

    by_step = answers.probability.transpose("step", "member", "output").values
    rows = [[step, *map(cell, row)] for step, row in zip(answers.step.values, by_step, strict=True)]
    print_table(["step", *(f"{m}: {describe_settings(swept[m])}" for m in members)], rows)
    for expected in outputs[(answers.is_expected == 1).any(["member", "step"]).values]:
        print(f"The right answer is {expected}.")


def print_claims(claims: Sequence["Claim"]) -> None:
    verdicts = {True: "holds", False: "FAILS", None: "reported"}
    rows = [
        [
            claim.study,
            claim.claim,
            _measured(claim.measured),
            "" if claim.threshold is None else f"{claim.comparison} {claim.threshold:g}",
            verdicts[claim.holds],
        ]
        for claim in claims
    ]
    print_table(["study", "claim", "measured", "threshold", ""], rows, lines=True)


def _measured(figure: float | dict[str, float]) -> str:
    if isinstance(figure, dict):
        return "\n".join(f"{name}: {value:.4g}" for name, value in figure.items())
    return f"{figure:.4g}"


def _step(value: float) -> str:
    return (
        "unknown" if math.isnan(value) else "not reached" if math.isinf(value) else f"{value:.10g}"
    )
