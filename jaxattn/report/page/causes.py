"""What explains a member's answers: its circuit through training, and its shortcuts."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import xarray as xr

from jaxattn.analysis.accounts.shortcuts import in_words
from jaxattn.analysis.accounts.wording import listed, percent
from jaxattn.analysis.timeline import Shortcut, Timeline
from jaxattn.report.page import contents
from jaxattn.report.page.replaying import noting_failure, stored_near
from jaxattn.runs.run import Run

_MOST_EDGES = 40
_MOST_SHORTCUTS = 20
_MOST_LEADING = 3
_MOST_FRAMES = 12
_ALL_FRAMES = 320
_PROBE = {"name": "circuit", "counterfactual": "other_example"}
_EXAMPLES = 128


def hints(circuits: bool, shortcuts: bool) -> list[str]:
    """Name the options that the page was written without."""
    options = []
    if not circuits:
        options.append("`--circuits` adds the circuit at each stage of training")
    if not shortcuts:
        options.append("`--shortcuts` looks for simple rules that the task does not name")
    if not options:
        return []
    return [f"With `jaxattn report`, {', and '.join(options)}."]


def add(
    run: Run,
    timelines: Sequence[Timeline],
    entries: list[dict[str, Any]],
    *,
    circuits: bool,
    shortcuts: bool,
    progress: bool,
) -> list[str]:
    """Search for what is asked, and add it to the entries. Return why any is missing."""
    reasons: list[str] = []
    for timeline in timelines:
        entry = entries[timeline.member]
        if timeline.shortcuts:
            entry["shortcuts"] = _rows(timeline.shortcuts)
        if shortcuts:
            with noting_failure("Shortcuts are missing", reasons):
                entry["shortcuts"] = _rows(run.shortcuts([timeline.member]))
    if circuits:
        for timeline in timelines:
            with noting_failure("Circuits are missing", reasons):
                _add_circuit(run, timeline, entries[timeline.member], progress)
    return reasons


def _add_circuit(run: Run, timeline: Timeline, entry: dict[str, Any], progress: bool) -> None:
    member = timeline.member
    boundaries = [phase.start for phase in timeline.phases]
    wanted = [*entry.get("steps", ()), *boundaries]
    stored = stored_near(run.stored_steps(member), wanted)
    steps = contents.thinned(stored, _MOST_FRAMES, boundaries)
    if steps:
        probe = _PROBE | {"examples": min(_EXAMPLES, len(run.member_examples(member)))}
        results = run.replay(probe, steps, [member], progress=progress)
        entry["circuit"] = _circuit(results.isel(member=0))


def recorded(results: xr.Dataset, steps: Sequence[int], sharing: int) -> dict[str, Any]:
    """Return a member's circuit, if training recorded the probe `edges` or `circuit`."""
    if "edge_effect" not in results:
        return {}
    measured = results.edge_gap.sel(step=steps).dropna("step")
    frames = contents.spread(measured.step.values.tolist(), max(1, _ALL_FRAMES // sharing))
    if not frames:
        return {}
    return {"circuit": _circuit(results.sel(step=frames))}


def _rows(shortcuts: Sequence[Shortcut]) -> list[list[str]]:
    return [
        [
            contents.shortened(in_words(shortcut), 200),
            f"{shortcut.start:,} to {shortcut.end - 1:,}",
            f"{shortcut.agreement:.2f}",
            f"{shortcut.agreement_shuffled:.2f}",
            f"{shortcut.errors_explained:.2f}",
        ]
        for shortcut in shortcuts[:_MOST_SHORTCUTS]
    ]


def _circuit(results: xr.Dataset) -> dict[str, Any]:
    edges = []
    verdicts = []
    for index in range(results.sizes["step"]):
        frame = results.isel(step=index)
        effects = frame.edge_effect.transpose("source", "target")
        if "in_circuit" in frame:
            effects = effects.where(frame.in_circuit == 1)
        strongest = effects.to_series().dropna().sort_values(key=abs, ascending=False)
        shown = strongest.iloc[:_MOST_EDGES].items()
        edges.append([[*edge, float(f"{effect:.3g}")] for edge, effect in shown])
        sentences = [*_leading_heads(strongest), _verdict(frame)]
        if len(strongest) > _MOST_EDGES:
            sentences.append(f"The {_MOST_EDGES} strongest are drawn.")
        sentences.append(f"Changing the whole input has an effect of {float(frame.edge_gap):.2g}.")
        verdicts.append(" ".join(sentences))
    sources = results.edge_effect.dropna("source", how="all").source
    return {
        "steps": results.step.values.tolist(),
        "nodes": [*sources.values.tolist(), "readout"],
        "edges": edges,
        "verdicts": verdicts,
    }


def _leading_heads(effects: pd.Series) -> list[str]:
    """Say through which heads most of the edges' effect leaves, unless there is no such edge."""
    by_source = abs(effects).groupby("source").sum().filter(regex=r"^L\d+H\d+$")
    if not by_source.sum():
        return []
    shares = (by_source / by_source.sum()).sort_values(ascending=False)
    count = min(_MOST_LEADING, 1 + int((shares.cumsum() < 0.8).sum()))
    named = listed(f"{head} ({percent(share)})" for head, share in shares[:count].items())
    opening = "The head that matters most is" if count == 1 else "The heads that matter most are"
    return [f"{opening} {named}, by the share of the heads' effect in these edges."]


def _verdict(frame: xr.Dataset) -> str:
    count = int(frame.edge_effect.count())
    if not count:
        return "The edges' effects could not be measured."
    if "in_circuit" not in frame:
        return f"These are the strongest of {count} edges. No circuit was searched for."
    size = int((frame.in_circuit == 1).sum())
    if not size:
        return "There is no circuit, since the effect that it would explain is within noise."
    if frame.circuit_faithfulness.isnull():
        return f"Its {size} of {count} edges are untested: other examples show no clear effect."
    return (
        f"On other examples than those that chose them, its {size} of {count} edges keep "
        f"{frame.circuit_faithfulness:.2f} of the effect, where as many random edges keep "
        f"{frame.random_faithfulness:.2f}."
    )
