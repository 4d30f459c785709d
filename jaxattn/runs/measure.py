"""Applying probes to a stored run, at any steps and under changed settings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Probe
from jaxattn.runs.run_history import Replayer
from jaxattn.runs.step_weights import params_at
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel, worker_devices
from jaxattn.settings import Settings, validate
from jaxattn.store import COPY_DISTANCE, GroupFolder, Table
from jaxattn.training.evaluation import draw_examples, require_no_leak, with_new_strata
from jaxattn.training.group import Group
from jaxattn.training.plans.resources import plan_replay
from jaxattn.training.plans.unused_settings import warn_of_few_examples, warn_of_unused_settings

_STEPS_PER_JOB = 256


class _Probes(Settings):
    probes: tuple[Probe, ...]


def read_probes(written: Any) -> tuple[Probe, ...]:
    """One probe or several, each as an instance, a name or its settings."""
    listed = written if isinstance(written, list | tuple) else [written]
    if not listed:
        raise InputError("No probe was given. Name one, such as scores.")
    return validate(_Probes, {"probes": listed}).probes


class Subjects(NamedTuple):
    """Some members of one group: as they were `trained`, and as they are to be `measured`."""

    trained: Group
    measured: Group
    examples: Example

    @classmethod
    def of(
        cls, replayer: Replayer, members: Sequence[int], overrides: Mapping[str, Any], device: Any
    ) -> "Subjects":
        trained = replayer.audited(members[0], device)
        configs = [replayer.changed(member, overrides) for member in members]
        programs = replayer.families.of(configs[0])
        if all(getattr(configs[0], k) == getattr(trained.config, k) for k in ("task", "evaluate")):
            examples = with_new_strata(programs, replayer.records.examples(members[0]), device)
        else:
            examples = draw_examples(programs, device)
        require_no_leak(programs, examples)
        measured = replace(trained, members=members, configs=configs, programs=programs)
        return cls(trained, measured, examples.as_batch())

    def measure(
        self, device: Any, probes: tuple[Probe, ...], steps: Sequence[int], exact: bool | None
    ) -> Table:
        return _in_order(list(self.measure_in_parts(device, probes, steps, exact)))

    def measure_in_parts(
        self, device: Any, probes: tuple[Probe, ...], steps: Sequence[int], exact: bool | None
    ) -> Iterator[Table]:
        lanes = list(map(self.trained.members.index, self.measured.members))
        for params, distances in params_at(self.trained, device, steps, lanes, exact):
            table = self.measured.measure(device, probes, params, self.examples)
            if distances.any():
                table = replace(table, values=table.values | {COPY_DISTANCE: distances})
            yield table


def replay(
    replayer: Replayer,
    probe: Any,
    steps: Iterable[int] | None,
    members: Sequence[int],
    overrides: Mapping[str, Any],
    exact: bool | None,
    progress: bool,
) -> dict[int, Table]:
    """Each group's results, with the work shared among the devices."""
    probes = read_probes(probe)
    records = replayer.records
    at = records.steps_by_group(steps, members)
    chosen = {
        index: [records.manifest.groups[index].members[lane] for lane in lanes]
        for index, lanes in records.by_group(members).items()
    }
    configs = [replayer.changed(member, overrides) for member in members]
    warn_of_unused_settings(probes)
    warn_of_few_examples(probes, min(config.evaluation_size for config in configs))

    fair_share = -(-sum(map(len, at.values())) // len(worker_devices()))
    size = max(1, min(_STEPS_PER_JOB, fair_share))
    jobs = [
        (index, part)
        for index in at
        for part in _split_into_jobs(records.folder.group(index), at[index], size)
    ]
    counts = [len(at[index]) * len(chosen[index]) for index in at]

    def work(job: tuple[int, list[int]], device: Any) -> list[Table]:
        index, some_steps = job
        parts = []
        for table in subjects[index].measure_in_parts(device, probes, some_steps, exact):
            parts.append(table)
            advance(len(table.steps) * len(chosen[index]))
        return parts

    with Reporter(progress).bar("Replaying", sum(counts)) as advance:
        found = in_parallel(lambda i, on: Subjects.of(replayer, chosen[i], overrides, on), list(at))
        subjects = dict(zip(at, found, strict=True))
        measurers = [one.measured.measurer(probes) for one in found]
        results = in_parallel(work, jobs, plan_replay(measurers, counts, worker_devices()))
    replayer.warn_of_unused_overrides(members, overrides, probes)
    tables: dict[int, list[Table]] = {index: [] for index in at}
    for (index, _), parts in zip(jobs, results, strict=True):
        tables[index] += parts
    return {index: _in_order(parts) for index, parts in tables.items()}


def _split_into_jobs(folder: GroupFolder, steps: Sequence[int], size: int) -> list[list[int]]:
    """Steps that are recomputed from one state make one job, or each job would train from there."""
    _, missing = folder.sources(steps)
    stored = sorted(set(steps) - set(missing))
    reads = [stored[start : start + size] for start in range(0, len(stored), size)]
    return [*folder.split_at_states(missing), *reads]


def _in_order(tables: Sequence[Table]) -> Table:
    joined = Table.join(tables)
    return joined.select(np.argsort(joined.steps))
