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
    """A query and a key position at one scale. `role` is None if the key is not an operand."""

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
    """The verdict of `check_relation`. It is true if the relation is consistent and distinct.

    Attributes:
        inconsistent_at: Two pairs with one role and different labels, if there are any.
        indistinct_at: Two pairs with one label and different roles, if there are any.
        labels: For each scale, how many labels the operands have had up to that scale.
        operators: For each scale, how many operators there have been up to that scale. An operator
            is the list of labels from which one answer is computed. For a distinct relation, their
            number bounds the task's sequential representation complexity.
    """

    inconsistent_at: tuple[Pair, Pair] | None
    indistinct_at: tuple[Pair, Pair] | None
    labels: dict[int, int]
    operators: dict[int, int]

    @property
    def consistent(self) -> bool:
        """Whether each role keeps one label at every query and scale."""
        return self.inconsistent_at is None

    @property
    def distinct(self) -> bool:
        """Whether no label is shared by two roles, or by a role and an irrelevant key."""
        return self.indistinct_at is None

    def __bool__(self) -> bool:
        return self.consistent and self.distinct

    def __str__(self) -> str:
        lines = []
        conflicts = {"consistent": self.inconsistent_at, "distinct": self.indistinct_at}
        for quality, conflict in conflicts.items():
            if conflict:
                lines.append(f"not {quality}: {conflict[0]} and {conflict[1]}")
            else:
                lines.append(quality)
        first = min(self.labels)
        last = max(self.labels)
        for name, counts in {"labels": self.labels, "operators": self.operators}.items():
            lines.append(
                f"{name}: {counts[first]} at scale {first}, {counts[last]} by scale {last}"
            )
        return "\n".join(lines)


def check_relation(
    task: Task,
    relation: Callable[..., Any] | Relation | None = None,
    scales: Iterable[int] = range(1, 21),
) -> RelationCheck:
    """Check, without training, whether a positional relation function suits a task.

    The function's labels are compared with the roles in `task.operands`. It is consistent if each
    role keeps one label at every scale. It is distinct if no label is shared by two roles, or by a
    role and an irrelevant key. After Chen et al. (arXiv 2510.04130).

    Args:
        task: A task that defines `operands`, as the tasks on digits do.
        relation: A `Relation`, or a function of the query's position i, the key's position j and
            optionally the scale n. By default it is the task's own.
        scales: The scales at which to compare.

    Returns:
        A verdict with the booleans `consistent` and `distinct`, which is itself true if both are.
        Printed, it shows a counterexample for each that fails, and how the numbers of `labels` and
        `operators` grow with the scale.

    Example:
        In Copy, the digit to read lies n places back, so the distance alone is not a good label.

        >>> from jaxattn.tasks import Copy
        >>> from jaxattn.theory import check_relation
        >>> check_relation(Copy(), lambda i, j: i - j).consistent
        False
        >>> bool(check_relation(Copy(), lambda i, j, n: i - j == n))
        True
    """
    require_task(task, Task)
    if relation is None:
        relation = task.relation
    scales = sorted(set(whole_numbers(scales, "scales", least=1)))
    if relation is None:
        raise InputError(f"check_relation needs a relation function, and {task.name} has none.")
    label = relation.label if isinstance(relation, Relation) else relation
    if callable(label) and takes_scale(label):
        require_function(label, "relation", arguments=("i", "j", "n"))
    else:
        require_function(label, "relation", arguments=("i", "j"))

    first_pairs: dict[tuple[str | None, int], Pair] = {}
    operator_set: set[tuple[int, ...]] = set()
    labels = {}
    operators = {}
    for scale in scales:
        for row in _pairs_by_query(task, label, scale):
            for pair in row:
                first_pairs.setdefault((pair.role, pair.label), pair)
            operator = sorted(pair.label for pair in row if pair.role is not None)
            operator_set.add(tuple(operator))
        labels[scale] = len(set().union(*operator_set))
        operators[scale] = len(operator_set)
    operands = [pair for pair in first_pairs.values() if pair.role is not None]
    return RelationCheck(
        inconsistent_at=_find_conflict(operands, shared="role"),
        indistinct_at=_find_conflict(first_pairs.values(), shared="label"),
        labels=labels,
        operators=operators,
    )


def _pairs_by_query(task: Task, label: Callable[..., Any], scale: int) -> Iterator[list[Pair]]:
    """For each query that answers at this scale, yield its pairs with the keys that it sees."""
    hint = [scale] if takes_scale(label) else []
    label_of = partial(number_from, label, "relation")
    for query, operands in task.operands(scale).items():
        roles = {key: role for role, keys in operands.items() for key in keys}
        row = []
        for key in range(query + 1):
            number = int(label_of(query, key, *hint))
            row.append(Pair(scale=scale, query=query, key=key, role=roles.get(key), label=number))
        yield row


def _find_conflict(pairs: Iterable[Pair], shared: str) -> tuple[Pair, Pair] | None:
    """Find the first two pairs that have the same `shared` field, which is role or label.

    No two of the given pairs agree in both, so these two differ in the other.
    """
    firsts: dict[Any, Pair] = {}
    for pair in pairs:
        first = firsts.setdefault(getattr(pair, shared), pair)
        if first is not pair:
            return first, pair
    return None
