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
from jaxattn.settings import is_users, users_classes
from jaxattn.store import Block, EvaluationSet, Table
from jaxattn.training.copies import opens_alike
from jaxattn.training.group import Group
from jaxattn.training.sets.held_out import redraw_examples
from jaxattn.training.snapshots import result_shapes

_BEHAVIOUR = ("loss", "accuracy")
# Room for another device's rounding, which may also turn the odd answer.
_RELATIVE = 1e-3
_ABSOLUTE = 1e-4
_TURNED = 0.01


def check_network(group: Group, stored: EvaluationSet, device: Any) -> None:
    """The task must draw the stored examples, and the weights give the recorded results."""
    examples = redraw_examples(group.programs, stored, device).as_batch()
    changed = _changed_results(group, (Accuracy(),), _BEHAVIOUR, examples, device)
    if changed:
        raise _changed(group, f"the stored weights no longer give the recorded {changed[0]}")
    # Untrained weights can hide an edit, as where a parameter starts at zero.
    if all(block.first == group.first_step for block, _ in _witnesses(group)):
        check_update(group, device)


def check_recorded(group: Group, examples: Example, device: Any) -> None:
    """As `check_network`, and the user's probes must give the results that they gave."""
    probes = group.programs.recorded_probes
    own = tuple(probe for probe in probes if is_users(type(probe)))
    names = {*_BEHAVIOUR, *result_shapes(group.probe_programs(own))}
    names |= _recorded_names(group) - result_shapes(group.probe_programs(probes)).keys()
    changed = _changed_results(group, probes, names, examples, device)
    if changed:
        raise _changed(group, f"'{changed[0]}' is no longer measured as it was recorded")


def check_update(group: Group, device: Any) -> None:
    """The first block of training and the last must begin as they did, but for rounding."""
    pairs = _neighbours(group)
    for before, block in dict.fromkeys([*pairs[:1], *pairs[-1:]]):
        if not opens_alike(group, device, before.state(), block, range(len(group.members))):
            raise _changed(group, f"step {block.first} no longer trains as it did")


def check_origin(group: Group, examples: Example, device: Any) -> None:
    """Without a manifest, only the same bits show that these settings made the stored blocks."""
    reason = next(_signs_of_another_origin(group, examples, device), None)
    if reason:
        raise InputError(
            f"{group.folder.path} has no run.json to go by, and this command does not lead to its "
            f"blocks: {reason}. Repeat the exact command where the run was trained, or restore "
            "run.json from a copy."
        )


def _signs_of_another_origin(group: Group, examples: Example, device: Any) -> Iterator[str]:
    blocks = group.folder.blocks()
    config = group.config
    if blocks[0].first != group.first_step or blocks[-1].last > config.train.steps:
        yield f"they hold steps {blocks[0].first} to {blocks[-1].last}"
    first = group.first_chunk(group.first_state(device)).log
    if not np.array_equal(first.values["checksum"], blocks[0].checksums([group.first_step])):
        yield "they have other members, or other first weights"
    scheduled = config.evaluate.steps(group.first_step, config.train.steps)
    for block in blocks:
        due = {step for step in scheduled if block.first <= step <= block.last}
        if not due <= set(block.table("evaluations").steps):
            yield "they were evaluated at other steps"
    for before, block in _neighbours(group):
        end = block.last if block == blocks[-1] else block.first
        for chunk in group.unroll(device, before.state(), before.last, end):
            if (chunk.log.values["checksum"] != block.checksums(chunk.log.steps)).any():
                yield f"training gives other weights from step {chunk.log.steps[0]}"
    probes = group.programs.recorded_probes
    names = _recorded_names(group)
    for probe in probes:
        given = result_shapes(group.probe_programs((probe,)))
        if given and not names.intersection(given):
            yield f"'{min(given)}' is not measured as it was recorded"
    for name in _changed_results(group, probes, names, examples, device):
        yield f"'{name}' is not measured as it was recorded"


def _neighbours(group: Group) -> list[tuple[Block, Block]]:
    pairs = pairwise(group.folder.blocks())
    return [(one, after) for one, after in pairs if one.last + 1 == after.first and one.has_state()]


def _recorded_names(group: Group) -> set[str]:
    return {name for _, recorded in _witnesses(group) for name in recorded.values}


def _witnesses(group: Group) -> Iterator[tuple[Block, Table]]:
    """The evaluation of a stored step near the run's start, its middle and its end."""
    blocks = group.folder.blocks()
    found: set[Block] = set()
    for search in (blocks, blocks[len(blocks) // 2 :: -1], blocks[::-1]):
        for block in takewhile(lambda one: one not in found, search):
            recorded = block.table("evaluations")
            rows = np.flatnonzero(np.isin(recorded.steps, block.stored_steps()))
            if len(rows):
                found.add(block)
                yield block, recorded.select(rows[-1:])
                break


def _changed_results(
    group: Group,
    probes: tuple[Probe, ...],
    names: Collection[str],
    examples: Example,
    device: Any,
) -> list[str]:
    changed = []
    for block, recorded in _witnesses(group):
        params = block.params(recorded.steps.tolist(), range(len(group.members)))
        measured = group.evaluate(probes, params, examples, device)
        changed += [name for name in sorted(names) if not _agrees(name, recorded, measured)]
    return changed


def _agrees(name: str, recorded: Table, measured: Table) -> bool:
    if name not in recorded.values or name not in measured.values:
        return False
    axes = [[(dim, list(labels)) for dim, labels in t.axes[name]] for t in (recorded, measured)]
    if axes[0] != axes[1]:
        return False
    old = recorded.values[name]
    new = measured.values[name]
    if old.dtype == bool:
        return bool(np.mean(old != new) <= _TURNED)
    slack = _TURNED if name == "accuracy" else _ABSOLUTE
    return np.allclose(new, old, _RELATIVE, slack, equal_nan=True)


def _changed(group: Group, sign: str) -> ChangedCodeError:
    names = ", ".join(dict.fromkeys(kind.name for kind in users_classes(group.config)))
    return ChangedCodeError(
        f"Your own code has changed since this run was stored ({names}): {sign}. Restore it, or "
        "train in another folder."
    )
