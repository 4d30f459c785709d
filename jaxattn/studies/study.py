"""What a study is written with: its runs, claims and figures."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsFloat, TypeVar

import numpy as np

import jaxattn
from jaxattn.analysis.setting_names import describe_settings
from jaxattn.analysis.timeline import Timeline
from jaxattn.runtime.files import atomically
from jaxattn.runtime.progress import Reporter
from jaxattn.studies.claims import (
    COMPARE,
    Claim,
    Comparison,
    Role,
    by_finding,
    judge,
    recorded_sides,
)
from jaxattn.studies.findings import Finding

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

Figures = Mapping[str, SupportsFloat]
Results = TypeVar("Results", "xr.Dataset", "xr.DataArray")


@dataclass
class Study:
    """A study under way. It trains runs, and gathers claims and figures in its folder.

    Attributes:
        seed: Chooses the set of training seeds.
        claims: Those made so far. The copies that `on` returns share this list.
        finding: The finding that further claims bear on.
    """

    name: str
    seed: int
    folder: Path
    progress: bool
    claims: list[Claim] = field(default_factory=list)
    finding: Finding | None = None

    def on(self, finding: Finding) -> Self:
        """Return the same study, whose claims now bear on this finding."""
        return replace(self, finding=finding)

    def train(
        self, preset: str, overrides: Mapping[str, Any], *, seeds: int, label: str | None = None
    ) -> jaxattn.Run:
        """Train a preset over several seeds, none of which another `seed` of the study shares."""
        swept = {"sweep.seed": range(self.seed * seeds, (self.seed + 1) * seeds)}
        out = self.folder / (label or preset)
        return jaxattn.train(preset, {**overrides, **swept}, out, progress=self.progress)

    def check(
        self,
        claim: str,
        measured: SupportsFloat,
        comparison: Comparison,
        threshold: float,
        control: Figures | None = None,
        *,
        role: Role = "evidence",
        condition: str | None = None,
    ) -> None:
        """Compare a figure and its controls with a threshold. `Claim` explains the arguments.

        NaN fails every comparison, so a figure that is missing never passes.
        """
        compare = COMPARE[comparison]
        baselines = _floats(control or {})
        self._add(
            claim=claim,
            measured=float(measured),
            comparison=comparison,
            threshold=threshold,
            holds=compare(float(measured), threshold),
            expected=recorded_sides(self.name).get(claim),
            control=baselines or None,
            control_holds=any(compare(baseline, threshold) for baseline in baselines.values()),
            role=role,
            condition=condition,
        )

    def report(
        self,
        claim: str,
        measured: Figures | xr.DataArray,
        control: Figures | xr.DataArray | None = None,
    ) -> None:
        """Record figures that have no threshold. Those of an array are named by their labels."""
        baselines = None if control is None else _floats(control)
        self._add(claim=claim, measured=_floats(measured), control=baselines)

    def draw(self, name: str, figure: Figure) -> None:
        """Save a figure in the study's folder."""
        jaxattn.report.save_figure(figure, self.folder / "figures" / name)

    def conclude(self) -> list[Claim]:
        """Give each claim its finding's verdict, write `claims.json`, and return the claims."""
        verdicts = {
            finding: judge(claims).verdict for finding, claims in by_finding(self.claims).items()
        }
        in_order = sorted(self.claims, key=lambda claim: claim.claim.partition(".")[0])
        claims = [
            claim.model_copy(update={"verdict": verdicts.get(claim.finding or "")})
            for claim in in_order
        ]
        with atomically(self.folder / "claims.json") as scratch:
            scratch.write_text(json.dumps([claim.to_json() for claim in claims], indent=1))
        Reporter(self.progress).say(f"Figures: {(self.folder / 'figures').resolve()}")
        return claims

    def _add(self, **fields: Any) -> None:
        finding = self.finding.text if self.finding else None
        self.claims.append(Claim(study=self.name, finding=finding, **fields))


def _floats(figures: Figures | xr.DataArray) -> dict[str, float]:
    if isinstance(figures, Mapping):
        return {name: float(value) for name, value in figures.items()}
    dims = [str(dim) for dim in figures.dims]
    named = {}
    for labels, value in figures.stack(cell=dims).to_series().items():
        name = describe_settings(dict(zip(dims, labels, strict=True)))
        named[name] = float(value)
    return named


def at_the_end(
    run: jaxattn.Run,
    probes: Any,
    members: Sequence[int] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> xr.Dataset:
    """Replay probes at a run's last step. The results have no step axis."""
    return run.replay(probes, [run.steps[-1]], members, overrides=overrides).isel(step=0)


def median(results: Results) -> Results:
    """Take the median over members. It is NaN if any of them has diverged."""
    return results.median("member", skipna=False)


def report_delays(study: Study, claim: str, comparison: xr.Dataset) -> None:
    """Record each arm's delay, with its interval and how many of its pairs are censored."""
    arms = comparison[["delay", "low", "high", "censored"]].isel(arm=slice(1, None))
    figures = arms.to_dataarray("figure").transpose("arm", "figure").to_series()
    named = {f"{arm}: {figure}": value for (arm, figure), value in figures.items()}
    study.report(f"{claim}, in steps", named)


def trained_and_untrained(figure: xr.DataArray) -> tuple[xr.DataArray, dict[str, xr.DataArray]]:
    """Return a figure at its last step, and as its control the same at its first."""
    return figure.isel(step=-1), {"untrained": figure.isel(step=0)}


def learnt_at(timelines: Sequence[Timeline], stratum: str, level: int) -> np.ndarray:
    """Return the step at which each member learns a level's hard examples, or infinity."""
    steps = [timeline.learnt_hard[stratum][level] for timeline in timelines]
    return np.array([np.inf if step is None else step for step in steps])
