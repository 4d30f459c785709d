"""Positional and symbolic scores of each RoPE plane."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxattn.examples import Example
from jaxattn.model import Attention, Model
from jaxattn.positions import RoPE
from jaxattn.probes.contract import (
    Labelled,
    attention_layers,
    shared_encoding,
)
from jaxattn.probes.head_scores.scores import ModelFor, SwapProbe, swappable_in
from jaxattn.probes.head_scores.slots import QueryRow
from jaxattn.probes.head_scores.swaps import Spans, swap_scores


class PlaneScores(SwapProbe):
    """The scores of each RoPE plane as a head of its own, with the whole head's scale factor.

    Gives `plane_positional`, `plane_symbolic`, `plane_angle`, and `plane_share`: the plane's part
    of how far the query's logits spread about their mean. Features that do not turn are scored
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
        self, model_for: ModelFor, layers: list[Attention], batch: Example, blocks: Spans
    ) -> dict[str, Array]:
        model = model_for(batch)
        swappable = swappable_in(model, layers, batch, blocks)
        activations = model(batch).activations
        rows = QueryRow.in_each_layer(
            model, layers, batch, activations, blocks.query, blocks.edges[-1]
        )

        def score(features: Int[Array, " kept"]) -> dict[str, Array]:
            each = [
                (row.slot_logits(features), *row.attention_and_spread(features)) for row in rows
            ]
            logits, attention, spread = (
                jnp.stack(arrays, axis=1) for arrays in zip(*each, strict=True)
            )
            positional, symbolic = swap_scores(
                blocks.pooled(blocks.moved(logits)),
                blocks.mean(attention),
                self.temperature,
                swappable,
            )
            return {"positional": positional, "symbolic": symbolic, "share": spread}

        (encoding, geometry) = shared_encoding(layers, self)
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
            results |= {f"unrotated_{k}": v for k, v in score(jnp.asarray(unrotated)).items()}
            total += results["unrotated_share"]
            results["unrotated_share"] /= total
        if isinstance(encoding, RoPE):
            results["plane_share"] /= total[..., None]
        return results
