"""Whether today's code and settings still give what a group stored.

Own code is judged by what it computes and not by its text. So a new comment passes, and an edit to
a file that it imports does not.
"""

from collections.abc import Collection, Iterator
from itertools import pairwise, takewhile
from typing import Any

import numpy as np

from jaxattn.errors import ChangedCodeError, InputError
from jaxattn.examples import Example
from jaxattn.probes import Accuracy, Probe
from jaxattn.settings.components import is_users, users_classes
from jaxattn.store.blocks import Block
from jaxattn.store.tables import Table
from jaxattn.training.cohort import Cohort

_BEHAVIOUR = ("loss", "accuracy")
# Room for another device's rounding, which may also turn the odd answer.
_RELATIVE, _ABSOLUTE, _TURNED = 1e-3, 1e-4, 0.01


def check_network(cohort: Cohort, examples: Example, device: Any) -> None:
    """The stored weights must still give the recorded loss and accuracy."""
    for name in _changed_results(cohort, (Accuracy(),), _BEHAVIOUR, examples, device):
        raise _changed(cohort, f"the stored weights no longer give the recorded {name}")
    # Untrained weights can hide an edit, as where a parameter starts at zero.
    if all(block.first == cohort.first_step for block, _ in _witnesses(cohort)):
        check_update(cohort, device)


def check_recorded(cohort: Cohort, examples: Example, device: Any) -> None:
    """As `check_network`, and the user's probes must give the results that they gave."""
    program, probes = cohort.program, cohort.program.recorded_probes
    own = tuple(probe for probe in probes if is_users(type(probe)))
    names = {*_BEHAVIOUR, *program.measurer(own).result_shapes()}
    names |= _recorded_names(cohort) - program.measurer(probes).result_shapes().keys()
    for name in _changed_results(cohort, probes, names, examples, device):
        raise _changed(cohort, f"'{name}' is no longer measured as it was recorded")


def check_update(cohort: Cohort, device: Any) -> None:
    """The first block of training and the last must begin with the recorded loss and gradient."""
    pairs = _neighbours(cohort)
    for before, block in dict.fromkeys([*pairs[:1], *pairs[-1:]]):
        if not cohort.opens_alike(device, before.state(), block):
            raise _changed(cohort, f"step {block.first} no longer trains as it did")


def check_origin(cohort: Cohort, first: Table, examples: Example, device: Any) -> None:
    """Without a manifest, only the same bits show that these settings made the stored blocks.

    `first` is the log of the group's first step under these settings.
    """
    if reason := next(_signs_of_another_origin(cohort, first, examples, device), None):
        raise InputError(
            f"{cohort.folder.path} has no run.json to go by, and this command does not lead to its "
            f"blocks: {reason}. Repeat the exact command where the run was trained, or restore "
            "run.json from a copy."
        )


def _signs_of_another_origin(
    cohort: Cohort, first: Table, examples: Example, device: Any
) -> Iterator[str]:
    blocks, config, program = cohort.folder.blocks(), cohort.config, cohort.program
    if blocks[0].first != cohort.first_step or blocks[-1].last > config.train.steps:
        yield f"they hold steps {blocks[0].first} to {blocks[-1].last}"
    if not np.array_equal(first.values["checksum"], blocks[0].checksums([cohort.first_step])):
        yield "they have other members, or other first weights"
    scheduled = config.evaluate.steps(cohort.first_step, config.train.steps)
    for block in blocks:
        due = {step for step in scheduled if block.first <= step <= block.last}
        if not due <= set(block.table("evaluations").steps):
            yield "they were evaluated at other steps"
    for before, block in _neighbours(cohort):
        end = block.last if block == blocks[-1] else block.first
        for stretch in program.unroll(device, cohort.numbers, before.state(), before.last, end):
            if (stretch.log.values["checksum"] != block.checksums(stretch.log.steps)).any():
                yield f"training gives other weights from step {stretch.log.steps[0]}"
    probes = program.recorded_probes
    names = _recorded_names(cohort) | program.measurer(probes).result_shapes().keys()
    for name in _changed_results(cohort, probes, names, examples, device):
        yield f"'{name}' is not measured as it was recorded"


def _neighbours(cohort: Cohort) -> list[tuple[Block, Block]]:
    return [pair for pair in pairwise(cohort.folder.blocks()) if pair[0].last + 1 == pair[1].first]


def _recorded_names(cohort: Cohort) -> set[str]:
    return {name for _, recorded in _witnesses(cohort) for name in recorded.values}


def _witnesses(cohort: Cohort) -> Iterator[tuple[Block, Table]]:
    """The evaluation of a stored step near the run's start, its middle and its end."""
    blocks = cohort.folder.blocks()
    found: set[Block] = set()
    for search in (blocks, blocks[len(blocks) // 2 :: -1], blocks[::-1]):
        for block in takewhile(lambda one: one not in found, search):
            recorded = block.table("evaluations")
            if len(rows := np.flatnonzero(np.isin(recorded.steps, block.stored_steps()))):
                found.add(block)
                yield block, recorded.select(rows[-1:])
                break


def _changed_results(
    cohort: Cohort,
    probes: tuple[Probe, ...],
    names: Collection[str],
    examples: Example,
    device: Any,
) -> Iterator[str]:
    for block, recorded in _witnesses(cohort):
        params = block.params(recorded.steps.tolist(), range(len(cohort.members)))
        measured = cohort.program.measure(device, probes, cohort.numbers, params, examples)
        yield from (name for name in sorted(names) if not _agrees(name, recorded, measured))


def _agrees(name: str, recorded: Table, measured: Table) -> bool:
    if name not in recorded.values or name not in measured.values:
        return False
    axes = [[(dim, list(labels)) for dim, labels in t.axes[name]] for t in (recorded, measured)]
    if axes[0] != axes[1]:
        return False
    old, new = recorded.values[name], measured.values[name]
    if old.dtype == bool:
        return bool(np.mean(old != new) <= _TURNED)
    slack = _TURNED if name == "accuracy" else _ABSOLUTE
    return np.allclose(new, old, _RELATIVE, slack, equal_nan=True)


def _changed(cohort: Cohort, sign: str) -> ChangedCodeError:
    names = ", ".join(dict.fromkeys(kind.name for kind in users_classes(cohort.config)))
    return ChangedCodeError(
        f"Your own code has changed since this run was stored ({names}): {sign}. Restore it, or "
        "train in another folder."
    )
