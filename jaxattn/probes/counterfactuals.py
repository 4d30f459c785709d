"""Choosing the examples to intervene on, and asking a task for their counterfactuals and roles."""

import operator
import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PRNGKeyArray
from pydantic import PositiveInt

from jaxattn.errors import InputError, suggest
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Probe
from jaxattn.runtime.randomness import seeded_key
from jaxattn.tasks.contract import Task, with_answer_axis

OTHER_EXAMPLE = "other_example"

_COMPARE = {
    ">=": operator.ge,
    "<=": operator.le,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}


class SelectiveProbe(Probe):
    """A probe that can be confined to the examples whose strata meet some conditions.

    Attributes:
        where: One condition on the task's strata, such as `depth>=2`, or a list of them. `hard` is
            met where no shortcut works. The first `examples` that meet them all are used.
    """

    examples: PositiveInt | None = 256
    where: str | tuple[str, ...] = ()

    def __call__(
        self, model: Model, task: Task, examples: Example, *, init_key: PRNGKeyArray | None = None
    ) -> dict[str, Labelled]:
        if self.where and model.edits:
            # `where` reorders the examples. An edit with a row for each fails on a single one.
            jax.eval_shape(model, examples[:1])
        return super().__call__(model, task, examples, init_key=init_key)

    def choose(self, examples: Example) -> Example:
        """Select the examples to measure: the first `examples` that meet the conditions in `where`.

        Args:
            examples: The batch that the probe was called on.

        Returns:
            A batch whose size does not depend on the conditions, since shapes are static. If too
            few examples meet them, it ends with others, whose masks are false.
        """
        examples = jax.tree.map(jnp.asarray, examples)
        meets = jnp.ones(len(examples), bool)
        conditions = [self.where] if isinstance(self.where, str) else self.where
        for condition in conditions:
            meets &= _meets_condition(condition, examples)
        order = jnp.argsort(~meets, stable=True)
        return counting_only(examples, meets)[order[: self.examples]]


def _meets_condition(condition: str, examples: Example) -> Bool[Array, " batch"]:
    if condition == "hard":
        return jnp.asarray(examples.are_hard())
    comparisons = "|".join(_COMPARE)
    match = re.fullmatch(rf"\s*(\w+)\s*({comparisons})\s*(-?\d{{1,9}})\s*", condition)
    if not match:
        raise InputError(f"where needs conditions such as depth>=2, not '{condition}'.")
    stratum, comparison, number = match.groups()
    if stratum not in examples.strata:
        hint = suggest(stratum, examples.strata)
        raise InputError(f"The task has no stratum '{stratum}'. {hint}")
    return _COMPARE[comparison](examples.strata[stratum], int(number))


def has_answer(examples: Example) -> Bool[Array, " batch"]:
    """Return whether each example has any answer position that counts."""
    return jnp.asarray(examples.mask).any(axis=1)


def counting_only(examples: Example, counts: Bool[Array, " batch"]) -> Example:
    """Return the same batch, in which no answer of the other examples counts."""
    return replace(examples, mask=jnp.asarray(examples.mask) & counts[:, None])


def map_over_examples(method: Callable[..., dict[str, Any]], *batched: Any) -> dict[str, Any]:
    """Apply a task's method to each example. Its keys keep their order, which JAX would sort."""

    def in_order(*arguments: Any) -> dict[str, Any]:
        return OrderedDict(method(*arguments))

    return jax.vmap(in_order)(*batched)


def counterfactuals_of(task: Task, examples: Example, kind: str | None) -> Example:
    """Make a counterfactual of this kind for each example, by default of the task's first kind.

    Its mask is false unless both it and its example count, and their answers differ.
    """

    def counterfactuals_of_one(example: Example, key: Array) -> dict[str, Example]:
        by_kind = task.counterfactuals(example, key)
        return {name: with_answer_axis(changed) for name, changed in by_kind.items()}

    # Always the same keys, so that every member and step sees the same counterfactuals.
    keys = jax.random.split(seeded_key(0), len(examples))
    kinds = map_over_examples(counterfactuals_of_one, examples, keys)
    kinds[OTHER_EXAMPLE] = other_examples(examples)
    kind = kind or next(iter(kinds))
    if kind not in kinds:
        raise InputError(f"Task {task.name} has no counterfactual '{kind}'. {suggest(kind, kinds)}")
    counterfactuals = kinds[kind]
    for part in ("tokens", "answer"):
        new_shape = getattr(counterfactuals, part).shape[1:]
        old_shape = getattr(examples, part).shape[1:]
        if new_shape != old_shape:
            raise InputError(
                f"The counterfactual '{kind}' has {part} of shape {new_shape}, and its example "
                f"{old_shape}. Patching lines up positions, so give both the same length."
            )
    mask = jnp.asarray(counterfactuals.mask) & jnp.asarray(examples.mask)
    differs = jnp.any(mask & (counterfactuals.answer != examples.answer), axis=1, keepdims=True)
    scale = examples.scale if counterfactuals.scale is None else counterfactuals.scale
    return replace(counterfactuals, mask=mask & differs, scale=scale)


def other_examples(examples: Example) -> Example:
    """For each example, find the next one that counts and has its query at the same position.

    The mask is false where there is none. An example of another length would put padding under the
    query.
    """
    queries = jnp.where(has_answer(examples), examples.query_positions(), -1)
    order = jnp.argsort(queries, stable=True)
    # In this order, the examples that share a query position run from `first` up to `end`.
    first = jnp.searchsorted(queries[order], queries, side="left")
    end = jnp.searchsorted(queries[order], queries, side="right")
    next_rank = jnp.argsort(order) + 1
    next_rank = jnp.where(next_rank < end, next_rank, first)
    others = examples[order[next_rank]]
    return counting_only(others, end - first > 1)
