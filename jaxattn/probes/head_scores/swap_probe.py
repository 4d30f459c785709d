"""What the probes that swap slots share: the query, its blocks, and the shuffled control."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import BY_QUERY_AND_KEY, Attention, Edit, Model
from jaxattn.model.kernels import Kernels
from jaxattn.probes.contract import (
    Labelled,
    Measurements,
    Probe,
    as_batch,
    attention_layers,
)
from jaxattn.probes.head_scores.shuffles import against_shuffles, fed_as, with_shuffled_heads
from jaxattn.probes.head_scores.swaps import Spans, scores_of_weights, swap_scores
from jaxattn.probes.head_scores.weighing import (
    Row,
    are_softmax,
    swapped_weights,
    weights_of,
)
from jaxattn.probes.sites import may_be_padded, unpadded
from jaxattn.tasks import Task

ModelFor = Callable[[Example], Model]  # The control's edits depend on the input that it is given.
_CONTROLLED = ("positional", "symbolic", "share")


class SwapProbe(Probe):
    """A probe that asks what becomes of a query's attention when two other slots are swapped.

    Those are earlier slots. In an encoder later ones swap too, unless `block_size` is set.

    Attributes:
        temperature: How the pairs of slots are weighted. Small values put all the weight on the
            pair whose attention differs most.
        query: The position whose attention is scored. Negative values count back from
            each example's last answer, which is -1.
        fixed_prefix: The number of leading tokens that are never swapped.
        block_size: Swap blocks of this many tokens, the last of which may be shorter, or blocks of
            these sizes.
        shuffles: How many times to score each head again with the entries of its layer's query and
            key matrices shuffled. The means are the control, under the suffix `_shuffled`.
    """

    examples: PositiveInt | None = 256
    temperature: PositiveFloat = 1e-4
    query: int = -1
    fixed_prefix: NonNegativeInt = 0
    block_size: PositiveInt | tuple[PositiveInt, ...] = 1
    shuffles: int = Field(default=0, ge=0, le=1000)

    @abstractmethod
    def _per_example(
        self,
        model_for: ModelFor,
        layers: list[Attention],
        batch: Example,
        activations: dict[str, Array],
        blocks: Spans,
    ) -> dict[str, Array]:
        """Return arrays over example, layer and head, and perhaps plane.

        The `activations` are those of `model_for(batch)` on the batch.
        """

    def _with_control(
        self, model: Model, layers: list[Attention], batch: Example, blocks: Spans
    ) -> dict[str, Array]:
        activations = model(batch).activations
        results = self._per_example(lambda _: model, layers, batch, activations, blocks)
        if not self.shuffles:
            return results

        def of_shuffle(index: Int[Array, ""]) -> dict[str, Array]:
            control = with_shuffled_heads(model, layers, index, self.shuffles)

            def model_for(inputs: Example) -> Model:
                if inputs is batch:
                    return fed_as(control, activations)
                return fed_as(control, model(inputs).activations)

            shuffled = model_for(batch)(batch).activations
            scores = self._per_example(model_for, layers, batch, shuffled, blocks)
            return {name: scores[name] for name in scores if name.endswith(_CONTROLLED)}

        controls = jax.lax.map(of_shuffle, jnp.arange(self.shuffles))
        for name, values in controls.items():
            results[f"{name}_shuffled"] = jnp.moveaxis(values, 0, -1)
        return results

    def _swapped_in_layers(
        self,
        model: Model,
        layers: list[Attention],
        batch: Example,
        blocks: Spans,
        logits: Row,
        slot_logits: Float[Array, "batch layer head token slot"],
    ) -> tuple[Array, Array, Row]:
        """Return the positional and symbolic scores, and the query's weights before any swap."""
        attention = weights_of(model, layers, batch, blocks.query, logits)
        if are_softmax(layers):
            score = swap_scores
            swapped = blocks.pooled(blocks.moved(slot_logits))
        else:
            score = scores_of_weights
            swapped = swapped_weights(model, layers, batch, blocks, logits, slot_logits)
        swappable = swappable_in(model, layers, batch, blocks)
        positional, symbolic = score(swapped, blocks.mean(attention), self.temperature, swappable)
        return positional, symbolic, attention

    def measure(self, model: Model, task: Task, examples: Example) -> Measurements:
        return self.of(model, examples)

    def of(self, model: Model, examples: Any) -> dict[str, Labelled]:
        """Score a model without a task.

        Args:
            model: A network that is built with `Attention`.
            examples: A batch, all of which is used.

        Returns:
            `Labelled` arrays by name, over layer and head.
        """
        by_shuffle = self.by_shuffle(model, examples)
        results = against_shuffles({name: result.values for name, result in by_shuffle.items()})
        return {name: _labelled(values) for name, values in results.items()}

    def by_shuffle(self, model: Model, examples: Any) -> dict[str, Labelled]:
        """Score a model as `of` does, but keep each shuffle of the control apart.

        Args:
            model: A network that is built with `Attention`.
            examples: A batch, all of which is used.

        Returns:
            The scores. Those with the suffix `_shuffled` have a last axis `shuffle`.
        """
        layers = attention_layers(model, self)
        examples = as_batch(examples)
        self._require_visible(model.edits)
        is_encoder = not all(attention.geometry.causal for attention in layers)
        length = examples.tokens.shape[1]
        longest = self.blocks(length, surround=is_encoder and self.block_size == 1)

        def of_example(example: Example) -> tuple[dict[str, Array], Bool[Array, ""]]:
            batch = example[None]
            blocks = longest
            if self.query < 0:
                (last,) = batch.query_positions()
                blocks = replace(longest, query=last + 1 + self.query)
            is_inside = (blocks.query >= 0) & unpadded(model, batch)[0, blocks.query]
            results = self._with_control(model, layers, batch, blocks)
            has_pair = _has_pair(swappable_in(model, layers, batch, blocks))
            return {name: values[0] for name, values in results.items()}, has_pair & is_inside

        def of_batch(batch: Example) -> tuple[dict[str, Array], Bool[Array, " batch"]]:
            if may_be_padded(batch):
                return jax.vmap(of_example)(batch)
            results = self._with_control(model, layers, batch, longest)
            return results, jnp.ones(len(batch), bool)

        if not _has_pair(_swappable(layers, longest)):
            narrowest = min(attention.window for attention in layers if attention.window)
            raise InputError(
                f"A window of {narrowest} tokens holds fewer than two blocks to swap. Use smaller "
                "blocks."
            )
        size = 64 if length <= 16 else 32  # What fits a CPU's cache.
        with Kernels().pinned():
            by_example, is_scored = examples.in_batches(of_batch, size)

        means = {}
        for name, values in by_example.items():
            mean = jnp.moveaxis(values, 0, -1).mean(axis=-1, where=is_scored)
            last_axes = ["shuffle"] if name.endswith("_shuffled") else []
            means[name] = _labelled(mean, last_axes)
        return means

    def _require_visible(self, edits: Sequence[Edit]) -> None:
        for edit in edits:
            if edit.site.endswith(self._sites_past_the_formula()):
                raise InputError(
                    f"Scores follow from queries and keys, so they cannot see an edit of "
                    f"{edit.site}. Edit that layer's queries or keys instead."
                )

    def _sites_past_the_formula(self) -> tuple[str, ...]:
        return BY_QUERY_AND_KEY

    def blocks(self, length: int, surround: bool = False) -> Spans:
        """Return the slots or blocks that are swapped in an input of this `length`.

        With `surround`, they lie on both sides of the query.
        """
        query = self.query + length if self.query < 0 else self.query
        start = self.fixed_prefix
        if surround and 0 <= query < length and length - start > 2:
            return Spans(edges=tuple(range(start, length + 1)), query=query, surround=True)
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
        return Spans(edges=tuple(edges), query=query)


