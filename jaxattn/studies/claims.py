"""What a study is written with: its runs, claims and figures."""

from __future__ import annotations

import json
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

import numpy as np
import pydantic

import jaxattn
from jaxattn.analysis.timeline import Timeline, describe_settings
from jaxattn.store.files import atomically
from jaxattn.training.progress import Reporter

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

Comparison = Literal[">=", ">", "<=", "<"]
_COMPARE = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


class Claim(pydantic.BaseModel):
    """One result of a study: a figure that was measured, and whether it meets its threshold.

    Some figures are only reported. They have no `comparison`, `threshold` or `holds`.

    Attributes:
        study: The name of the study.
        claim: What was measured, in words.
        measured: The figure, or several by name if they are only reported.
        comparison: How the figure must compare with the threshold, as in `measured >= threshold`.
        threshold: The value with which the figure is compared.
        holds: Whether the comparison is true. It is false if the figure is NaN, and None if the
            figure is only reported.
    """

    model_config = pydantic.ConfigDict(frozen=True)

    study: str
    claim: str
    measured: float | dict[str, float]
    comparison: Comparison | None = None
    threshold: float | None = None
    holds: bool | None = None

    def to_json(self) -> dict[str, Any]:
        """With null for NaN and infinity, which JSON lacks."""
        return json.loads(self.model_dump_json())


@dataclass
class Study:
    name: str
    seed: int
    folder: Path
    progress: bool
    claims: list[Claim] = field(default_factory=list)

    def train(
        self, preset: str, overrides: Mapping[str, Any], *, seeds: int, label: str | None = None
    ) -> jaxattn.Run:
        """A preset over several seeds, none of which another `seed` of the study shares."""
        swept = {"sweep.seed": range(self.seed * seeds, (self.seed + 1) * seeds)}
        out = self.folder / (label or preset)
        return jaxattn.train(preset, {**overrides, **swept}, out, progress=self.progress)

    def check(
        self, claim: str, measured: SupportsFloat, comparison: Comparison, threshold: float
    ) -> None:
        """NaN fails every comparison, so a figure that is missing never passes."""
        holds = _COMPARE[comparison](float(measured), threshold)
        self._add(claim, float(measured), comparison=comparison, threshold=threshold, holds=holds)

    def report(self, claim: str, measured: Mapping[str, SupportsFloat] | xr.DataArray) -> None:
        """Named figures, or an array, whose figures are named by their labels."""
        if not isinstance(measured, Mapping):
            cells = measured.stack(cell=measured.dims).to_series().items()
            measured = {
                describe_settings(dict(zip(map(str, measured.dims), at, strict=True))): value
                for at, value in cells
            }
        self._add(claim, {name: float(value) for name, value in measured.items()})

    def draw(self, name: str, figure: Figure) -> None:
        jaxattn.report.save_figure(figure, self.folder / "figures" / name)

    def conclude(self) -> list[Claim]:
        self.claims.sort(key=lambda claim: claim.claim.partition(".")[0])
        with atomically(self.folder / "claims.json") as scratch:
            scratch.write_text(json.dumps([claim.to_json() for claim in self.claims], indent=1))
        Reporter(self.progress).say(f"Figures: {(self.folder / 'figures').resolve()}")
        return self.claims

    def _add(self, claim: str, measured: Any, **verdict: Any) -> None:
        self.claims.append(Claim(study=self.name, claim=claim, measured=measured, **verdict))


def learnt_at(timelines: Sequence[Timeline], stratum: str, value: int) -> np.ndarray:
    """Each member's step. One that never learns this value counts as later than any that does."""
    steps = [timeline.learnt[stratum][value] for timeline in timelines]
    return np.array([np.inf if step is None else step for step in steps])
