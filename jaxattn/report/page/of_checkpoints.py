"""The page of a series of checkpoints: its scores, and whatever else has been replayed."""

import xarray as xr

from jaxattn.analysis.highlights import highlights
from jaxattn.report.page import contents
from jaxattn.report.page.of_scores import answer_curves, page_of_scores
from jaxattn.runs.checkpoints.series import Checkpoints
from jaxattn.store.manifest import library_versions

_MOST_LINES = 5
_MOST_PANELS = 24


def page_of_checkpoints(series: Checkpoints, progress: bool) -> contents.Page:
    if not series.results:
        series.replay(progress=progress)
    results = series.results
    steps = sorted({int(step) for one in results.values() for step in one.step})
    scored = [results.pop(name) for name in ("scores", "plane_scores") if name in results]
    page = page_of_scores(scored[-1]) if scored else _page_without_scores(results)

    def at_every_step(own: xr.Dataset) -> xr.Dataset:
        return own.isel(member=0, drop=True).reindex(step=steps)

    panels = {}
    maps = {}
    for probe, own in ((probe, at_every_step(own)) for probe, own in results.items()):
        for name, lines in highlights(own, _MOST_LINES).items():
            title = name + "".join(probe.partition(", on ")[1:])
            panels[title] = lines
            maps[title] = own[name]
    if len(panels) > _MOST_PANELS:
        page.notes.append(f"The page shows {_MOST_PANELS} of {len(panels)} results.")
    panels = dict(list(panels.items())[:_MOST_PANELS])
    scores = at_every_step(scored[-1]) if scored else xr.Dataset(coords={"step": steps})
    (member,) = page.members
    maps = {title: maps[title] for title in panels}
    curves = answer_curves(scores) if scored else {}
    member |= contents.course(curves, scores, contents.CURVE_VALUES, panels)
    member["maps"] = contents.head_maps(maps, member["steps"], contents.MAP_VALUES)
    return page


def _page_without_scores(results: dict[str, xr.Dataset]) -> contents.Page:
    names = {int(at.step): str(at.values) for one in results.values() for at in one.checkpoint}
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
