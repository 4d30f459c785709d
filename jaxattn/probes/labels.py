"""Label maps: which row of its table RPE, IPE or LBPE gives to each query-key pair."""

import jax.numpy as jnp
from pydantic import PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.positions import LBPE, Pairs
from jaxattn.positions.relative import LabelledEncoding
from jaxattn.probes.contract import Labelled, Measurements, Probe, attention_layers, shared_encoding
from jaxattn.tasks import Task


class Labels(Probe):
    """Find which row of its table RPE, IPE or LBPE gives to each query and key of one example.

    It reads the first example. `label` is the heaviest row, and `label_weight` the weight of each
    `row`. Only LBPE has weights between 0 and 1. Both are NaN where the key follows a causal query.
    """

    name = "labels"
    examples: PositiveInt | None = 1

    def unused(self) -> dict[str, str]:
        return {"examples": "the probe labels, which reads the first"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        layers = attention_layers(model, self)
        encoding, geometry = shared_encoding(layers, self)
        if not isinstance(encoding, LabelledEncoding | LBPE):
            raise InputError(f"labels needs rpe, ipe or lbpe, and this member has {encoding.name}.")
        positions = jnp.arange(examples.tokens.shape[1])
        pairs = Pairs.of(positions, positions, examples[:1].scale)
        in_each_layer = []
        for attention in layers:
            params = dict(attention.variables["params"]["position"])
            in_each_layer.append(encoding.label_weights(params, pairs, geometry))
        weights = jnp.concatenate(in_each_layer)

        is_seen = (pairs.key <= pairs.query) | (not geometry.causal)
        heaviest = jnp.where(is_seen, weights.argmax(axis=-1), jnp.nan)
        weights = jnp.where(is_seen[..., None], weights, jnp.nan)
        return {
            "label": Labelled(heaviest, ["layer", "query", "key"]),
            "label_weight": Labelled(weights, ["layer", "query", "key", "row"]),
        }
