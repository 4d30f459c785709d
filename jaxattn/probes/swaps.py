"""The arithmetic of swapping slots, or blocks of slots (Urrutia et al., 2511.11579)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


def swap_scores(
    slot_logits: Float[Array, "*axes slot slot"],
    attention: Float[Array, "*axes slot"],
    temperature: float,
    swappable: Bool[np.ndarray, "*#axes slot"] | None = None,
) -> tuple[Float[Array, "*axes"], Float[Array, "*axes"]]:
    """The positional and symbolic score, from M[token, slot] and the query's attention D.

    Swapping slots i and j turns v = (D_i, D_j) into v'. The scores are the cosine of v' with v, and
    with v reversed, averaged over pairs with weights softmax(|D_i - D_j| / temperature). A cosine
    ignores the softmax's denominator, so only the direction of each vector is needed:

        v is parallel to (exp M[i,i], exp M[j,j]), and v' to (exp M[j,i], exp M[i,j]).

    Only pairs of `swappable` slots count.
    """
    i, j = np.triu_indices(attention.shape[-1], k=1)
    before = _unit_vector(slot_logits[..., j, j] - slot_logits[..., i, i])
    after = _unit_vector(slot_logits[..., i, j] - slot_logits[..., j, i])
    counted = None if swappable is None else swappable[..., i] & swappable[..., j]
    gaps = jnp.abs(attention[..., i] - attention[..., j])
    weights = jax.nn.softmax(gaps / temperature, where=counted)
    positional = jnp.sum(weights * (after[0] * before[0] + after[1] * before[1]), axis=-1)
    symbolic = jnp.sum(weights * (after[0] * before[1] + after[1] * before[0]), axis=-1)
    return positional, symbolic


def _unit_vector(lead: Float[Array, "*axes"]) -> tuple[Array, Array]:
    """The direction of (1, exp lead), without overflow."""
    return jnp.sqrt(jax.nn.sigmoid(-2 * lead)), jnp.sqrt(jax.nn.sigmoid(2 * lead))


@dataclass(frozen=True)
class Blocks:
    """Contiguous blocks of slots. Block b runs from `edges[b]` up to `edges[b + 1]`.

    When two blocks of unequal size swap, what lies between them shifts. So a block that moves
    forward takes its partner's end, and one that moves back takes its partner's start.
    """

    edges: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.edges) - 1

    def destinations(self) -> Int[np.ndarray, "token block"]:
        """The slot of each swappable token when its block swaps with each block."""
        edges = np.array(self.edges)
        tokens = np.arange(edges[0], edges[-1])[:, None]
        own, partner = self.owners()[:, None], np.arange(len(self))
        back, forward = edges[partner] - edges[own], edges[partner + 1] - edges[own + 1]
        return tokens + np.where(partner <= own, back, forward)

    def swapped_order(self, first: int, second: int, length: int) -> Int[np.ndarray, " slot"]:
        """Which token stands in each slot after two blocks swap."""
        pieces = np.split(np.arange(length), self.edges)
        pieces[1 + first], pieces[1 + second] = pieces[1 + second], pieces[1 + first]
        return np.concatenate(pieces)

    def mean(self, attention: Float[Array, "*axes slot"]) -> Float[Array, "*axes block"]:
        return attention[..., self.edges[0] : self.edges[-1]] @ jnp.asarray(self._shares().T)

    def moved(
        self, slot_logits: Float[Array, "*axes slot slot"]
    ) -> Float[Array, "*axes token block"]:
        """Each swappable token's logit when its block swaps with each block."""
        tokens = np.arange(self.edges[0], self.edges[-1])[:, None]
        return slot_logits[..., tokens, self.destinations()]

    def pooled(self, moved: Float[Array, "*axes token block"]) -> Float[Array, "*axes block block"]:
        """M for whole blocks. Mean attention needs the log-mean-exp of logits, not their mean."""
        if len(self) == moved.shape[-2]:
            return moved
        starts, sizes = np.array(self.edges[:-1]) - self.edges[0], np.diff(self.edges)
        places = np.arange(sizes.max())[:, None]
        # Blocks are padded to one size, since a slice for each of hundreds compiles slowly.
        padded = moved[..., starts + np.minimum(places, sizes - 1), :]
        shares = np.where(places < sizes, -np.log(sizes), -np.inf).astype(np.float32)
        return jax.nn.logsumexp(padded + jnp.broadcast_to(shares[..., None], padded.shape), axis=-3)

    def owners(self) -> Int[np.ndarray, " token"]:
        return np.repeat(np.arange(len(self)), np.diff(self.edges))

    def _shares(self) -> Float[np.ndarray, "block token"]:
        belongs = self.owners() == np.arange(len(self))[:, None]
        return (belongs / belongs.sum(axis=1, keepdims=True)).astype(np.float32)
