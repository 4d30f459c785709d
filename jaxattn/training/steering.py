"""Changing chosen heads for part of a run: the contract, and the four built-in ways."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Annotated, Any, Self

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Bool, Int
from pydantic import Field, model_validator

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import BY_QUERY_AND_KEY, Attention, Edit, Model, Params
from jaxattn.model.heads import HeadList, entries_of_heads, heads_among
from jaxattn.positions import Pairs
from jaxattn.probes.counterfactuals import map_over_examples
from jaxattn.probes.sites import role_positions
from jaxattn.settings import Component, Traced
from jaxattn.tasks import Task
from jaxattn.training.timed import Timed

Share = Annotated[float, Field(ge=0, le=1)]
Keys = Bool[Array, "#batch query key"]
Step = Int[Array, ""] | int
_BY_POSITION_AND_HEAD = ("query", "key", "value", "rotated_query", "rotated_key", "head_output")


class Steering(Timed, Component):
    """A change to some heads for part of a run. List them under `train.steering`.

    It is in force from step `start` up to, but not at, step `stop`: in the updates from those
    steps, and whenever their weights are evaluated or replayed. A subclass defines `edits`,
    `update_factor` or both, for all heads. They are applied to the chosen ones only.

    Attributes:
        heads: The heads to change, as in `[[layer, head], ...]`.
        strength: How much to change them. At 0 nothing changes, as for a control.

    Example:
        >>> import jaxattn
        >>> class Cool(jaxattn.Steering):
        ...     def edits(self, task, batch, visible):
        ...         return [jaxattn.Edit("logits", 0.0, keep=1 + self.strength)]
        >>> Cool(heads=[[0, 1]], stop=200).acts_at(201)
        False
    """

    heads: Traced[HeadList] = Field(min_length=1)
    strength: Traced[float] = 1.0

    def edits(self, task: Task, batch: Example, visible: Keys) -> Sequence[Edit]:
        """Say how one layer's activations change. This runs under `jit`, `vmap` and `grad`.

        Args:
            task: The task from which the examples come.
            batch: The examples that the model is run on.
            visible: Which keys each query of the layer sees.

        Returns:
            Edits of sites that have a head axis, named without their layer, as in `logits`.
        """
        return ()

    def update_factor(self) -> Any:
        """Return the factor on the optimiser's updates to the heads' weights, or None for none."""
        return None

    def acts_at(self, step: Step) -> Bool[Array, ""] | bool:
        """Return whether it takes part in the update that leads to `step`."""
        return self.is_due(step) & (self.strength != 0)


class Ablation(Steering):
    """Scale the heads' output by 1 - `strength`. At 1 they write nothing, and get no gradient."""

    name = "ablate"
    strength: Traced[Share] = 1.0

    def edits(self, task: Task, batch: Example, visible: Keys) -> Sequence[Edit]:
        return [Edit("head_output", 0.0, keep=1 - self.strength)]


class Freeze(Steering):
    """Scale the updates to the heads' weights by 1 - `strength`. At 1 they stay as they are.

    Attributes:
        stop_gradient: Whether to scale their gradients too, before clipping. Otherwise the
            optimiser goes on tracking those, so there is no jolt when the heads are released.
    """

    name = "freeze"
    strength: Traced[Share] = 1.0
    stop_gradient: bool = False

    def update_factor(self) -> Any:
        return 1 - self.strength


class Aimed(Steering):
    """Steering of attention toward some keys. A query that sees none of them is left alone.

    Attributes:
        offset: Aim at the key this many positions before the query. 1 is the previous token. A list
            aims at several keys.
        role: In place of `offset`, aim at the positions that have this role in the task.
        at: A role whose positions are the only queries that are steered. By default all are.
    """

    offset: Traced[int | Annotated[tuple[int, ...], Field(min_length=1)] | None] = None
    role: str | None = None
    at: str | None = None

    @model_validator(mode="after")
    def _has_one_aim(self) -> Self:
        if (self.offset is None) == (self.role is None):
            raise ValueError(f"{self.name} needs either an offset or a role to aim at. Give one.")
        return self

    def targets(self, task: Task, batch: Example, visible: Keys) -> Keys:
        """Return the `visible` keys that each query of a `batch` of the `task` is steered to."""
        positions = jnp.arange(batch.tokens.shape[1])
        roles = map_over_examples(task.roles, batch) if self.role or self.at else {}
        if self.role is None:
            distances = positions[:, None] - positions[None]
            keys = jnp.isin(distances, jnp.asarray(self.offset))[None]
        else:
            keys = role_positions(roles, self.role)[:, None]
        return keys & visible & (role_positions(roles, self.at)[..., None] if self.at else True)


