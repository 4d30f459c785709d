"""The geometry of the last query's logits: its planes, and the margin of its top key."""

import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.positions import RoPE
from jaxattn.probes.contract import (
    Labelled,
    Measurements,
    Probe,
    attention_layers,
    by_layer,
    shared_encoding,
)
from jaxattn.probes.sites import at_queries, may_be_padded, unpadded, visible_keys
from jaxattn.tasks import Task


def discrepancy(logits: Float[Array, "*axes key"]) -> Float[Array, "*axes"]:
    """Return the gap between the top logit and the next distinct one, or 0 if all are equal.

    Logits that differ only by float32 rounding count as equal.
    """
    gaps = logits.max(axis=-1, keepdims=True) - logits
    distinct = gaps > 1e-6 * jnp.abs(logits).max(axis=-1, keepdims=True)
    least_gap = gaps.min(axis=-1, where=distinct, initial=jnp.inf)
    return jnp.where(distinct.any(axis=-1), least_gap, 0)


class Discrepancy(Probe):
    """Measure how far each head's top attention logit stands above the next, at the query.

    A wide gap keeps attention sharp on longer inputs. `discrepancy` is its mean over the examples,
    and `worst_discrepancy` the least. Only the keys that the query sees count.
    """

    name = "discrepancy"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        layers = attention_layers(model, self)

        def of_batch(batch: Example) -> Array:
            last = None if may_be_padded(batch) else 1
            activations = model(batch, last=last).activations
            logits = by_layer(at_queries(activations, batch), "logits")
            visible = visible_keys(model, layers, batch, batch.query_positions())
            top = logits.max(axis=-1, keepdims=True, where=visible, initial=-jnp.inf)
            return discrepancy(jnp.where(visible, logits, top))

        gaps = examples.in_batches(of_batch)
        return {
            "discrepancy": Labelled(gaps.mean(axis=0), ["layer", "head"]),
            "worst_discrepancy": Labelled(gaps.min(axis=0), ["layer", "head"]),
        }


class QueriesAndKeys(Probe):
    """Record the query and the keys of a few examples, as points in each plane that RoPE turns.

    It gives `rotated_query`, and `rotated_key` for each position up to the query.
    """

    name = "queries_and_keys"
    examples: PositiveInt | None = 4

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        encoding, geometry = shared_encoding(attention_layers(model, self), self)
        if not isinstance(encoding, RoPE):
            raise InputError(f"queries_and_keys needs RoPE, and this member has {encoding.name}.")
        activations = model(examples).activations
        planes = encoding.plane_features(geometry)
        queries = by_layer(at_queries(activations, examples), "rotated_query")[..., planes]
        keys = by_layer(activations, "rotated_key")[..., planes]
        is_present = unpadded(model, examples)
        keys = jnp.where(is_present[:, None, :, None, None, None], keys, jnp.nan)
        inner = ["head", "plane", "axis"]
        labels = {"axis": ["x", "y"]}
        return {
            "rotated_query": Labelled(queries, ["example", "layer", *inner], labels),
            "rotated_key": Labelled(keys, ["example", "layer", "key", *inner], labels),
        }
