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
        where: One condition on the task's strata, such as `depth>=2`, or a list of them. The first
            `examples` that meet them all are used.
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
        for condition in [self.where] if isinstance(self.where, str) else self.where:
            meets &= _meets_condition(condition, examples)
        return counting_only(examples, meets)[jnp.argsort(~meets, stable=True)[: self.examples]]


def _meets_condition(condition: str, examples: Example) -> Bool[Array, " batch"]:
    match = re.fullmatch(rf"\s*(\w+)\s*({'|'.join(_COMPARE)})\s*(-?\d{{1,9}})\s*", condition)
    if not match:
        raise InputError(f"where needs conditions such as depth>=2, not '{condition}'.")
    if match[1] not in examples.strata:
        raise InputError(
            f"The task has no stratum '{match[1]}'. {suggest(match[1], examples.strata)}"
        )
    return _COMPARE[match[2]](examples.strata[match[1]], int(match[3]))


def has_answer(examples: Example) -> Bool[Array, " batch"]:
    """Return whether each example has any answer position that counts."""
    return jnp.asarray(examples.mask).any(axis=1)


def counting_only(examples: Example, counts: Bool[Array, " batch"]) -> Example:
    """Return the same batch, in which no answer of the other examples counts."""
    return replace(examples, mask=jnp.asarray(examples.mask) & counts[:, None])


def map_over_examples(method: Callable[..., dict[str, Any]], *batched: Any) -> dict[str, Any]:
    """Apply a task's method to each example. Its keys keep their order, which JAX would sort."""
    return jax.vmap(lambda *one: OrderedDict(method(*one)))(*batched)


def counterfactuals_of(task: Task, examples: Example, kind: str | None) -> Example:
    """Make a counterfactual of this kind for each example, by default of the task's first kind.

    Its mask is false unless both it and its example count, and their answers differ.
    """

    def counterfactuals_of_one(example: Example, key: Array) -> dict[str, Example]:
        return {
            name: with_answer_axis(one) for name, one in task.counterfactuals(example, key).items()
        }

    # Always the same keys, so that every member and step sees the same counterfactuals.
    keys = jax.random.split(seeded_key(0), len(examples))
    kinds = map_over_examples(counterfactuals_of_one, examples, keys)
    kinds[OTHER_EXAMPLE] = other_examples(examples)
    kind = kind or next(iter(kinds))
    if kind not in kinds:
        raise InputError(f"Task {task.name} has no counterfactual '{kind}'. {suggest(kind, kinds)}")
    counterfactuals = kinds[kind]
    for part in ("tokens", "answer"):
        shapes = [getattr(one, part).shape[1:] for one in (counterfactuals, examples)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"The counterfactual '{kind}' has {part} of shape {shapes[0]}, and its example "
                f"{shapes[1]}. Patching lines up positions, so give both the same length."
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
    first, end = (jnp.searchsorted(queries[order], queries, side) for side in ("left", "right"))
    next_rank = jnp.argsort(order) + 1
    others = examples[order[jnp.where(next_rank < end, next_rank, first)]]
    return counting_only(others, end - first > 1)
