"""The control for head scores: the same head, with its query and key weights shuffled.

Shuffling keeps the size of the weights and the geometry of the encoding, and loses what was learnt.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float, Int

from jaxattn.model import Attention, Edit, Model

_LEAST_SPREAD = 0.01  # So that a difference in the third decimal never stands clear.


def shuffled_entries(
    matrix: Float[Array, "row column"], index: Int[Array, ""], count: int, seed: int
) -> Float[Array, "row column"]:
    """Apply one of `count` fixed shuffles to a matrix's entries.

    Each row, then each column, then each row is rolled by an amount of its own. That sends any two
    entries to nearly independent places, and needs no sort, which is slow for a large matrix.
    """
    draws = np.random.default_rng(seed)
    for axis in (1, 0, 1):
        size = matrix.shape[axis]
        lines = matrix.shape[1 - axis]
        all_rolls = draws.integers(size, size=(count, lines))
        rolls = jnp.asarray(all_rolls, jnp.int32)[index]
        places = jnp.expand_dims(jnp.arange(size), 1 - axis)
        places = (places + jnp.expand_dims(rolls, axis)) % size
        matrix = jnp.take_along_axis(matrix, places, axis, mode="promise_in_bounds")
    return matrix


def with_shuffled_heads(
    model: Model, layers: Sequence[Attention], index: Int[Array, ""], count: int
) -> Model:
    """Shuffle the query and key matrices of every layer."""
    params = flatten_dict(model.params, sep=".")
    paths = [f"{layer.name}.{part}.kernel" for layer in layers for part in ("query", "key")]
    for seed, path in enumerate(dict.fromkeys(paths)):  # Layers may share their weights.
        params[path] = shuffled_entries(jnp.asarray(params[path]), index, count, seed)
    return model.with_params(unflatten_dict(params, sep="."))


def fed_as(control: Model, activations: Mapping[str, Array]) -> Model:
    """Hold each layer's input as it is in `activations`, so that only its own shuffle tells."""
    sites = [site for site in activations if site.endswith((".input", ".head_output"))]
    edits = [Edit(site, activations[site]) for site in sites]
    return control.with_edits(*edits)


def against_shuffles(results: Mapping[str, Any], xp: Any = jnp) -> dict[str, Any]:
    """Sum up results whose `_shuffled` arrays have a last axis of shuffles.

    A head's lean is its positional score minus its symbolic one. Its `clearance` is how far that
    lies from the mean lean of its shuffles, in their standard deviations. A shuffle mixes the heads
    of a layer, so they share one estimate of the deviation.
    """
    means = dict(results)
    for name, values in results.items():
        if name.endswith("_shuffled"):
            means[name] = values.mean(axis=-1)
    if "positional_shuffled" in results and results["positional_shuffled"].shape[-1] > 1:
        leans = results["positional_shuffled"] - results["symbolic_shuffled"]
        variances = leans.var(axis=-1, ddof=1)
        spread = xp.sqrt(variances.mean(axis=-1, keepdims=True))
        gap = results["positional"] - results["symbolic"] - leans.mean(axis=-1)
        means["clearance"] = gap / xp.maximum(spread, _LEAST_SPREAD)
    return means
