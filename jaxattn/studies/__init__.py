"""Studies: each trains its presets, measures a paper's claims and draws its figures."""

import importlib
import os
from numbers import Integral

from jaxattn.errors import InputError, suggest
from jaxattn.runtime.paths import local_path
from jaxattn.studies.claims import Claim
from jaxattn.studies.study import Study

STUDIES = (
    "binding",
    "frequencies",
    "multihop",
    "lengths",
    "pairs",
    "classics",
    "markov",
    "circuits",
    "steering",
    "curriculum",
    "causes",
    "pretrained",
)
# These need over half an hour or a large model, and run only by name.
LONG_STUDIES = ("binding-characters", "multihop-paper", "pretrained-paper")


def reproduce(
    study: str | None = None,
    *,
    seed: int = 0,
    out: str | os.PathLike = "checkpoints",
    progress: bool = True,
) -> list[Claim]:
    """Run the study of a paper: train its models, measure its claims and draw its figures.

    The recipes are small ones of our own, so a study follows its paper and is no exact replication.
    Repeating the call resumes any training that is unfinished.

    Args:
        study: One of `binding`, `frequencies`, `multihop`, `lengths`, `pairs`, `classics`,
            `markov`, `circuits`, `steering`, `curriculum`, `causes` and `pretrained`. By default
            all are run. The last downloads a model. `binding-characters`, `multihop-paper` and
            `pretrained-paper` are larger, and are run only by name.
        seed: Chooses the set of training seeds, from 0 to 1,000,000. No two values share a seed.
        out: The folder under which each study writes `STUDY-SEED`, with its runs, its `claims.json`
            and its `figures`.
        progress: Whether to show progress, and to say where the figures are.

    Returns:
        Each claim with what was measured, its control, and the verdict on its paper's finding. A
        claim that fails raises no error: see its `holds` and `expected`.

    Example:
        A study trains for minutes. Its name is checked before anything is trained or written.

        >>> import jaxattn
        >>> jaxattn.reproduce("multi-hop")
        Traceback (most recent call last):
        jaxattn.errors.InputError: Unknown study 'multi-hop'. Did you mean 'multihop'?
        >>> claims = jaxattn.reproduce("multihop")  # doctest: +SKIP
        >>> verdicts = {claim.finding: claim.verdict for claim in claims}  # doctest: +SKIP
    """
    names = (*STUDIES, *LONG_STUDIES)
    if study is not None and str(study).lower() not in names:
        raise InputError(f"Unknown study '{study}'. {suggest(str(study), names)}")
    if not isinstance(seed, Integral) or not 0 <= seed <= 1_000_000:
        raise InputError(f"The seed must be from 0 to 1,000,000, not {seed}.")
    from jaxattn.runtime.compiling import pinned_numerics

    chosen = (study.lower(),) if study else STUDIES
    claims = []
    for name in chosen:
        folder = local_path(out) / f"{name}-{seed}"
        conducted = Study(name=name, seed=seed, folder=folder, progress=progress)
        with pinned_numerics():
            module = importlib.import_module(f"jaxattn.studies.{name.replace('-', '_')}")
            module.conduct(conducted)
        claims += conducted.conclude()
    return claims
