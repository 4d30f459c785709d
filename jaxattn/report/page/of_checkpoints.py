"""The page of a series of checkpoints: its scores, and whatever else has been replayed."""

import xarray as xr

from jaxattn.analysis.accounts.explanation import Explanation
from jaxattn.analysis.highlights import highlights
from jaxattn.report.page import contents, evidence
from jaxattn.report.page.of_scores import answer_curves, page_of_scores
from jaxattn.runs.checkpoints.series import Checkpoints
from jaxattn.runs.explaining import stored
from jaxattn.store.manifest import library_versions

_MOST_LINES = 5
_MOST_PANELS = 24


def page_of_checkpoints(
    series: Checkpoints, explanation: Explanation | None, progress: bool
) -> contents.Page:
    """Show each probe's latest replay. If there is none, the usual probes are replayed first."""
    if not series.results:
        series.replay(progress=progress)
    by_probe = series.results
    steps = sorted({int(step) for results in by_probe.values() for step in results.step})

    def at_every_step(results: xr.Dataset) -> xr.Dataset:
        return results.isel(member=0, drop=True).reindex(step=steps)

    scored = [by_probe.pop(name) for name in ("scores", "plane_scores") if name in by_probe]
    if scored:
        page = page_of_scores(scored[-1])
        scores = at_every_step(scored[-1])
        curves = answer_curves(scores)
    else:
        page = _page_without_scores(by_probe)
        scores = xr.Dataset(coords={"step": steps})
        curves = {}

    answers = by_probe.get("accuracy")
    if answers is not None and answers.accuracy.notnull().any():
        curves["accuracy"] = at_every_step(answers).accuracy
    if explanation is None and series.path:
        explanation = stored.latest(series.path / stored.FOLDER, stored.series_stamp(series))
    page.explanation = evidence.add(explanation or Explanation(), page.members, first=0)

    panels = {}
    maps = {}
    for probe, replayed in by_probe.items():
        results = at_every_step(replayed)
        _, joint, inputs = probe.partition(", on ")
        for name, lines in highlights(results, _MOST_LINES).items():
            title = name + joint + inputs
            panels[title] = lines
            maps[title] = results[name]
    if len(panels) > _MOST_PANELS:
        page.notes.append(f"The page shows {_MOST_PANELS} of {len(panels)} results.")
    for title in list(panels)[_MOST_PANELS:]:
        del panels[title]
        del maps[title]

    (member,) = page.members
    member |= contents.course(curves, scores, contents.CURVE_VALUES, panels)
    member["maps"] = contents.head_maps(maps, member["steps"], contents.MAP_VALUES)
    return page


def _page_without_scores(by_probe: dict[str, xr.Dataset]) -> contents.Page:
    names = {}
    for results in by_probe.values():
        for checkpoint in results.checkpoint:
            names[int(checkpoint.step)] = str(checkpoint.values)
    last = contents.shortened(names[max(names)], 80)
    noun = "checkpoints" if len(names) > 1 else "checkpoint"
    return contents.Page(
        title=last,
        summary=[f"Probes were replayed on {len(names)} {noun}."],
        members=[{"label": last, "outcome": "", "phases": []}],
        settings=[{f"step {step}": contents.shortened(names[step]) for step in sorted(names)}],
        versions=[library_versions()],
        notes=["Replay the probe scores to see each head's scores and attention."],
    )
