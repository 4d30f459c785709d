"""The finding of some runs in a few sentences, and where each run stands among them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import xarray as xr

from jaxattn.analysis.accounts import forks
from jaxattn.analysis.accounts.headline import Words, headline
from jaxattn.analysis.timeline import Timeline
from jaxattn.runs.explaining.behaviour import shortcut_words
from jaxattn.runs.run import Run
from jaxattn.store.manifest import ARM, Origin


@dataclass(frozen=True, eq=False)
class Placed:
    """A run on a page, with its `name` there and the place of its `first` member."""

    run: Run
    timelines: list[Timeline]
    name: str = ""
    first: int = 0

    def parent_among(self, others: Sequence["Placed"]) -> "Placed | None":
        return next((other for other in others if self.run.is_fork_of(other.run)), None)

    def origins(self, others: Sequence["Placed"]) -> list[Origin]:
        """Its members' origins. Where one does not say what changed, its parent's settings do."""
        parent = self.parent_among(others)
        origins = []
        for member in self.run._records.manifest.members:
            origin = member.origin
            if origin and origin.changed is None and parent:
                theirs = parent.run.member_settings(origin.member)
                changed = forks.changes_between(theirs, member.settings)
                origin = origin.model_copy(update={"changed": changed})
            if origin:
                origins.append(origin)
        return origins

    @cached_property
    def comparison(self) -> xr.Dataset | None:
        """That of its arms, once it has finished."""
        arms = {timeline.settings.get(ARM) for timeline in self.timelines}
        if len(arms) > 1 and all(timeline.finished for timeline in self.timelines):
            return self.run.compare()
        return None


def summary_of(runs: Sequence[Placed]) -> Words:
    """Forks come first. A run that is here as a parent is left to its fork to speak of."""
    parents = [placed.parent_among(runs) for placed in runs]
    words: Words = []
    for placed, parent in zip(runs, parents, strict=True):
        if not any(placed is one for one in parents) or parent:
            words += _of_run(placed, parent, runs)
    return words


def _of_run(placed: Placed, parent: Placed | None, runs: Sequence[Placed]) -> Words:
    origins = placed.origins(runs)
    words: Words = []
    if origins:
        parent_name = parent.name if parent else "another run"
        words.append(forks.of_origins(origins, placed.name or "This", parent_name))
    elif placed.name:
        words.append(f"{placed.name}: ")
    if placed.comparison is not None:
        return [*words, forks.of_arms(placed.comparison)]
    words += headline(placed.timelines, shortcut_words(placed.run, placed.timelines), placed.first)
    if parent:
        members = sorted({origin.member for origin in origins})
        of_parents = forks.of_parents([parent.timelines[one] for one in members], parent.first)
        words += of_parents or [f"{parent.name}: ", *headline(parent.timelines, {}, parent.first)]
    return words
