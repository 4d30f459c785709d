"""The checks that training applies to the user's own classes, before it writes anything."""

import json
import warnings
from collections import defaultdict

import numpy as np

from jaxattn.conformance.networks import architecture_problems, encoding_problems, freezing_problems
from jaxattn.conformance.objectives import (
    clipping_problems,
    optimizer_problems,
    penalty_problems,
    schedule_problems,
)
from jaxattn.conformance.trials import refuse
from jaxattn.errors import InputError
from jaxattn.positions import Encoding
from jaxattn.settings import is_users, sections, users_classes
from jaxattn.store import Table
from jaxattn.training.config import Config
from jaxattn.training.plans.plan import Plan
from jaxattn.training.programs import Programs
from jaxattn.training.schedules import Schedule
from jaxattn.training.snapshots import result_shapes


def check_own_code(plan: Plan) -> None:
    trainings: dict[Programs, list[Config]] = defaultdict(list)
    for group in plan.unfinished:
        trainings[group.programs] += group.configs
    has_begun = any(group.folder.blocks() for group in plan.groups)
    for programs, configs in trainings.items():
        _check_components(programs, configs)
        if not has_begun:  # Their fixes change the training, which a stored run cannot do.
            _check_recipe(programs)
    if any(users_classes(group.config) for group in plan.groups):
        _rehearse_results(plan)


def _check_components(programs: Programs, members: list[Config]) -> None:
    model = programs.config.model
    train = programs.config.train
    if is_users(type(model)):
        refuse(model, architecture_problems(programs))
    if is_users(type(train.optimizer)):
        most_decay = max(member.train.weight_decay for member in members)
        refuse(train.optimizer, optimizer_problems(programs, most_decay))
    if isinstance(train.schedule, Schedule):
        for member in {(one.train.schedule, one.train.steps): one for one in members}.values():
            refuse(train.schedule, schedule_problems(member))
    # What follows may be meant, so it does not stop a run.
    own = [(at, one) for at, one in enumerate(train.penalties) if is_users(type(one))]
    doubts = [(one.name, penalty_problems(programs, at)) for at, one in own]
    encodings = [kind for kind in users_classes(model) if issubclass(kind, Encoding)]
    rotating = [kind for kind in encodings if kind.rotate is not Encoding.rotate]
    if rotating:
        doubts.append((rotating[0].name, encoding_problems(programs)))
    for name, problems in doubts:
        for problem in problems:
            warnings.warn(f"{name}: {problem}.", stacklevel=1)


def _check_recipe(programs: Programs) -> None:
    optimizer = programs.config.train.optimizer
    if is_users(type(optimizer)):
        refuse(optimizer, clipping_problems(programs))
    for _, section in sections(programs.config.model):
        if isinstance(section, Encoding) and is_users(type(section)):
            refuse(section, freezing_problems(programs))


def _rehearse_results(plan: Plan) -> None:
    """Pack, join and export blank results with the names that the user's own code gives them."""
    from jaxattn.analysis import datasets  # Only these runs need to wait for xarray.

    tables = []
    for group in {group.programs: group for group in plan.groups}.values():
        results = result_shapes(group.probe_programs())
        axes = {name: [(dim, at[:2]) for dim, at in got.axes] for name, got in results.items()}
        blanks = {name: np.zeros([1, 1, *(len(at) for _, at in axes[name])]) for name in axes}
        tables.append((group.members[:1], Table(np.zeros(1, int), blanks, axes)))
    try:
        json.dumps([table.pack("evaluations")[0] for _, table in tables])
        swept = {member: plan.manifest.swept(member) for (member,), _ in tables}
        parts = [datasets.from_table(table, members) for members, table in tables]
        datasets.as_netcdf(datasets.join(parts, swept)).to_netcdf(engine="h5netcdf")
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The results of these probes cannot be stored together ({error}). Label each axis "
            "with numbers alone or with text alone."
        ) from error
