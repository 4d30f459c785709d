"""Positional and symbolic scores of each RoPE plane."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.examples import Example
from jaxattn.model import Attention, Model
from jaxattn.positions import RoPE
from jaxattn.probes.contract import Labelled, attention_layers, shared_encoding
from jaxattn.probes.head_scores.slots import query_logits, slot_logits_by_features
from jaxattn.probes.head_scores.swap_probe import ModelFor, SwapProbe
from jaxattn.probes.head_scores.swaps import Spans
from jaxattn.probes.sites import visible_keys


class PlaneScores(SwapProbe):
    """Score each RoPE plane as a head of its own, with the whole head's scale factor.

    It gives `plane_positional`, `plane_symbolic`, `plane_angle`, and `plane_share`: the plane's
    part of how far the query's logits spread about their mean. Features that do not turn are scored
    together, as `unrotated_positional` and so on. Under any other encoding, that is all of them.
    """

    name = "plane_scores"

    def of(self, model: Model, examples: Any) -> dict[str, Labelled]:
        encoding, geometry = shared_encoding(attention_layers(model, self), self)
        results = super().of(model, examples)
        if isinstance(encoding, RoPE):
            angles = encoding.plane_angles(geometry)
            results["plane_angle"] = Labelled(angles, ["plane"])
        return results

    def _per_example(
        self,
        model_for: ModelFor,
        layers: list[Attention],
        batch: Example,
        activations: dict[str, Array],
        blocks: Spans,
    ) -> dict[str, Array]:
        model = model_for(batch)
        query = blocks.query
        slots = blocks.edges[-1]
        slot_logits = slot_logits_by_features(model, layers, batch, activations, query, slots)
        visible = visible_keys(model, layers, batch, jnp.full(len(batch), query))

        def score(features: Int[Array, " kept"]) -> dict[str, Array]:
            logits = query_logits(model, layers, batch, activations, query, features)
            positional, symbolic, _ = self._swapped_in_layers(
                model, layers, batch, blocks, logits, slot_logits(features)
            )
            spread = logits.std(axis=-1, where=visible)
            return {"positional": positional, "symbolic": symbolic, "share": spread}

        encoding, geometry = shared_encoding(layers, self)
        results = {}
        unrotated = np.arange(geometry.query_key_width)
        total = jnp.float32(1e-30)
        if isinstance(encoding, RoPE):
            planes = encoding.plane_features(geometry)
            unrotated = np.setdiff1d(unrotated, planes)
            for name, values in jax.lax.map(score, planes).items():
                results[f"plane_{name}"] = jnp.moveaxis(values, 0, -1)
            total += results["plane_share"].sum(axis=-1)
        if len(unrotated):
            for name, values in score(jnp.asarray(unrotated)).items():
                results[f"unrotated_{name}"] = values
            total += results["unrotated_share"]
            results["unrotated_share"] /= total
        if isinstance(encoding, RoPE):
            results["plane_share"] /= total[..., None]
        return results
