"""Measurements of the weights alone."""

import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.probes.contract import Labelled, Measurements, Probe
from jaxattn.tasks import Task


class WeightNorms(Probe):
    """Measure the Euclidean norm of the model's weights.

    `weight_norm` has the norm of each `parameter` array, under its dotted name, and
    `total_weight_norm` that of all of them together. The examples are not used.
    """

    name = "weight_norms"

    def unused(self) -> dict[str, str]:
        return {"examples": "the probe weight_norms"}

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        params = flatten_dict(model.params, sep=".")
        names = sorted(params)
        norms = jnp.stack([jnp.linalg.norm(params[name].ravel()) for name in names])
        return {
            "weight_norm": Labelled(norms, ["parameter"], {"parameter": names}),
            "total_weight_norm": jnp.linalg.norm(norms),
        }