def _labelled(values: Array, last_axes: Sequence[str] = ()) -> Labelled:
    first_axes = ["layer", "head", "plane"][: values.ndim - len(last_axes)]
    return Labelled(values, [*first_axes, *last_axes])


def _has_pair(swappable: np.ndarray | Array) -> Any:
    """Return whether every layer has two blocks or more to swap."""
    return swappable.sum(axis=-1).min() >= 2


def _swappable(
    layers: list[Attention], blocks: Spans
) -> Bool[np.ndarray | Array, "1 layer 1 block"]:
    """Mark the blocks that the query sees, but for its own, and that lie wholly inside a window."""
    reach = np.array([[layer.window or np.inf] for layer in layers])
    sees_later = np.array([[blocks.surround and not layer.geometry.causal] for layer in layers])
    distances = blocks.query - np.array([blocks.edges[:-1]])
    is_seen = (distances > 0) | ((distances < 0) & sees_later)
    is_swappable = is_seen & (abs(distances) < reach)
    return is_swappable[None, :, None]


def swappable_in(
    model: Model, layers: list[Attention], batch: Example, blocks: Spans
) -> Bool[np.ndarray | Array, "#batch layer 1 block"]:
    """Mark the blocks that may swap in each example and layer. Padding never does."""
    if not blocks.surround:
        return _swappable(layers, blocks)
    is_padding = model.signature.is_padding(batch.tokens)[:, None, None, blocks.edges[0] :]
    return _swappable(layers, blocks) & ~is_padding
