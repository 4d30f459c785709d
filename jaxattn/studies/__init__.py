"""Studies: each trains its presets, measures a paper's claims and draws its figures."""

import importlib
import os
from numbers import Integral

from jaxattn.errors import InputError, suggest
from jaxattn.paths import local_path
from jaxattn.studies.claims import Claim, Study

STUDIES = ("binding", "frequencies", "multihop", "lengths", "pairs", "pretrained")


def reproduce(
    study: str | None = None,
    *,
    seed: int = 0,
    out: str | os.PathLike = "checkpoints",
    progress: bool = True,
) -> list[Claim]:
    """Train one study, or all, under `out/STUDY-SEED`, and measure each claim. It resumes."""
    if study is not None and str(study).lower() not in STUDIES:
        raise InputError(f"Unknown study '{study}'. {suggest(str(study), STUDIES)}")
    if not isinstance(seed, Integral) or not 0 <= seed <= 1_000_000:
        raise InputError(f"The seed must be from 0 to 1,000,000, not {seed}.")
    claims = []
    for name in [study.lower()] if study else STUDIES:
        conducted = Study(name, seed, local_path(out) / f"{name}-{seed}", progress)
        importlib.import_module(f"jaxattn.studies.{name}").conduct(conducted)
        claims += conducted.conclude()
    return claims
