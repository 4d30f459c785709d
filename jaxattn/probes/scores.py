"""Positional and symbolic scores of whole heads, and of each RoPE plane."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr
from jaxtyping import Array, Bool, Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Edit, Model
from jaxattn.model.activations import BY_QUERY_AND_KEY
from jaxattn.positions import RoPE
from jaxattn.probes.contract import Labelled, Measurements, Probe, by_layer, transformer_of
from jaxattn.probes.sites import may_be_padded
from jaxattn.probes.swaps import Spans, swap_scores
from jaxattn.tasks import Task


class _SwapProbe(Probe):
    """
    Attributes:
        temperature: Small values put all the weight on the most unequal pair of slots.
        query: The position whose attention is scored. Negative values count back from
            each example's last answer, which is -1.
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
    def _per_example(self, model: Model, batch: Example, blocks: Spans) -> dict[str, Array]:
        """Arrays over (example, layer, head), or those and plane. The query follows the blocks."""

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return self.of(model, examples)

    def of(self, model: Model, examples: Example) -> dict[str, Labelled]:
        """Scores need no task."""
        self._require_visible(model.edits)
        longest = self.blocks(examples.tokens.shape[1])

        def of_one(example: Example) -> tuple[dict[str, Array], Bool[Array, ""]]:
            (last,) = example[None].query_positions()
            blocks = replace(longest, query=last + 1 + self.query) if self.query < 0 else longest
            results = self._per_example(model, example[None], blocks)
            has_pair = self._swappable(model, blocks).sum(axis=-1).min() >= 2
            return {name: one[0] for name, one in results.items()}, has_pair & (self.query <= last)

        def of_batch(batch: Example) -> tuple[dict[str, Array], Bool[Array, " batch"]]:
            if may_be_padded(batch):
                return jax.vmap(of_one)(batch)
            return self._per_example(model, batch, longest), jnp.ones(len(batch), bool)

        if self._swappable(model, longest).sum(axis=-1).min() < 2:
            narrowest = min(filter(None, transformer_of(model, self).windows or ()))
            raise InputError(
                f"A window of {narrowest} tokens holds fewer than two blocks to swap. Use smaller "
                "blocks."
            )
        results, scored = examples.in_batches(of_batch, size=32)
        return {
            name: Labelled(
                jnp.moveaxis(values, 0, -1).mean(axis=-1, where=scored),
                ["layer", "head", "plane"][: values.ndim - 1],
            )
            for name, values in results.items()
        }

    def _require_visible(self, edits: Sequence[Edit]) -> None:
        for edit in edits:
            if edit.site.endswith(self._sites_past_the_formula()):
                raise InputError(
                    f"Scores follow from queries and keys, so they cannot see an edit of "
                    f"{edit.site}. Edit that layer's queries or keys instead."
                )

    def _sites_past_the_formula(self) -> tuple[str, ...]:
        return BY_QUERY_AND_KEY

    def blocks(self, length: int) -> Spans:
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
        return Spans(tuple(edges), query)

    def _swappable(
        self, model: Model, blocks: Spans
    ) -> Bool[np.ndarray | Array, "1 layer 1 block"]:
        """The blocks that lie before the query, and wholly inside each layer's window."""
        settings = transformer_of(model, self)
        reach = np.array([settings.window(layer) or np.inf for layer in range(settings.layers)])
        distances = blocks.query - np.array([blocks.edges[:-1]])
        return ((distances > 0) & (distances < reach[:, None]))[None, :, None]


def _of_each_layer(model: Model, method: Callable, activations: dict, *arguments: Any) -> Any:
    layers = range(model.module.settings.layers)
    each = [method(activations, layer, *arguments) for layer in layers]
    return jax.tree.map(lambda *arrays: jnp.stack(arrays, axis=1), *each)


