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
from jaxattn.probes.contract import Labelled

Axis = Literal["head", "position", "role"]


def sites_named(name: str, activations: Mapping[str, Array]) -> dict[int, str]:
    """Find the sites that a name stands for, by layer.

    `output` is that site in each layer, and `layer_1.output` in one. Others count as layer 0.
    """
    sites = {}
    for site in activations:
        prefix, _, within_layer = site.partition(".")
        if name in (site, within_layer):
            number = prefix.removeprefix("layer_")
            layer = int(number) if number.isdigit() else 0
            sites[layer] = site
    if not sites:
        short_names = {site.rpartition(".")[2] for site in activations}
        hint = suggest(name, {*activations, *short_names})
        raise InputError(f"Unknown site '{name}'. {hint}")
    return sites


def by_position(site: str, array: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
    """Reorder to or from (batch, position, head, ...). Logits and patterns have the head first."""
    return array.swapaxes(1, 2) if site.endswith(BY_QUERY_AND_KEY) else array


def may_be_padded(examples: Example) -> bool:
    """Return whether the examples' queries can differ in position, as their shapes alone tell."""
    return examples.mask is not None and examples.mask.size > len(examples)


def unpadded(model: Model, examples: Example) -> Bool[Array, "batch length"]:
    """Mark each example's positions up to and including its query. An encoder reads later ones."""
    if not all(layer.geometry.causal for layer in model.attention_layers()):
        return ~model.signature.is_padding(examples.tokens)
    positions = jnp.arange(examples.tokens.shape[1])
    return positions[None] <= examples.query_positions()[:, None]


def visible_keys(
    model: Model, layers: Sequence[Attention], batch: Example, queries: Int[Array, " batch"]
) -> Bool[Array, "batch layer 1 key"]:
    """Mark the keys that each layer sees from one position of each example."""
    keys = jnp.arange(batch.tokens.shape[1])
    pairs = Pairs(query=queries[:, None, None], key=keys[None, None])
    is_padding = model.signature.is_padding(batch.tokens)
    return jnp.stack([layer.visible(pairs, is_padding) for layer in layers], axis=1)


def are_distributions(layers: Sequence[Attention]) -> bool:
    """Return whether each query's weights are known to be shares, as those of a softmax are."""
    functions = [layer.function for layer in layers]
    return bool(functions) and all(function and function.is_distribution for function in functions)


def as_shares(
    weights: Float[Array, "*axes key"], layers: Sequence[Attention]
) -> Float[Array, "*axes key"]:
    """Return each key's share of a query's absolute weights, which a softmax gives already."""
    if are_distributions(layers):
        return weights
    total = abs(weights).sum(axis=-1, keepdims=True)
    return abs(weights) / jnp.where(total == 0, 1, total)


def at_queries(
    activations: Mapping[str, Array], examples: Example
) -> dict[str, Float[Array, "batch ..."]]:
    """Read each site at each example's own query."""
    rows = jnp.arange(len(examples))
    # Counted from the end, since the final layer may hold the last positions only.
    queries = examples.query_positions() - examples.tokens.shape[1]
    return {site: by_position(site, array)[rows, queries] for site, array in activations.items()}


def role_positions(roles: Mapping[str, Array], name: str) -> Bool[Array, "batch length"]:
    """Return the positions that have the role `name`, which the task must have."""
    if name not in roles:
        raise InputError(f"The task has no role '{name}'. {suggest(name, roles)}")
    return roles[name]


def last_in_role(roles: Mapping[str, Array], name: str) -> Int[Array, " batch"]:
    """Return each example's last position with the role `name`, or -1 if it has none."""
    in_role = role_positions(roles, name)
    positions = jnp.arange(in_role.shape[1])
    return jnp.where(in_role, positions[None], -1).max(axis=1)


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
        """Cut the positions `within` into a cell for each layer and each value of the axes `by`."""
        length = within.shape[1]
        values_along: dict[str, Sequence] = {
            "head": range(heads),
            "position": range(length),
            "role": list(roles),
        }
        labels = {"layer": layers} | {axis: values_along[axis] for axis in by}
        ranges = [range(len(values)) for values in labels.values()]
        grid = jnp.array(list(itertools.product(*ranges)))
        index = dict(zip(labels, grid.T, strict=True))

        def chosen(axis: str, size: int) -> Bool[Array, "cell size"]:
            if axis in index:
                return jax.nn.one_hot(index[axis], size, dtype=bool)
            return jnp.ones((len(grid), size), bool)

        positions = within[None] & chosen("position", length)[:, None]
        if "role" in by:
            positions &= jnp.stack(list(roles.values()))[index["role"]]
        return cls(
            labels=labels,
            layers=chosen("layer", len(layers)),
            positions=positions,
            heads=chosen("head", heads),
        )

    def labelled(self, values: Float[Array, " cell"]) -> Labelled:
        """Lay a value for each cell out as the map."""
        shape = [len(labels) for labels in self.labels.values()]
        return Labelled(values.reshape(shape), list(self.labels), self.labels)


def mask_of(
    site: str,
    activation: Float[Array, "..."],
    positions: Bool[Array, "batch length"],
    heads: Bool[Array, " head"],
) -> Bool[Array, "..."]:
    """Make the mask of an `Edit` that replaces these positions and heads of an activation."""
    # The final layer is computed for the last few positions only.
    computed = by_position(site, activation).shape[1]
    mask = positions[:, -computed:, None]
    if activation.ndim != 4:
        return mask
    mask = mask & heads[None, None]
    return by_position(site, mask[..., None])
