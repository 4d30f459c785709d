"""Whether a positional relation function suits a task, without training.

After Chen et al. (2510.04130).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from jaxattn.errors import InputError
from jaxattn.positions import Relation
from jaxattn.positions.relations import takes_scale
from jaxattn.tasks import Task
from jaxattn.theory.checks import number_from, require_function, require_task, whole_numbers


class Pair(NamedTuple):
    """A query and a key at one scale. `role` is None if the key is no operand."""

    scale: int
    query: int
    key: int
    role: str | None
    label: int

    def __str__(self) -> str:
        role = "irrelevant" if self.role is None else f"role '{self.role}'"
        return f"(i={self.query}, j={self.key}, n={self.scale}: {role}, label {self.label})"


@dataclass(frozen=True)
class RelationCheck:
    """
    Attributes:
        inconsistent_at: Two pairs with one role and different labels, if there are any.
        indistinct_at: Two pairs with one label and different roles, if there are any.
        labels: For each scale, how many labels the operands have had up to it.
        operators: Likewise for operators: the lists of labels from which one answer is computed.
            For a distinct relation, it bounds the task's sequential representation complexity.
    """

    inconsistent_at: tuple[Pair, Pair] | None
    indistinct_at: tuple[Pair, Pair] | None
    labels: dict[int, int]
    operators: dict[int, int]

    @property
    def consistent(self) -> bool:
        return self.inconsistent_at is None

    @property
    def distinct(self) -> bool:
        return self.indistinct_at is None

    def __bool__(self) -> bool:
        return self.consistent and self.distinct

    def __str__(self) -> str:
        faults = {"consistent": self.inconsistent_at, "distinct": self.indistinct_at}
        lines = [f"not {k}: {at[0]} and {at[1]}" if at else k for k, at in faults.items()]
        first, last = min(self.labels), max(self.labels)
        counts = {"labels": self.labels, "operators": self.operators}
        lines += [
            f"{k}: {n[first]} at scale {first}, {n[last]} by scale {last}"
            for k, n in counts.items()
        ]
        return "\n".join(lines)


def check_relation(
    task: Task,
    relation: Callable[..., Any] | Relation | None = None,
    scales: Iterable[int] = range(1, 21),
) -> RelationCheck:
    """Compare a function of (i, j) or (i, j, n), by default the task's own, with its `operands`."""
    require_task(task, Task)
    relation = task.relation if relation is None else relation
    scales = sorted(set(whole_numbers(scales, "scales", least=1)))
    if relation is None:
        raise InputError(f"check_relation needs a relation function, and {task.name} has none.")
    label = relation.label if isinstance(relation, Relation) else relation
    has_scale = callable(label) and takes_scale(label)
    require_function(label, "relation", ("i", "j", "n") if has_scale else ("i", "j"))

    first_pairs: dict[tuple[str | None, int], Pair] = {}
    seen: set[tuple[int, ...]] = set()
    labels, operators = {}, {}
    for scale in scales:
        for row in _rows(task, label, scale):
            for pair in row:
                first_pairs.setdefault((pair.role, pair.label), pair)
            seen.add(tuple(sorted(pair.label for pair in row if pair.role is not None)))
        labels[scale], operators[scale] = len(set().union(*seen)), len(seen)
    operands = [pair for pair in first_pairs.values() if pair.role is not None]
    return RelationCheck(
        _clash(operands, "role"), _clash(first_pairs.values(), "label"), labels, operators
    )


def _rows(task: Task, label: Callable[..., Any], scale: int) -> Iterator[list[Pair]]:
    hint = [scale] if takes_scale(label) else []
    label = partial(number_from, label, "relation")
    for query, operands in task.operands(scale).items():
        roles = {key: role for role, keys in operands.items() for key in keys}
        yield [
            Pair(scale, query, key, roles.get(key), int(label(query, key, *hint)))
            for key in range(query + 1)
        ]


def _clash(pairs: Iterable[Pair], shared: str) -> tuple[Pair, Pair] | None:
    """The first two that agree in one of role and label. No two agree in both."""
    firsts: dict[Any, Pair] = {}
    for pair in pairs:
        if (first := firsts.setdefault(getattr(pair, shared), pair)) is not pair:
            return first, pair
    return None