class Scores(_SwapProbe):
    """Each head's `positional` and `symbolic` score, averaged over examples.

    A head that looks only at itself gets arbitrary scores, so it also gives the `entropy` of the
    query's attention in nats, and its `swappable_attention`: the share on the slots that move.
    With a `fixed_prefix`, `prefix_attention` is the share on that.

    Attributes:
        level: `layer` swaps the hidden vectors that enter each layer, in closed form. `input` swaps
            the tokens and reruns the whole model, once for each pair.
    """

    name = "scores"
    level: Literal["layer", "input"] = "layer"

    def _sites_past_the_formula(self) -> tuple[str, ...]:
        return ("pattern",) if self.level == "input" else BY_QUERY_AND_KEY

    def _per_example(self, model: Model, batch: Example, blocks: Spans) -> dict[str, Array]:
        swappable, query = self._swappable(model, blocks), blocks.query
        activations = model(batch).activations
        attention = by_layer(activations, "pattern")[..., query, :]
        if self.level == "layer":
            arguments = activations, blocks.edges[-1], query, batch.scale, model.edits
            moved = blocks.moved(_of_each_layer(model, model.module.slot_logits, *arguments))
        else:
            moved = _moved_at_input(model, batch, blocks)
        means = blocks.mean(attention)
        positional, symbolic = swap_scores(blocks.pooled(moved), means, self.temperature, swappable)
        results = {
            "positional": positional,
            "symbolic": symbolic,
            "entropy": entr(attention).sum(axis=-1),
            "swappable_attention": jnp.sum(
                means * (swappable * blocks.sizes[None, None, None]), axis=-1
            ),
        }
        if self.fixed_prefix:
            results["prefix_attention"] = attention[..., : self.fixed_prefix].sum(axis=-1)
        return results


def _moved_at_input(
    model: Model, batch: Example, blocks: Spans
) -> Float[Array, "batch layer head token block"]:
    """`Blocks.moved`, from reruns. Scores only compare logits that come from the same rerun."""
    length, query = batch.tokens.shape[1], blocks.query
    pairs = np.transpose(np.triu_indices(len(blocks), k=1))
    swapped = jax.vmap(lambda pair: blocks.swapped_order(pair, length))(jnp.asarray(pairs))
    orders = jnp.concatenate([jnp.arange(length)[None], swapped])
    rerun_of = np.zeros((len(blocks), len(blocks)), int)
    rerun_of[tuple(pairs.T)] = rerun_of[tuple(pairs.T[::-1])] = 1 + np.arange(len(pairs))

    def logits(order: Array) -> Float[Array, "batch layer head slot"]:
        reordered = replace(batch, tokens=jnp.asarray(batch.tokens)[:, order])
        return by_layer(model(reordered).activations, "logits")[..., query, :]

    reruns = jnp.moveaxis(jax.lax.map(logits, orders), 0, -2)
    return reruns[..., rerun_of[blocks.owners()], blocks.destinations()]


class PlaneScores(_SwapProbe):
    """The scores of each RoPE plane as a head of its own, with the whole head's scale factor.

    Gives `plane_positional`, `plane_symbolic`, `plane_angle`, and `plane_share`: the plane's part
    of how far the query's logits spread about their mean. Features that do not turn are scored
    together, as `unrotated_positional` and so on. Under any other encoding, that is all of them.
    """

    name = "plane_scores"

    def of(self, model: Model, examples: Example) -> dict[str, Labelled]:
        results, encoding = super().of(model, examples), transformer_of(model, self).position
        if isinstance(encoding, RoPE):
            angles = encoding.plane_angles(model.module.geometry)
            results["plane_angle"] = Labelled(angles, ["plane"])
        return results

    def _per_example(self, model: Model, batch: Example, blocks: Spans) -> dict[str, Array]:
        swappable, module = self._swappable(model, blocks), model.module
        shared = model(batch).activations, blocks.edges[-1], blocks.query, batch.scale

        def score(features: Int[Array, " kept"]) -> dict[str, Array]:
            logits = _of_each_layer(model, module.slot_logits, *shared, model.edits, features)
            attention, spread = _of_each_layer(model, module.attention_row, *shared, features)
            positional, symbolic = swap_scores(
                blocks.pooled(blocks.moved(logits)),
                blocks.mean(attention),
                self.temperature,
                swappable,
            )
            return {"positional": positional, "symbolic": symbolic, "share": spread}

        encoding, results = module.settings.position, {}
        unrotated, total = np.arange(module.geometry.query_key_width), jnp.float32(1e-30)
        if isinstance(encoding, RoPE):
            planes = encoding.plane_features(module.geometry)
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
