"""Addressing activations: a site in every layer, and the cells into which a map cuts it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxattn.errors import InputError, suggest
from jaxattn.examples import Example
from jaxattn.model import BY_QUERY_AND_KEY, Attention, Model
from jaxattn.positions import Pairs

Axis = Literal["head", "position", "role"]


def sites_named(name: str, activations: Mapping[str, Array]) -> dict[int, str]:
    """`output` is that site in each layer, and `layer_1.output` in one. Others count as layer 0."""
    found = [site for site in activations if name in (site, site.partition(".")[2])]
    if not found:
        known = {*activations, *(site.rpartition(".")[2] for site in activations)}
        raise InputError(f"Unknown site '{name}'. {suggest(name, known)}")
    layers = [site.partition(".")[0].removeprefix("layer_") for site in found]
    return {
        int(layer) if layer.isdigit() else 0: site
        for layer, site in zip(layers, found, strict=True)
    }


def by_position(site: str, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """To or from (batch, position, head, ...). Logits and patterns have the head first."""
    return array.swapaxes(1, 2) if site.endswith(BY_QUERY_AND_KEY) else array


def may_be_padded(examples: Example) -> bool:
    """Whether the examples' queries can differ in position, which their shapes alone decide."""
    return examples.mask is not None and examples.mask.size > len(examples)


def unpadded(model: Model, examples: Example) -> Bool[Array, "batch length"]:
    """Each example's positions up to and including its query. An encoder reads later ones too."""
    if not all(layer.geometry.causal for layer in model.attention_layers()):
        return ~model.signature.is_padding(examples.tokens)
    return jnp.arange(examples.tokens.shape[1])[None] <= examples.query_positions()[:, None]


def visible_keys(
    model: Model, layers: Sequence[Attention], batch: Example, queries: Int[Array, " batch"]
) -> Bool[Array, "batch layer 1 key"]:
    """The keys that each layer sees from one position of each example."""
    pairs = Pairs(queries[:, None, None], jnp.arange(batch.tokens.shape[1])[None, None])
    is_padding = model.signature.is_padding(batch.tokens)
    return jnp.stack([layer.visible(pairs, is_padding) for layer in layers], axis=1)


def at_queries(
    activations: Mapping[str, Array], examples: Example
) -> dict[str, Float[Array, "batch ..."]]:
    """Each site at each example's own query. The final layer may hold the last positions only."""
    rows = jnp.arange(len(examples)), examples.query_positions() - examples.tokens.shape[1]
    return {site: by_position(site, array)[rows] for site, array in activations.items()}


def role_positions(roles: Mapping[str, Array], name: str) -> Bool[Array, "batch length"]:
    if name not in roles:
        raise InputError(f"The task has no role '{name}'. {suggest(name, roles)}")
    return roles[name]


@dataclass(frozen=True)
class Cells:
    """The cells of a map: each is a layer, some of each example's positions, and some heads."""

    labels: dict[str, Sequence]
    layers: Bool[Array, "cell layer"]
    positions: Bool[Array, "cell batch length"]
    heads: Bool[Array, "cell head"]

    @classmethod
    def cut(
        cls,
        by: Sequence[Axis],
        layers: Sequence[int],
        heads: int,
        roles: Mapping[str, Array],
        within: Bool[Array, "batch length"],
    ) -> "Cells":
        length = within.shape[1]
        every: dict[str, Sequence] = {
            "head": range(heads),
            "position": range(length),
            "role": list(roles),
        }
        labels = {"layer": layers} | {axis: every[axis] for axis in by}
        counts = [range(len(values)) for values in labels.values()]
        index = dict(zip(labels, jnp.array(list(itertools.product(*counts))).T, strict=True))

        def chosen(axis: str, size: int) -> Bool[Array, "cell size"]:
            whole = jnp.ones((len(index["layer"]), size), bool)
            return jax.nn.one_hot(index[axis], size, dtype=bool) if axis in index else whole

        positions = within[None] & chosen("position", length)[:, None]
        if "role" in by:
            positions &= jnp.stack(list(roles.values()))[index["role"]]
        return cls(labels, chosen("layer", len(layers)), positions, chosen("head", heads))

    def shaped(self, values: Float[Array, " cell"]) -> Float[Array, "..."]:
        return values.reshape([len(labels) for labels in self.labels.values()])


def mask_of(
    site: str,
    activation: Float[Array, "..."],
    positions: Bool[Array, "batch length"],
    heads: Bool[Array, " head"],
) -> Bool[Array, "..."]:
    """An `Edit`'s mask. The final layer is computed for the last few positions only."""
    mask = positions[:, -by_position(site, activation).shape[1] :, None]
    return (
        by_position(site, (mask & heads[None, None])[..., None]) if activation.ndim == 4 else mask
    )
