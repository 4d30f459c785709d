"""Positional and symbolic scores of whole heads, and of each RoPE plane."""

from abc import abstractmethod
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.positions import RoPE
from jaxattn.probes.contract import Labelled, Measurements, Probe, by_layer
from jaxattn.probes.swaps import Blocks, swap_scores
from jaxattn.tasks import Task


class _SwapProbe(Probe):
    """
    Attributes:
        temperature: Small values put all the weight on the most unequal pair of slots.
        query: The position whose attention is scored. Negative values count from the end.
        fixed_prefix: Leading tokens that are never swapped.
        block_size: Swap blocks of this many tokens, the last of which may be shorter, or blocks of
            these sizes.
    """

    examples: PositiveInt | None = 256
    temperature: PositiveFloat = 1e-4
    query: int = -1
    fixed_prefix: NonNegativeInt = 0
    block_size: PositiveInt | tuple[PositiveInt, ...] = 1

    @abstractmethod
    def _per_example(self, model: Model, batch: Example, blocks: Blocks) -> dict[str, Array]:
        """Arrays over (example, layer, head), or those and plane. The query follows the blocks."""

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        blocks = self._blocks(examples.tokens.shape[1])
        results = examples.in_batches(
            lambda batch: self._per_example(model, batch, blocks), size=32
        )
        return {
            name: Labelled(values.mean(axis=0), ["layer", "head", "plane"][: values.ndim - 1])
            for name, values in results.items()
        }

    def _blocks(self, length: int) -> Blocks:
        query, start = self.query + length if self.query < 0 else self.query, self.fixed_prefix
        if isinstance(self.block_size, int):
            edges = [*range(start, query, self.block_size), query]
        else:
            edges = np.cumsum([start, *self.block_size]).tolist()
        if query >= length or len(edges) < 3:
            raise InputError(
                f"Scores need two slots or blocks to swap between fixed_prefix ({start}) and the "
                f"query ({self.query}), within {length} tokens. Change them, or drop the probe."
            )
        if edges[-1] != query:
            raise InputError(f"block_size must add up to the {query - start} swappable tokens.")
        return Blocks(tuple(edges))


def _slot_logits(
    model: Model, activations: dict[str, Array], batch: Example, query: int
) -> Float[Array, "batch layer head token slot"]:
    module, layers = model.module, by_layer(activations, "pattern").shape[1]
    each = [module.slot_logits(activations, layer, query, batch.scale) for layer in range(layers)]
    return jnp.stack(each, axis=1)


class Scores(_SwapProbe):
    """Each head's `positional` and `symbolic` score, averaged over examples.

    A head that looks only at itself gets arbitrary scores, so it also gives the `entropy` of the
    query's attention in nats, and its `swappable_attention`: the share on the slots that move.

    Attributes:
        level: `layer` swaps the hidden vectors that enter each layer, in closed form. `input` swaps
            the tokens and reruns the whole model, once for each pair.
    """

    name = "scores"
    level: Literal["layer", "input"] = "layer"

    def _per_example(self, model: Model, batch: Example, blocks: Blocks) -> dict[str, Array]:
        activations, query = model(batch).activations, blocks.edges[-1]
        attention = by_layer(activations, "pattern")[..., query, :]
        if self.level == "layer":
            moved = blocks.moved(_slot_logits(model, activations, batch, query))
        else:
            moved = _moved_at_input(model, batch, blocks)
        scores = swap_scores(blocks.pooled(moved), blocks.mean(attention), self.temperature)
        return {
            "positional": scores[0],
            "symbolic": scores[1],
            "entropy": entr(attention).sum(axis=-1),
            "swappable_attention": attention[..., self.fixed_prefix : query].sum(axis=-1),
        }


def _moved_at_input(
    model: Model, batch: Example, blocks: Blocks
) -> Float[Array, "batch layer head token block"]:
    """`Blocks.moved`, from reruns. Scores only compare logits that come from the same rerun."""
    length, query = batch.tokens.shape[1], blocks.edges[-1]
    pairs = np.transpose(np.triu_indices(len(blocks), k=1))
    orders = np.stack(
        [np.arange(length), *(blocks.swapped_order(i, j, length) for i, j in pairs.tolist())]
    )
    rerun_of = np.zeros((len(blocks), len(blocks)), int)
    rerun_of[tuple(pairs.T)] = rerun_of[tuple(pairs.T[::-1])] = 1 + np.arange(len(pairs))

    def logits(order: Array) -> Float[Array, "batch layer head slot"]:
        swapped = replace(batch, tokens=jnp.asarray(batch.tokens)[:, order])
        return by_layer(model(swapped).activations, "logits")[..., query, :]

    reruns = jnp.moveaxis(jax.lax.map(logits, orders), 0, -2)
    return reruns[..., rerun_of[blocks.owners()], blocks.destinations()]


class PlaneScores(_SwapProbe):
    """The scores of each RoPE plane as a head of its own, with the whole head's scale factor.

    Gives `plane_positional`, `plane_symbolic`, `plane_angle`, and `plane_share`: the plane's part
    of how far the query's logits spread about their mean. Features that do not turn are scored
    together, as `unrotated_positional` and so on. Under any other encoding, that is all of them.
    """

    name = "plane_scores"

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        results, encoding = (
            dict(super().measure(model, task, examples)),
            model.module.settings.position,
        )
        if isinstance(encoding, RoPE):
            results["plane_angle"] = Labelled(
                encoding.plane_angles(model.module.geometry), ["plane"]
            )
        return results

    def _per_example(self, model: Model, batch: Example, blocks: Blocks) -> dict[str, Array]:
        activations, query = model(batch).activations, blocks.edges[-1]
        settings, geometry = model.module.settings, model.module.geometry
        is_rope = isinstance(settings.position, RoPE)
        pairs = settings.position.plane_features(geometry) if is_rope else np.zeros((0, 2), int)
        planes = (pairs[..., None] == np.arange(geometry.query_key_width)).any(axis=1)
        parts = planes if planes.any(axis=0).all() else np.vstack([planes, ~planes.any(axis=0)])

        def score(features: Bool[Array, " feature"]) -> dict[str, Array]:
            kept = {
                site: value * features[None, None, None]
                if site.endswith("rotated_query")
                else value
                for site, value in activations.items()
            }
            slot_logits = _slot_logits(model, kept, batch, query)
            logits = jnp.diagonal(slot_logits, axis1=-2, axis2=-1)
            if settings.attend_to_self:
                own = by_layer(activations, "logits")[..., query, query]
                if is_rope:
                    products = by_layer(kept, "rotated_query") * by_layer(kept, "rotated_key")
                    own = products[:, :, query].sum(axis=-1) * geometry.query_key_width**-0.5
                logits = jnp.concatenate([logits, own[..., None]], axis=-1)
            pooled, attention = blocks.pooled(blocks.moved(slot_logits)), jax.nn.softmax(logits)
            positional, symbolic = swap_scores(pooled, blocks.mean(attention), self.temperature)
            return {"positional": positional, "symbolic": symbolic, "share": logits.std(axis=-1)}

        scored = {k: jnp.moveaxis(v, 0, -1) for k, v in jax.lax.map(score, parts).items()}
        scored["share"] /= jnp.maximum(scored["share"].sum(axis=-1, keepdims=True), 1e-30)
        results = {f"plane_{k}": v[..., : len(planes)] for k, v in scored.items() if is_rope}
        if len(parts) > len(planes):
            results |= {f"unrotated_{name}": values[..., -1] for name, values in scored.items()}
        return results
