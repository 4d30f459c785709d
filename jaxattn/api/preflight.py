"""Checks before a run writes anything: of settings that cannot act, and of what cannot be kept."""

import json
import warnings
from collections.abc import Sequence

import numpy as np

from jaxattn.errors import InputError
from jaxattn.probes import Probe
from jaxattn.settings.base import Settings, sections
from jaxattn.settings.components import users_classes
from jaxattn.settings.tracing import check_rounding
from jaxattn.store.manifest import Manifest
from jaxattn.store.tables import Table
from jaxattn.training.cohort import Cohort
from jaxattn.training.config import Config


def check_settings(configs: Sequence[Config], is_fork: bool) -> None:
    """Warn of each setting that will not do what it says. A fork's are compared with its parent."""
    check_rounding(configs)
    _warn_of_zero_rate(configs)
    if not is_fork:
        warn_of_idle_settings(configs)
    for evaluate in dict.fromkeys(config.evaluate for config in configs):
        warn_of_few_examples(evaluate.probes, evaluate.examples)


def warn_of_idle_settings(members: Sequence[Settings]) -> None:
    """Of those that are changed from their defaults, and act in none of the members."""
    idle, acting = {}, set()
    for member in members:
        for prefix, section in sections(member):
            reasons = section.idle()
            for name in section.written():
                if name in reasons:
                    idle[prefix + name] = reasons[name]
                else:
                    acting.add(prefix + name)
    for key in sorted(idle.keys() - acting):
        warnings.warn(f"{key} has no effect with {idle[key]}.", stacklevel=2)


def warn_of_few_examples(probes: Sequence[Probe], available: int) -> None:
    for probe in probes:
        if "examples" in probe.model_fields_set and (probe.examples or 0) > available:
            warnings.warn(
                f"The probe {probe.name} has examples={probe.examples}, and the evaluation set has "
                f"only {available}, so it uses those. For more, raise evaluate.examples.",
                stacklevel=2,
            )


def _warn_of_zero_rate(configs: Sequence[Config]) -> None:
    for train in (config.filled().train for config in configs):
        decayed = train.schedule != "constant" and train.final_rate_ratio == 0
        if decayed and train.steps > max(train.decay_steps or 0, train.warmup_steps):
            warnings.warn(
                f"The learning rate is zero after step {train.decay_steps} of {train.steps}, so "
                "later steps change nothing. See train.decay_steps and train.final_rate_ratio.",
                stacklevel=2,
            )
            return


def rehearse_results(manifest: Manifest, cohorts: Sequence[Cohort]) -> None:
    """Pack, join and export blank results with the names that the user's own code gives them."""
    if not any(users_classes(cohort.config) for cohort in cohorts):
        return
    from jaxattn.analysis import datasets  # Only these runs need to wait for xarray.

    firsts = {cohort.program: cohort.members[0] for cohort in cohorts}
    tables = []
    for program, member in firsts.items():
        results = program.measurer(program.recorded_probes).result_shapes()
        axes = {name: [(dim, at[:2]) for dim, at in got.axes] for name, got in results.items()}
        blanks = {name: np.zeros([1, 1, *(len(at) for _, at in axes[name])]) for name in axes}
        tables.append(([member], Table(np.zeros(1, int), blanks, axes)))
    try:
        json.dumps([table.pack("evaluations")[0] for _, table in tables])
        joined = datasets.to_dataset(tables, {one: manifest.swept(one) for one in firsts.values()})
        datasets.as_netcdf(joined).to_netcdf(engine="h5netcdf")
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The results of these probes cannot be stored together ({error}). Label each axis "
            "with numbers alone or with text alone."
        ) from error
