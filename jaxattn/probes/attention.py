"""Where heads look: raw patterns, previous-token and induction scores, and the task's roles."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from pydantic import PositiveInt

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.positions import Pairs
from jaxattn.probes.contract import Labelled, Measurements, Probe, attention_layers, by_layer
from jaxattn.probes.counterfactuals import SelectiveProbe, has_answer, map_over_examples
from jaxattn.probes.sites import as_shares, last_in_role, unpadded, visible_keys
from jaxattn.tasks import Task


class Patterns(Probe):
    """Record every head's attention pattern on the first few examples.

    The result is `pattern`, over example, layer, head, query and key. Unlike the other probes, this
    one gives every position, including any padding.
    """

    name = "patterns"
    examples: PositiveInt | None = 4

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        patterns = by_layer(model(examples).activations, "pattern")
        return {"pattern": Labelled(patterns, ["example", "layer", "head", "query", "key"])}


class PreviousToken(Probe):
    """Measure how much each head attends to the position just before the attending one.

    The result is `previous_token`, over layer and head. It is the mean over the examples and over
    all their positions, except the first and any padding. A head that always looks one position
    back scores 1. `previous_token_uniform`, over layer, is what a head that attends evenly gets.
    """

    name = "previous_token"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return _attention_on("previous_token", _previous_positions, model, examples)


class Induction(Probe):
    """Measure how much each head attends to what followed earlier copies of the present token.

    The result is `induction`, over layer and head. It is measured on the task's own examples, as
    the mean over the positions whose token has occurred before, and is NaN if there are none. A
    token of several parts is a copy only if every part is the same. `induction_uniform`, over
    layer, is what a head that attends evenly gets.
    """

    name = "induction"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return _attention_on("induction", after_earlier_copies, model, examples)


class RoleAttention(SelectiveProbe):
    """Measure how much each head attends to each of the task's roles, beside uniform attention.

    The results are over layer, head and role. `role_attention` is the attention on the role's
    positions. `role_attention_uniform` is what a head would give them if it spread its attention
    evenly over the keys that it sees. Both are means over the examples that have the role, and are
    NaN if none does.

    Attributes:
        at: The name of the role whose last position attends. If it is not set, the query does.
    """

    name = "role_attention"
    at: str | None = None

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        layers = attention_layers(model, self)
        labels = {"role": list(map_over_examples(task.roles, examples))}

        def on_roles(batch: Example) -> tuple[Array, Array, Array]:
            roles = map_over_examples(task.roles, batch)
            queries = batch.query_positions() if self.at is None else last_in_role(roles, self.at)
            patterns = by_layer(model(batch).activations, "pattern")
            rows = as_shares(patterns[jnp.arange(len(batch)), :, :, queries], layers)
            uniform_rows = _uniform_over(visible_keys(model, layers, batch, queries))
            uniform_rows = jnp.broadcast_to(uniform_rows, rows.shape)

            masks = jnp.stack(list(roles.values()), axis=1)
            attention = jnp.einsum("blhk,brk->blhr", rows, masks.astype(float))
            uniform = jnp.einsum("blhk,brk->blhr", uniform_rows, masks.astype(float))
            has_query = has_answer(batch) & (queries >= 0)
            return attention, uniform, masks.any(axis=-1) & has_query[:, None]

        attention, uniform, is_counted = examples.in_batches(on_roles, size=32)

        def mean(shares: Array) -> Labelled:
            means = shares.mean(axis=0, where=is_counted[:, None, None])
            return Labelled(means, ["layer", "head", "role"], labels)

        return {"role_attention": mean(attention), "role_attention_uniform": mean(uniform)}


def _previous_positions(batch: Example) -> Bool[Array, "batch query key"]:
    is_previous = jnp.eye(batch.tokens.shape[1], k=-1, dtype=bool)
    return is_previous[None].repeat(len(batch), axis=0)


def after_earlier_copies(batch: Example) -> Bool[Array, "batch query key"]:
    """Mark, for each query, the keys that follow an earlier copy of its token."""
    parts = batch.tokens.reshape(*batch.tokens.shape[:2], -1)
    is_copy = jnp.all(parts[:, :, None] == parts[:, None], axis=-1)
    is_earlier_copy = jnp.tril(is_copy, k=-1)
    return jnp.roll(is_earlier_copy, 1, axis=-1)


def _attention_on(
    name: str, targets: Callable[[Example], Array], model: Model, examples: Example
) -> Measurements:
    """Sum each head's attention on the target keys, and average over the queries that have any."""

    def totals(batch: Example) -> tuple[Array, Array, Array]:
        patterns = by_layer(model(batch).activations, "pattern")
        patterns = as_shares(patterns, model.attention_layers())
        is_target = targets(batch) & unpadded(model, batch)[:, :, None]
        attention = jnp.sum(patterns * is_target[:, None, None], axis=(-2, -1))
        even = uniform_patterns(model, batch, patterns)
        uniform = jnp.sum(even * is_target[:, None], axis=(-2, -1))
        queries = is_target.any(axis=-1).sum(axis=-1)
        return attention, uniform, queries

    attention, uniform, queries = examples.in_batches(totals, size=32)
    return {
        name: Labelled(attention.sum(axis=0) / queries.sum(), ["layer", "head"]),
        f"{name}_uniform": Labelled(uniform.sum(axis=0) / queries.sum(), ["layer"]),
    }


def uniform_patterns(
    model: Model, batch: Example, patterns: Float[Array, "batch layer head query key"]
) -> Float[Array, "#batch layer query key"]:
    """Attend equally to each key that a query sees."""
    positions = jnp.arange(batch.tokens.shape[1])
    pairs = Pairs.of(positions, positions)
    is_padding = model.signature.is_padding(batch.tokens)
    visible = [layer.visible(pairs, is_padding) for layer in model.attention_layers()]
    layers = patterns.shape[1]
    if len(visible) != layers:  # Other attention is causal unless it is seen to look ahead.
        looks_ahead = jnp.triu(patterns, 1).any(axis=(0, 2, 3, 4))
        visible = [(pairs.key <= pairs.query) | looks_ahead[layer] for layer in range(layers)]
    return _uniform_over(jnp.stack(jnp.broadcast_arrays(*visible), axis=1))


def _uniform_over(visible: Bool[Array, "*axes key"]) -> Float[Array, "*axes key"]:
    return visible / jnp.maximum(visible.sum(axis=-1, keepdims=True), 1)
