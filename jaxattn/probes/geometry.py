"""The geometry of the last query's logits: its planes, and the margin of its top key."""

import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.positions import RoPE
from jaxattn.probes.contract import Labelled, Measurements, Probe, by_layer, transformer_of
from jaxattn.tasks import Task


def discrepancy(logits: Float[Array, "*axes key"]) -> Float[Array, "*axes"]:
    """The gap between the top logit and the next distinct one, or 0 if all are equal.

    Logits that differ only by float32 rounding count as equal.
    """
    gaps = logits.max(axis=-1, keepdims=True) - logits
    distinct = gaps > 1e-6 * jnp.abs(logits).max(axis=-1, keepdims=True)
    return jnp.where(distinct.any(axis=-1), gaps.min(axis=-1, where=distinct, initial=jnp.inf), 0)


class Discrepancy(Probe):
    """Each head's mean `discrepancy` at the last query, and `worst_discrepancy`, its least."""

    name = "discrepancy"
    examples: PositiveInt | None = 256

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        visible = None if transformer_of(model, self).attend_to_self else -1

        def gaps(batch: Example) -> Array:
            activations = model(batch, last=1).activations
            rows = {site: value[..., -1, :visible] for site, value in activations.items()}
            return discrepancy(by_layer(rows, "logits"))

        found, axes = examples.in_batches(gaps), ["layer", "head"]
        return {
            "discrepancy": Labelled(found.mean(axis=0), axes),
            "worst_discrepancy": Labelled(found.min(axis=0), axes),
        }


class QueriesAndKeys(Probe):
    """The last `rotated_query` and every `rotated_key`, as points in each RoPE plane."""

    name = "queries_and_keys"
    examples: PositiveInt | None = 4

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        encoding = transformer_of(model, self).position
        if not isinstance(encoding, RoPE):
            raise InputError(f"queries_and_keys needs RoPE, and this member has {encoding.name}.")
        activations, planes = (
            model(examples).activations,
            encoding.plane_features(model.module.geometry),
        )
        queries = by_layer(activations, "rotated_query")[:, :, -1][..., planes]
        keys = by_layer(activations, "rotated_key")[..., planes]
        inner, labels = ["head", "plane", "axis"], {"axis": ["x", "y"]}
        return {
            "rotated_query": Labelled(queries, ["example", "layer", *inner], labels),
            "rotated_key": Labelled(keys, ["example", "layer", "key", *inner], labels),
        }
