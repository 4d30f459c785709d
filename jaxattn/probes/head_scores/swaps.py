"""The arithmetic of swapping slots, or blocks of slots (Urrutia et al., 2511.11579)."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


@jax.jit
def swap_scores(
    slot_logits: Float[Array, "*axes slot slot"],
    attention: Float[Array, "*axes slot"],
    temperature: float | Float[Array, ""],
    swappable: Bool[np.ndarray | Array, "*#axes slot"] | None = None,
) -> tuple[Float[Array, "*axes"], Float[Array, "*axes"]]:
    """Compute the positional and symbolic score, from M[token, slot] and the query's attention D.

    Swapping slots i and j turns v = (D_i, D_j) into v'. The scores are the cosine of v' with v, and
    with v reversed, averaged over pairs with weights softmax(|D_i - D_j| / temperature). A cosine
    ignores the softmax's denominator, so only the direction of each vector is needed:

        v is parallel to (exp M[i,i], exp M[j,j]), and v' to (exp M[j,i], exp M[i,j]).

    Only pairs of `swappable` slots count.
    """
    in_place = jnp.diagonal(slot_logits, axis1=-2, axis2=-1)
    before = _second_component(in_place[..., None, :] - in_place[..., :, None])
    after = _second_component(slot_logits - slot_logits.mT)
    return _mean_cosines(before, after, attention, temperature, swappable)


@jax.jit
def scores_of_weights(
    swapped: Float[Array, "*axes slot slot"],
    attention: Float[Array, "*axes slot"],
    temperature: float | Float[Array, ""],
    swappable: Bool[np.ndarray | Array, "*#axes slot"],
) -> tuple[Float[Array, "*axes"], Float[Array, "*axes"]]:
    """Compute the same scores from token i's weight in slot j, after it has swapped with token j.

    Weights of either sign give scores from -1 to 1. A cosine with two weights of 0 is 0.
    """
    is_pair = swappable[..., None, :] & swappable[..., :, None]
    before = _of_unit_pairs(jnp.broadcast_to(attention[..., None, :], swapped.shape))
    after = _of_unit_pairs(jnp.where(is_pair, swapped, 0))
    return _mean_cosines(before, after, attention, temperature, swappable)


def _of_unit_pairs(weights: Float[Array, "*axes slot slot"]) -> Float[Array, "*axes slot slot"]:
    """Scale entries (i, j) and (j, i) together, so that they make a unit vector."""
    larger = jax.lax.stop_gradient(jnp.maximum(abs(weights), abs(weights.mT)))
    scaled = weights / jnp.where(larger > 0, larger, 1)  # Small weights would underflow if squared.
    return scaled / jnp.sqrt(jnp.where(larger > 0, scaled**2 + scaled.mT**2, 1))


def _mean_cosines(
    before: Float[Array, "*axes slot slot"],
    after: Float[Array, "*axes slot slot"],
    attention: Float[Array, "*axes slot"],
    temperature: float | Float[Array, ""],
    swappable: Bool[np.ndarray | Array, "*#axes slot"] | None,
) -> tuple[Float[Array, "*axes"], Float[Array, "*axes"]]:
    """Entry (i, j) is a unit vector's second component, and entry (j, i) its first.

    So a sum over ordered pairs adds up whole cosines.
    """
    weights = _pair_weights(jax.lax.stop_gradient(attention), temperature, swappable)
    total = jnp.maximum(_sum_of_pairs(weights) / 2, 0.5)  # It is 0 without a pair, else from 1.
    positional = _sum_of_pairs(weights * before * after) / total
    symbolic = _sum_of_pairs(weights * before * after.mT) / total
    return positional, symbolic


@jax.custom_jvp
def _second_component(gap: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    """The second component of the unit vector along (1, exp(gap)), computed without overflow."""
    return jnp.sqrt(jax.nn.sigmoid(2 * gap))


# The root's own derivative is infinite where the sigmoid has saturated at 0.
_second_component.defjvps(lambda change, value, _: change * value * (1 - value**2))


def _pair_weights(
    attention: Float[Array, "*axes slot"],
    temperature: float | Float[Array, ""],
    swappable: Bool[np.ndarray | Array, "*#axes slot"] | None,
) -> Float[Array, "*axes slot slot"]:
    """The softmax's numerators. The widest gap is that between the most and least attended slot."""
    counted = np.ones((1,) * attention.ndim, bool) if swappable is None else swappable
    most = attention.max(axis=-1, where=counted, initial=-jnp.inf)
    least = attention.min(axis=-1, where=counted, initial=jnp.inf)
    widest = most - least
    gaps = jnp.abs(attention[..., None, :] - attention[..., :, None])
    leading_axes = tuple(range(gaps.ndim - 2))
    is_distinct = np.expand_dims(~np.eye(gaps.shape[-1], dtype=bool), leading_axes)
    is_pair = counted[..., None, :] & counted[..., :, None] & is_distinct
    weights = jnp.exp((gaps - widest[..., None, None]) / temperature)
    return jnp.where(is_pair, weights, 0)


