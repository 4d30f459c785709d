"""What a run folder holds, member by member. Nothing here needs JAX or the user's code."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxattn.analysis.timeline import Timeline
from jaxattn.errors import InputError
from jaxattn.runtime.files import atomically, open_arrays, reading, write_arrays
from jaxattn.settings import agree
from jaxattn.settings.phases import PhaseRules
from jaxattn.settings.schedule import EvaluationSchedule
from jaxattn.store import Block, EvaluationSet, Manifest, RunFolder, Table, migrations
from jaxattn.store.manifest import FORMAT_VERSION

if TYPE_CHECKING:
    import xarray as xr

PER_EXAMPLE = ("correct", "agrees", "tokens_right", "hard_tokens_right", "tokens_agreeing")
_BY_SET = ("accuracy", "hard_accuracy", "loss", "token_accuracy")


@dataclass(frozen=True)
class Records:
    folder: RunFolder
    manifest: Manifest

    def member(self, member: int | None) -> int:
        """A valid member id. It may be left out only if there is no choice."""
        count = len(self.manifest.members)
        if member is None and count == 1:
            return 0
        if not _is_integer(member) or not 0 <= member < count:  # type: ignore[operator]
            raise InputError(f"member must be from 0 to {count - 1}, not {member!r}.")
        return int(member)  # type: ignore[arg-type]

    def members(self, members: Iterable[int] | None) -> list[int]:
        members = range(len(self.manifest.members)) if members is None else members
        chosen = sorted(
            set(map(self.member, members if isinstance(members, Iterable) else [members]))
        )
        if not chosen:
            raise InputError("No members were chosen. Give at least one.")
        return chosen

    def by_group(self, members: Sequence[int]) -> dict[int, list[int]]:
        """These members, by the number of their group, in the group's own order."""
        wanted = set(members)
        found = {}
        for number, group in enumerate(self.manifest.groups):
            chosen = [member for member in group.members if member in wanted]
            if chosen:
                found[number] = chosen
        return found

    def reached(self, groups: Collection[int]) -> range:
        """The steps that one of the groups, at least, has saved."""
        first = min(map(self.manifest.first_step, groups))
        lasts = [block.last for group in groups for block in self.folder.group(group).blocks()]
        return range(first, max(lasts, default=-1) + 1)

    def steps(self, steps: Iterable[int], groups: Collection[int]) -> list[int]:
        """Valid steps, in order."""
        reached = self.reached(groups)
        if not reached:
            raise InputError(f"No step of these members is saved yet in {self.folder.path}.")
        chosen = set()
        for step in steps if isinstance(steps, Iterable) else [steps]:
            if not _is_integer(step) or int(step) not in reached:
                hint = ""
                if reached[0] > 0:
                    hint = " Earlier steps are in the run that it was forked from."
                raise InputError(
                    f"step must be from {reached[0]} to {reached[-1]}, not {step!r}.{hint}"
                )
            chosen.add(int(step))
        if not chosen:
            raise InputError("No steps were chosen. Give at least one.")
        return sorted(chosen)

    def steps_by_group(
        self, steps: Iterable[int] | None, members: Sequence[int]
    ) -> dict[int, list[int]]:
        """For each group of the members, those `steps` (or evaluation steps) that it has saved."""
        groups = self.by_group(members)
        asked = None if steps is None else self.steps(steps, groups)
        reached = {group: self.reached([group]) for group in groups}
        return {
            group: [step for step in asked or self.scheduled_steps(group) if step in saved]
            for group, saved in reached.items()
        }

    def stored_steps(self, group: int) -> list[int]:
        folder = self.folder.group(group)
        blocks = *folder.blocks(), *folder.blocks(kept=True)
        return sorted({step for block in blocks for step in block.stored_steps()})

    def scheduled_steps(self, group: int) -> list[int]:
        member = self.manifest.members[self.manifest.groups[group].members[0]]
        written = member.settings["evaluate"]
        schedule = EvaluationSchedule(every=written["every"], growth=written["growth"])
        return schedule.steps(member.first_step, member.last_step)

    def evaluations(self, group: int, without: Sequence[str] = ()) -> Table:
        """On today's schedule: where an extended run once ended, it was evaluated off it."""
        member = self.manifest.groups[group].members[0]
        table = migrations.read_evaluations(
            partial(self.folder.group(group).table, "evaluations", self.manifest.first_step(group)),
            without,
            self.manifest.members[member].settings,
            partial(self.examples, member),
        )
        return table.select(np.isin(table.steps, self.scheduled_steps(group)))

    def metrics(self, group: int) -> Table:
        """The evaluations, with any baselines, and without the verdict on each example."""
        table = self.evaluations(group, PER_EXAMPLE)
        if not len(table.steps):
            return table
        member = self.manifest.groups[group].members[0]
        examples = self.examples(member)
        values = dict(table.values)
        axes = dict(table.axes)
        for name, figures in examples.baselines.items():
            shape = *values["loss"].shape, len(figures)
            values[f"baseline_{name}"] = np.broadcast_to(list(figures.values()), shape)
            axes[f"baseline_{name}"] = [("baseline", list(figures))]
        sets = self.judged_sets(member) or []
        by_set = self.set_results(group, sets, table, PER_EXAMPLE)
        has_several = len(sets) > 1 or self.manifest.members[member].is_helped
        if by_set and has_several and "set" not in examples.strata:
            for name in _BY_SET:
                values[f"{name}_by_set"] = np.stack([t.values[name] for t in by_set.values()], -1)
                axes[f"{name}_by_set"] = [("set", list(by_set))]
        return Table(table.steps, values, axes)

    def judged_sets(self, member: int) -> list[EvaluationSet] | None:
        """The sets on which a member's phases are judged, if they are stored."""
        record = self.manifest.members[member]
        return self.folder.read_sets(record.examples, record.sets_source)

    def set_results(
        self,
        group: int,
        sets: Sequence[EvaluationSet],
        evaluations: Table | None = None,
        without: Sequence[str] = (),
    ) -> dict[str, Table]:
        """By name, the results of the weights alone on those sets that have every evaluation."""
        if evaluations is None:
            evaluations = self.evaluations(group, without)
        member = self.manifest.groups[group].members[0]
        found = {}
        if sets and self.has_recorded(member, sets[0]):
            found[sets[0].name] = evaluations
        further = [examples for examples in sets if examples.name not in found]
        if not further:
            return found
        stored = [block.table("sets", without) for block in self.folder.group(group).blocks()]
        stored.append(self._added_results(group, without))
        for examples in further:
            table = Table.join([one.part(examples.key) for one in stored]).in_order()
            if np.isin(evaluations.steps, table.steps).all():
                found[examples.name] = table.select(np.isin(table.steps, evaluations.steps))
        return found

    def has_recorded(self, member: int, examples: EvaluationSet) -> bool:
        """Whether the run's own evaluations are the results of the weights alone on this set."""
        if self.manifest.members[member].is_helped:
            return False
        return examples.key == self.examples(member).key

    def store_added_results(self, group: int, tables: Mapping[str, Table]) -> None:
        """Keep results that were measured after training, by each set's key."""
        added = Table.side_by_side(tables)
        earlier = self._added_results(group)
        if np.array_equal(earlier.steps, added.steps):
            added = Table(
                added.steps, earlier.values | added.values, {**earlier.axes, **added.axes}
            )
        index, arrays = added.pack("sets")
        source = {"checksums": self._checksums(group, added.steps), "sets": index}
        with atomically(self.folder.added_results_path(group)) as scratch:
            write_arrays(scratch, source, arrays)

    def _added_results(self, group: int, without: Sequence[str] = ()) -> Table:
        """Nothing, if they were measured on other weights than the blocks have."""
        path = self.folder.added_results_path(group)
        if not path.is_file():
            return Table.join([])
        hint = "Delete it, and repeat the command that made the run."
        with reading(path, hint), open_arrays(path) as (index, arrays):
            table = Table.unpack("sets", index["sets"], arrays, without)
        is_current = index["checksums"] == self._checksums(group, table.steps)
        return table if is_current else Table.join([])

    def _checksums(self, group: int, steps: np.ndarray) -> list[list[int]]:
        log = self.folder.group(group).table("log", self.manifest.first_step(group))
        return log.values["checksum"][np.isin(log.steps, steps)].tolist()

    def log(self, group: int) -> Table:
        return self.folder.group(group).table("log", self.manifest.first_step(group), ["checksum"])

    def dataset(self, table_of: Callable[[int], Table]) -> "xr.Dataset":
        """Join one table of each group, such as its `metrics` or its `log`."""
        from jaxattn.analysis import datasets  # xarray is slow to import.

        parts = []
        for number, group in enumerate(self.manifest.groups):
            parts.append(datasets.from_table(table_of(number), group.members))
        swept = {member: self.manifest.swept(member) for member in self.members(None)}
        return datasets.join(parts, swept)

    def overview(self) -> list[dict[str, Any]]:
        """A row for each member: its swept settings, how far it is, and any stored outcome."""
        rows = []
        for index, group in enumerate(self.manifest.groups):
            saved = next(reversed(self.reached([index])), None)
            for member in group.members:
                steps = {"saved_step": saved, "last_step": self.manifest.members[member].last_step}
                timeline = self.stored_timeline(member)
                ending = {
                    key: getattr(timeline, key, None) for key in ("outcome", "transition_step")
                }
                rows.append({"member": member} | self.manifest.swept(member) | steps | ending)
        return sorted(rows, key=lambda row: row["member"])

    def diverged_steps(self, group: int) -> dict[int, int]:
        """For those of a group's members whose weights turned NaN, the step at which they did."""
        log = self.log(group)
        found = {}
        for index, member in enumerate(self.manifest.groups[group].members):
            diverged = log.steps[~log.values["finite"][:, index]] if len(log.steps) else []
            if len(diverged):
                found[member] = int(diverged[0])
        return found

    def rules(self, member: int) -> PhaseRules:
        return PhaseRules(**self.manifest.members[member].settings["phases"])

    def warn_of_corrections(self) -> None:
        """Say what a migration found wrong with the run's training."""
        for number, group in enumerate(self.manifest.groups):
            settings = self.manifest.members[group.members[0]].settings
            if migrations.warn_of_corrections(settings, self.folder.group(number)):
                return

    def stored_timeline(self, member: int) -> Timeline | None:
        """The timeline that training found, if it says that it came from the member as it is."""
        path = self.folder.phases_path(member)
        if not path.is_file():
            return None
        with reading(path, "Delete it: it is recomputed when it is missing."):
            content = json.loads(path.read_bytes())
            if content.get("source", {}).get("format") != FORMAT_VERSION:  # Its rules were others.
                return None
            source = content["source"]
            timeline = Timeline.model_validate(content)
        record = self.manifest.members[member]
        is_current = (
            source["checksum"] is not None
            and self._timeline_source(member).items() <= source.items()
            and agree(source["settings"], record.settings)
            and timeline.last_step == record.last_step
            and timeline.rules == self.rules(member)
        )
        if not is_current:
            return None
        return timeline.model_copy(update={"settings": self.manifest.swept(member)})

    def store_timeline(self, timeline: Timeline) -> None:
        member = timeline.member
        settings = self.manifest.members[member].settings
        source = {"source": self._timeline_source(member) | {"settings": settings}}
        with atomically(self.folder.phases_path(member)) as scratch:
            scratch.write_text(json.dumps(timeline.model_dump(mode="json") | source))

    def examples(self, member: int) -> EvaluationSet:
        record = self.manifest.members[member]
        return EvaluationSet.read(
            self.folder.examples_path(record.examples), record.examples_source
        )

    def _timeline_source(self, member: int) -> dict[str, Any]:
        sets = self.folder.set_keys(self.manifest.members[member].examples)
        return {"format": FORMAT_VERSION, "checksum": self._last_checksum(member), "sets": sets}

    def _last_checksum(self, member: int) -> int | None:
        group, _ = self.manifest.place(member)
        return self.last_checksums([group]).get(member)

    def last_checksums(self, groups: Iterable[int] | None = None) -> dict[int, int]:
        """Of the final weights of each member whose training has got there."""
        found: dict[int, int] = {}
        for number in range(len(self.manifest.groups)) if groups is None else groups:
            members = self.manifest.groups[number].members
            last_step = self.manifest.members[members[0]].last_step
            blocks = self.folder.group(number).blocks()
            if blocks and blocks[-1].last == last_step:
                checksums = _last_checksums(blocks[-1], blocks[-1].stamp())
                found.update(zip(members, checksums, strict=True))
        return found


@lru_cache(maxsize=1)
def _last_checksums(block: Block, stamp: tuple) -> list[int]:
    """Each member of a wide group asks in turn. A block that is trained anew has another stamp."""
    return block.checksums([block.last])[0].tolist()


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
