"""`measure`: the one way from a history of weights and some probes to a dataset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import xarray as xr

from jaxattn.analysis import datasets
from jaxattn.errors import InputError
from jaxattn.probes import Probe
from jaxattn.runtime.progress import Reporter
from jaxattn.runtime.workers import in_parallel
from jaxattn.settings import validate
from jaxattn.training.plans.unused_settings import warn_of_unused_settings
from jaxattn.training.snapshots import require_distinct

Wanted = Mapping[int, Sequence[int]]  # Sorted steps, by member.
Weights = TypeVar("Weights")


class History(Protocol[Weights]):
    """Some members, each with weights at some steps: a stored run, or Hugging Face checkpoints."""

    def swept(self, member: int) -> Mapping[str, Any]:
        """The settings that tell a member from the others."""

    def select(self, steps: Iterable[int] | None, members: Iterable[int] | None) -> Wanted:
        """Check what a user asked for, and fill in the defaults."""

    def jobs(self, probes: Sequence[Probe], wanted: Wanted) -> tuple[list[Wanted], Sequence[Any]]:
        """Split the work into parts that are read apart, and name the devices that can share it."""

    def weights(self, wanted: Wanted, device: Any) -> Iterator[Weights]:
        """Read, recompute or load one job's weights, as few at a time as memory needs."""

    def apply(self, probe: Probe, weights: Weights, device: Any) -> xr.Dataset:
        """The probe's results on the history's examples, over `member` and `step`."""


def measure(
    history: History,
    probes: Sequence[Probe],
    steps: Iterable[int] | None,
    members: Iterable[int] | None,
    progress: bool = False,
) -> xr.Dataset:
    """All probes' results, over member, step and the probes' own axes."""
    return merged(measure_each(history, probes, steps, members, progress))


def measure_each(
    history: History,
    probes: Sequence[Probe],
    steps: Iterable[int] | None,
    members: Iterable[int] | None,
    progress: bool = False,
) -> list[xr.Dataset]:
    """A dataset for each probe. The weights are read once for them all."""
    warn_of_unused_settings(probes)
    wanted = history.select(steps, members)

    def work(job: Wanted, device: Any) -> list[list[xr.Dataset]]:
        parts = []
        for weights in history.weights(job, device):
            results = [history.apply(probe, weights, device) for probe in probes]
            require_distinct(results)
            parts.append(results)
            advance(results[0].sizes["member"] * results[0].sizes["step"])
        return parts

    with Reporter(progress).bar("Replaying", sum(map(len, wanted.values()))) as advance:
        jobs, devices = history.jobs(probes, wanted)
        parts = [part for of_job in in_parallel(work, jobs, devices) for part in of_job]
    swept = {member: history.swept(member) for member in wanted}
    return [datasets.join([part[index] for part in parts], swept) for index in range(len(probes))]


def merged(each: Sequence[xr.Dataset]) -> xr.Dataset:
    if len(each) == 1:
        return each[0].copy()
    results = [name for dataset in each for name in dataset.data_vars]
    datasets.require_distinct_names(results, [dim for dataset in each for dim in dataset.dims])
    padding = {"token_id": -1, "block": -1, "token": ""}
    return xr.merge(each, join="outer", compat="equals", fill_value=padding)


def read_probes(written: Any) -> list[Probe]:
    """One probe or several, each as an instance, a name or its settings."""
    listed = written if isinstance(written, list | tuple) else [written]
    if not listed:
        raise InputError("No probe was given. Name one, such as scores.")
    return [validate(Probe, probe) for probe in listed]  # type: ignore[type-abstract]