class Bias(Aimed):
    """Add `strength` to the heads' attention logits at an offset, or at a role's positions."""

    name = "bias"

    def edits(self, task: Task, batch: Example, visible: Keys) -> Sequence[Edit]:
        return [Edit("logits", self.strength, self.targets(task, batch, visible)[:, None], keep=1)]


class Clamp(Aimed):
    """Put the share `strength` of the heads' attention evenly on an offset or a role's positions.

    The rest stays their own. At 1, no gradient reaches the logits of a clamped query.
    """

    name = "clamp"
    strength: Traced[Share] = 1.0

    def edits(self, task: Task, batch: Example, visible: Keys) -> Sequence[Edit]:
        targets = self.targets(task, batch, visible)[:, None]
        count = targets.sum(axis=-1, keepdims=True)
        pattern = self.strength * targets / jnp.maximum(count, 1)
        return [Edit("pattern", pattern, count > 0, keep=1 - self.strength)]


def require_no_overlap(steering: Sequence[Steering]) -> None:
    """A head may be frozen while its activations are changed, but not changed in two ways."""
    for (first, one), (second, other) in combinations(enumerate(steering), 2):
        start = max(one.start, other.start)
        shared = set(one.heads) & set(other.heads)
        both_scale = one.update_factor() is not None and other.update_factor() is not None
        is_alike = both_scale or (_has_edits(one) and _has_edits(other))
        if shared and is_alike and one.acts_at(start + 1) and other.acts_at(start + 1):
            raise ValueError(
                f"steering {first} ({one.name}) and {second} ({other.name}) overlap on head "
                f"{list(min(shared))} from step {start}. Let one stop before the other starts."
            )


def steered(model: Model, steering: Sequence[Steering], task: Task, step: Step) -> Model:
    """The `model`, which has the weights of `step`, as the next update runs it."""
    steering = [one for one in steering if _has_edits(one)]
    if not steering:
        return model
    layers = model.attention_layers()

    def edits(batch: Example) -> list[Edit]:
        found: list[Edit] = []
        for layer, attention in enumerate(layers):
            visible = visible_in(model, attention, batch)
            for one in steering:
                chosen = _chosen(one, layer, attention, step + 1)
                found += map(partial(_confined, layer, chosen), one.edits(task, batch, visible))
        return found

    return replace(model, steering=edits)


def restrained(updates: Params, model: Model, steering: Sequence[Steering], step: Step) -> Params:
    """The `updates` that lead to `step`, with those of the steered heads scaled."""
    scaling = [one for one in steering if one.update_factor() is not None]
    if not scaling:
        return updates
    flat = flatten_dict(updates, sep=".")
    for layer, attention in enumerate(model.attention_layers()):
        names = [name for name in flat if name.startswith(f"{attention.name}.")]
        for name in names:
            path = name.removeprefix(f"{attention.name}.").split(".")
            update = flat[name]
            for one in scaling:
                chosen = _chosen(one, layer, attention, step)
                entries = entries_of_heads(path, update.shape, chosen, attention.key_heads)
                if entries is not None:
                    flat[name] = jnp.where(entries, one.update_factor() * update, flat[name])
    return unflatten_dict(flat, sep=".")


def restrained_gradients(
    gradients: Params, model: Model, steering: Sequence[Steering], step: Step
) -> Params:
    stopping = [one for one in steering if isinstance(one, Freeze) and one.stop_gradient]
    return restrained(gradients, model, stopping, step)


def visible_in(model: Model, attention: Attention, batch: Example) -> Keys:
    positions = jnp.arange(batch.tokens.shape[1])
    is_padding = model.signature.is_padding(batch.tokens)
    return attention.visible(Pairs.of(positions, positions, None), is_padding)


def _has_edits(steering: Steering) -> bool:
    return type(steering).edits is not Steering.edits


def _chosen(one: Steering, layer: int, attention: Attention, step: Step) -> Bool[Array, " head"]:
    return heads_among(one.heads, layer, attention.geometry.heads) & one.acts_at(step)


def _confined(layer: int, chosen: Bool[Array, " head"], edit: Edit) -> Edit:
    sites = (*BY_QUERY_AND_KEY, *_BY_POSITION_AND_HEAD)
    if edit.site not in sites:
        raise InputError(f"Steering edits one of {', '.join(sites)}, and not '{edit.site}'.")
    heads = chosen[:, None, None] if edit.site in BY_QUERY_AND_KEY else chosen[:, None]
    mask = jnp.logical_and(*jnp.broadcast_arrays(edit.mask, heads))
    return replace(edit, site=f"layer_{layer}.{edit.site}", mask=mask)
