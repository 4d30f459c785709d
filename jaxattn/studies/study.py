"""What a study is written with: its runs, claims and figures."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, SupportsFloat

import numpy as np

import jaxattn
from jaxattn.analysis.timeline import Timeline, describe_settings
from jaxattn.runtime.files import atomically
from jaxattn.runtime.progress import Reporter
from jaxattn.studies.claims import COMPARE, Claim, Comparison, Role, by_finding, judge
from jaxattn.studies.findings import Finding

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

Figures = Mapping[str, SupportsFloat]


@dataclass
class Study:
    name: str
    seed: int
    folder: Path
    progress: bool
    claims: list[Claim] = field(default_factory=list)
    finding: Finding | None = None

    def on(self, finding: Finding) -> Self:
        """The same study, whose claims now bear on this finding."""
        return replace(self, finding=finding)

    def train(
        self, preset: str, overrides: Mapping[str, Any], *, seeds: int, label: str | None = None
    ) -> jaxattn.Run:
        """A preset over several seeds, none of which another `seed` of the study shares."""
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
        expected: bool = True,
    ) -> None:
        """NaN fails every comparison, so a figure that is missing never passes."""
        compare = COMPARE[comparison]
        baselines = _floats(control or {})
        self._add(
            claim=claim,
            measured=float(measured),
            comparison=comparison,
            threshold=threshold,
            holds=compare(float(measured), threshold),
            expected=expected,
            control=baselines or None,
            control_holds=any(compare(one, threshold) for one in baselines.values()),
            role=role,
            condition=condition,
        )

    def report(
        self,
        claim: str,
        measured: Figures | xr.DataArray,
        control: Figures | xr.DataArray | None = None,
    ) -> None:
        """Named figures, or an array, whose figures are named by their labels."""
        baselines = None if control is None else _floats(control)
        self._add(claim=claim, measured=_floats(measured), control=baselines)

    def draw(self, name: str, figure: Figure) -> None:
        jaxattn.report.save_figure(figure, self.folder / "figures" / name)

    def conclude(self) -> list[Claim]:
        verdicts = {text: judge(own).verdict for text, own in by_finding(self.claims).items()}
        claims = [
            claim.model_copy(update={"verdict": verdicts.get(claim.finding or "")})
            for claim in sorted(self.claims, key=lambda claim: claim.claim.partition(".")[0])
        ]
        with atomically(self.folder / "claims.json") as scratch:
            scratch.write_text(json.dumps([claim.to_json() for claim in claims], indent=1))
        Reporter(self.progress).say(f"Figures: {(self.folder / 'figures').resolve()}")
        return claims

    def _add(self, **fields: Any) -> None:
        finding = self.finding.text if self.finding else None
        self.claims.append(Claim(study=self.name, finding=finding, **fields))


def _floats(figures: Figures | xr.DataArray) -> dict[str, float]:
    if not isinstance(figures, Mapping):
        cells = figures.stack(cell=figures.dims).to_series().items()
        figures = {
            describe_settings(dict(zip(map(str, figures.dims), at, strict=True))): value
            for at, value in cells
        }
    return {name: float(value) for name, value in figures.items()}


def trained_and_untrained(figure: xr.DataArray) -> tuple[xr.DataArray, dict[str, xr.DataArray]]:
    """A figure at its last step, and as its control the same at its first."""
    return figure.isel(step=-1), {"untrained": figure.isel(step=0)}


def learnt_at(timelines: Sequence[Timeline], stratum: str, level: int) -> np.ndarray:
    """When each member learns a level's hard examples. One that never does counts as the latest."""
    steps = [timeline.learnt_hard[stratum][level] for timeline in timelines]
    return np.array([np.inf if step is None else step for step in steps])