def _sum_of_pairs(terms: Float[Array, "*axes slot slot"]) -> Float[Array, "*axes"]:
    """Sum over both slots by a dot product, which a CPU vectorises."""
    flat = jax.lax.collapse(terms, -2)
    return jnp.dot(flat, jnp.ones(flat.shape[-1], flat.dtype), precision="highest")


@dataclass(frozen=True)
class Spans:
    """Contiguous blocks of slots. Block b runs from `edges[b]` up to `edges[b + 1]`.

    When two blocks of unequal size swap, what lies between them shifts. So a block that moves
    forward takes its partner's end, and one that moves back takes its partner's start.

    The blocks are cut off at `query`. It is traced where each example has a query of its own.
    In an encoder they may `surround` it instead, and are then single slots, among them its own.
    """

    edges: tuple[int, ...]
    query: int | Int[Array, ""]
    surround: bool = False

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def _end(self) -> int | Int[Array, ""]:
        return self.edges[-1] if self.surround else self.query

    @property
    def _xp(self) -> Any:
        """NumPy while the end is static, so that all that follows from it is a constant."""
        return np if isinstance(self._end, int) else jnp

    @property
    def bounds(self) -> Int[np.ndarray | Array, " edge"]:
        return self._xp.minimum(np.array(self.edges), self._end)

    @property
    def sizes(self) -> Int[np.ndarray | Array, " block"]:
        return self._xp.diff(self.bounds)

    def destinations(self) -> Int[np.ndarray | Array, "token block"]:
        """Return the slot of each swappable token when its block swaps with each block."""
        bounds = self.bounds
        block = self.owners()[:, None]
        partner = np.arange(len(self))[None]
        back = bounds[partner] - bounds[block]
        forward = bounds[partner + 1] - bounds[block + 1]
        return self._tokens()[:, None] + self._xp.where(partner <= block, back, forward)

    def swapped_order(self, pair: Int[Array, " 2"], length: int) -> Int[Array, " slot"]:
        """Return which token stands in each slot after an earlier block and a later one swap."""
        slots = jnp.arange(length)
        bounds = jnp.asarray(self.bounds)
        start, later = bounds[pair]
        earlier_size, later_size = jnp.diff(bounds)[pair]
        end = later + later_size
        regions = [start, start + later_size, end - earlier_size, end]
        shifts = [0, later - start, earlier_size - later_size, start - (end - earlier_size)]
        return slots + jnp.select([slots < limit for limit in regions], shifts)

    def mean(self, attention: Float[Array, "*axes slot"]) -> Float[Array, "*axes block"]:
        """Average the attention within each block."""
        inside = attention[..., self.edges[0] : self.edges[-1]]
        are_slots = self._xp is np and self.sizes.tolist() == [1] * inside.shape[-1]
        if are_slots:
            return inside
        return inside @ jnp.asarray(self._shares())

    def moved(
        self, slot_logits: Float[Array, "*axes slot slot"]
    ) -> Float[Array, "*axes token block"]:
        """Return each swappable token's logit when its block swaps with each block."""
        start = self.edges[0]
        end = self.edges[-1]
        if len(self) == end - start:
            return slot_logits[..., start:end, start:end]
        return slot_logits[..., self._tokens()[:, None], self.destinations()]

    def pooled(self, moved: Float[Array, "*axes token block"]) -> Float[Array, "*axes block block"]:
        """Compute M for whole blocks, by the log-mean-exp of logits, which mean attention needs."""
        xp = self._xp
        if xp is jnp:  # An encoding may give anything, even NaN, for a key after the query.
            is_before = (self._tokens() < self._end)[:, None] & (self.sizes > 0)[None]
            moved = jnp.where(jnp.broadcast_to(is_before, moved.shape), moved, 0)
        if len(self) == moved.shape[-2]:
            return moved
        starts = np.array([self.edges[:-1]]) - self.edges[0]
        sizes = xp.maximum(self.sizes, 1)[None]
        places = np.arange(np.diff(self.edges).max())[:, None]
        # Blocks are padded to one size, since a slice for each of hundreds compiles slowly.
        padded = moved[..., starts + xp.minimum(places, sizes - 1), :]
        log_shares = xp.where(places < sizes, -xp.log(sizes), -np.inf).astype(np.float32)
        weighted = padded + jnp.broadcast_to(log_shares[..., None], padded.shape)
        return jax.nn.logsumexp(weighted, axis=-3)

    def averaged(
        self, moved: Float[Array, "*axes token block"]
    ) -> Float[Array, "*axes block block"]:
        """Average the tokens of each block. Those from the query on may hold anything."""
        is_before = self._tokens() < self._end
        moved = jnp.where(jnp.broadcast_to(is_before[:, None], moved.shape), moved, 0)
        return (moved.mT @ jnp.asarray(self._shares())).mT

    def owners(self) -> Int[np.ndarray, " token"]:
        """Return the block that each swappable token belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.edges))

    def _tokens(self) -> Int[np.ndarray, " token"]:
        return np.arange(self.edges[0], self.edges[-1])

    def _shares(self) -> Float[np.ndarray | Array, "token block"]:
        belongs = self.owners()[:, None] == np.arange(len(self))
        counted = (self._tokens() < self._end)[:, None] & belongs
        sizes = self._xp.maximum(self.sizes, 1)[None]
        return (counted / sizes).astype(np.float32)
