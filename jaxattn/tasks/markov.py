"""Markov chains that are learnt in context. After Edelman et al. (arXiv 2402.11004)."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task

_BURN_IN = 32  # So that a sequence starts near its chain's stationary distribution.


class Markov(Task):
    """Predict each next state of a Markov chain that is drawn anew for every sequence.

    Each row of the chain is uniform over the distributions, so the chain can only be estimated from
    the sequence itself. A model first guesses evenly, then goes by how often each state has
    occurred (`unigram`), and at last by what followed the present state before (`bigram`). After
    Edelman et al. (arXiv 2402.11004).

    Attributes:
        states: The number of states.
        length: The number of tokens in a sequence.
    """

    name = "markov"
    ideal_strategy = "bigram"

    states: int = Field(default=3, ge=2, le=64)
    length: int = Field(default=100, ge=3, le=16_384)

    @property
    def vocabulary(self) -> Sequence[str]:
        """The states `0`, `1`, ..."""
        return [str(state) for state in range(self.states)]

    def sample(self, key: PRNGKeyArray) -> Example:
        chain_key, walk_key = jax.random.split(key)
        weights = jax.random.exponential(chain_key, (self.states, self.states))
        chain = weights / weights.sum(axis=1, keepdims=True)
        draws = jax.random.uniform(walk_key, (self.length + 1,))

        def drawn(probabilities: Float[Array, " state"], draw: Float[Array, ""]) -> Int[Array, ""]:
            return jnp.sum(jnp.cumsum(probabilities)[:-1] <= draw)

        def walk(state: Int[Array, ""], draw: Float[Array, ""]) -> tuple[Array, Array]:
            after = drawn(chain[state], draw)
            return after, after

        first = drawn(jnp.linalg.matrix_power(chain, _BURN_IN)[0], draws[0])
        _, later = jax.lax.scan(walk, first, draws[1:])
        return Example(tokens=jnp.append(first, later[:-1]), answer=later)
