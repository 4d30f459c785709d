"""Choosing the file that holds a revision's own weights.

A branch of the Hub starts with the files of the main branch, and some publishers leave them there
beside the checkpoint that they add, or in its place.
"""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxattn.errors import InputError, suggest
from jaxattn.pretrained.steps import named_place
from jaxattn.runtime.hub import PICKLED_WEIGHTS, SAFE_WEIGHTS, ModelFiles

_ALLOW_PICKLE = "pass allow_pickle=True (--allow-pickle)"


def find_weights(
    files: ModelFiles, allow_pickle: bool, chosen: str | None, later: Sequence[str]
) -> tuple[list[Path], bool]:
    """Choose a revision's weights, and fetch them.

    Args:
        files: The revision.
        allow_pickle: Whether PyTorch's own files may be read.
        chosen: The file that the user named, if any.
        later: Any revisions that the user says come after this one.

    Returns:
        The shards, and whether the main branch has any of them too.
    """
    candidates = _candidates(allow_pickle, chosen)
    copies = []
    if files.revision not in (None, "main"):
        copies = [name for name in candidates if files.is_on_main(name)]
    if copies:
        known_later = list(later) or _later_branches(files)
        candidates = _checked(files, candidates, copies, known_later, is_chosen=chosen is not None)
    first = files.first_of(*candidates)
    if first is None:
        raise _no_weights(files, candidates)
    shards = [files.require(name) for name in files.shard_names(first.name)]
    return shards, first.name in copies


def _candidates(allow_pickle: bool, chosen: str | None) -> list[str]:
    known = [*SAFE_WEIGHTS, *PICKLED_WEIGHTS]
    if chosen is None:
        return known if allow_pickle else list(SAFE_WEIGHTS)
    if chosen not in known:
        raise InputError(f"weights cannot be '{chosen}'. {suggest(str(chosen), known)}")
    if chosen in PICKLED_WEIGHTS and not allow_pickle:
        raise InputError(
            f"Pickled weights are never loaded unasked. If you trust {chosen}, {_ALLOW_PICKLE}."
        )
    return [chosen]


def _checked(
    files: ModelFiles,
    candidates: list[str],
    copies: list[str],
    later: list[str] | None,
    is_chosen: bool,
) -> list[str]:
    """Return the candidates to read, given that the `copies` among them are the main branch's."""
    if later == []:  # The main branch is usually the last step.
        return candidates
    originals = [name for name in candidates if name not in copies and files.has(name)]
    if originals:
        return originals
    subject = f"{files.source}@{files.revision} has the same {copies[0]} as the main branch"
    hint = "Leave it out"
    if any(files.has(name) for name in PICKLED_WEIGHTS if name not in candidates):
        hint = f"To read its {PICKLED_WEIGHTS[0]} instead, {_ALLOW_PICKLE}"
    if later and not is_chosen:
        raise InputError(
            f"{subject}, though training went on to {later[-1]}. {hint}. If the main branch "
            f"really is this step, say weights='{copies[0]}' (--weights)."
        )
    warnings.warn(f"{subject}. That is wrong unless training ended there. {hint}.", stacklevel=2)
    return candidates


def _later_branches(files: ModelFiles) -> list[str] | None:
    """Return the branches that come after this revision, in the order of training.

    Return None if the revision names no step, or the Hub does not list its branches.
    """
    revision = str(files.revision)
    if re.fullmatch(r"[0-9a-f]{7,40}", revision):  # A commit names no step, and pins what it has.
        return []
    revision_place = named_place([revision])
    if revision_place is None:
        return None
    branches = files.branches()
    if branches is None:
        return None
    later = []
    for branch in branches:
        place = named_place([branch])
        if place is not None and place > revision_place:
            later.append((place, branch))
    return [branch for _, branch in sorted(later)]


def _no_weights(files: ModelFiles, candidates: list[str]) -> InputError:
    if candidates == list(SAFE_WEIGHTS):
        return InputError(
            f"{files.source} has no {SAFE_WEIGHTS[0]}. Pickled weights are never loaded unasked. "
            f"If it has a {PICKLED_WEIGHTS[0]} that you trust, {_ALLOW_PICKLE}."
        )
    return InputError(f"{files.source} has no {' or '.join(candidates)}. Is it a whole model?")
