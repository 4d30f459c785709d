"""Where heads look: raw patterns, and the previous-token and induction scores."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool
from pydantic import PositiveInt

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe, by_layer
from jaxattn.probes.sites import unpadded
from jaxattn.tasks import Task


class Patterns(Probe):
    """Every head's attention `pattern` on the first few examples."""

    name = "patterns"
    examples: PositiveInt | None = 4

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        patterns = by_layer(model(examples).activations, "pattern")
        return {"pattern": Labelled(patterns, ["example", "layer", "head", "query", "key"])}


class PreviousToken(Probe):
    """`previous_token`: each head's mean attention on the position just before the query."""

    name = "previous_token"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        def targets(batch: Example) -> Array:
            return jnp.eye(batch.tokens.shape[1], k=-1, dtype=bool)[None].repeat(len(batch), 0)

        return {"previous_token": _attention_on(targets, model, examples)}


class Induction(Probe):
    """`induction`: each head's mean attention on what followed earlier copies of the query token.

    It is measured on the task's own examples, over the queries that have an earlier copy, and is
    NaN if none has. A token of several parts is a copy only if every part is.
    """

    name = "induction"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return {"induction": _attention_on(_after_earlier_copies, model, examples)}


def _after_earlier_copies(batch: Example) -> Bool[Array, "batch query key"]:
    parts = batch.tokens.reshape(*batch.tokens.shape[:2], -1)
    earlier_copy = jnp.tril(jnp.all(parts[:, :, None] == parts[:, None], axis=-1), k=-1)
    return jnp.roll(earlier_copy, 1, axis=-1)


def _attention_on(targets: Callable[[Example], Array], model: Model, examples: Example) -> Labelled:
    """Total attention on the target keys, averaged over the queries that have any."""

    def totals(batch: Example) -> tuple[Array, Array]:
        patterns = by_layer(model(batch).activations, "pattern")
        chosen = targets(batch) & unpadded(batch)[:, :, None]
        attention = jnp.sum(patterns * chosen[:, None, None], axis=(-2, -1))
        return attention, chosen.any(axis=-1).sum(axis=-1)

    attention, queries = examples.in_batches(totals, size=32)
    return Labelled(attention.sum(axis=0) / queries.sum(), ["layer", "head"])
