"""What explains a member's answers: its circuit through training, and its shortcuts."""

from collections.abc import Sequence
from typing import Any

import xarray as xr

from jaxattn.analysis.timeline import Shortcut, Timeline
from jaxattn.errors import ChangedCodeError, JaxattnError
from jaxattn.report.page import contents
from jaxattn.report.page.replaying import stored_near
from jaxattn.runs.run import Run

_MOST_EDGES = 40
_MOST_FRAMES = 12
_ALL_FRAMES = 320
_PROBE = {"name": "circuit", "counterfactual": "other_example"}
_EXAMPLES = 128


def hints(circuits: bool, shortcuts: bool) -> list[str]:
    missing = {
        "`--circuits` adds the circuit at each stage of training": not circuits,
        "`--shortcuts` looks for simple rules that the task does not name": not shortcuts,
    }
    options = ", and ".join(filter(missing.get, missing))
    return [f"With `jaxattn report`, {options}."] if options else []


def add(
    run: Run,
    timelines: Sequence[Timeline],
    entries: list[dict[str, Any]],
    circuits: bool,
    shortcuts: bool,
    progress: bool,
) -> list[str]:
    """Search for what is asked, and add it to the entries. Return why any is missing."""

    def find_shortcuts(timeline: Timeline) -> None:
        entries[timeline.member]["shortcuts"] = _rows(run.shortcuts([timeline.member]))

    def find_circuits(timeline: Timeline) -> None:
        member = timeline.member
        boundaries = [phase.start for phase in timeline.phases]
        stored = stored_near(
            run.stored_steps(member), [*entries[member].get("steps", ()), *boundaries]
        )
        steps = contents.thinned(stored, _MOST_FRAMES, boundaries)
        if steps:
            probe = _PROBE | {"examples": min(_EXAMPLES, len(run.member_examples(member)))}
            found = run.replay(probe, steps, [member], progress=progress)
            entries[member]["circuit"] = _circuit(found.isel(member=0))

    for timeline in (one for one in timelines if one.shortcuts):
        entries[timeline.member]["shortcuts"] = _rows(timeline.shortcuts)
    reasons = []
    for name, find in [
        ("Shortcuts", shortcuts and find_shortcuts),
        ("Circuits", circuits and find_circuits),
    ]:
        for timeline in timelines if find else ():
            try:
                find(timeline)  # type: ignore[operator]
            except ChangedCodeError:
                raise
            except JaxattnError as error:
                reasons.append(f"{name} are missing: {contents.shortened(error, 400)}")
    return reasons


def recorded(own: xr.Dataset, steps: Sequence[int], sharing: int) -> dict[str, Any]:
    """The circuit, if training recorded the probe `edges` or `circuit`."""
    if "edge_effect" not in own:
        return {}
    known = own.edge_gap.sel(step=steps).dropna("step").step.values.tolist()
    frames = contents.spread(known, max(1, _ALL_FRAMES // sharing))
    return {"circuit": _circuit(own.sel(step=frames))} if frames else {}


def _rows(found: Sequence[Shortcut]) -> list[list[str]]:
    return [
        [
            contents.shortened(one.describe(), 60),
            f"{one.start:,} to {one.end - 1:,}",
            f"{one.agreement:.2f}",
            f"{one.agreement_shuffled:.2f}",
        ]
        for one in found[:20]
    ]


def _circuit(own: xr.Dataset) -> dict[str, Any]:
    edges = []
    verdicts = []
    for at in (own.isel(step=index) for index in range(own.sizes["step"])):
        effects = at.edge_effect.transpose("source", "target")
        if "in_circuit" in at:
            effects = effects.where(at.in_circuit == 1)
        strongest = effects.to_series().dropna().sort_values(key=abs, ascending=False)
        shown = strongest.iloc[:_MOST_EDGES].items()
        edges.append([[*edge, float(f"{effect:.3g}")] for edge, effect in shown])
        sentences = [_verdict(at)]
        if len(strongest) > _MOST_EDGES:
            sentences.append(f"The {_MOST_EDGES} strongest are drawn.")
        sentences.append(f"Changing the whole input has an effect of {float(at.edge_gap):.2g}.")
        verdicts.append(" ".join(sentences))
    sources = own.edge_effect.dropna("source", how="all").source.values.tolist()
    nodes = [*sources, "readout"]
    return {"steps": own.step.values.tolist(), "nodes": nodes, "edges": edges, "verdicts": verdicts}


def _verdict(at: xr.Dataset) -> str:
    count = int(at.edge_effect.count())
    if not count:
        return "The edges' effects could not be measured."
    if "in_circuit" not in at:
        return f"These are the strongest of {count} edges. No circuit was searched for."
    size = int((at.in_circuit == 1).sum())
    if not size:
        return "There is no circuit, since the effect that it would explain is within noise."
    if at.circuit_faithfulness.isnull():
        return f"Its {size} of {count} edges are untested: other examples show no clear effect."
    # A run may hold figures that were recorded without such a test.
    is_tested = "circuit_examples" in at and at.circuit_examples.notnull()
    examples = "other examples than those" if is_tested else "the examples"
    return (
        f"On {examples} that chose them, its {size} of {count} edges keep "
        f"{at.circuit_faithfulness:.2f} of the effect, where as many random edges keep "
        f"{at.random_faithfulness:.2f}."
    )
