"""Index, Retrieval and Partial induction. After Urrutia et al. (2511.11579), with our tokens."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import permutation, uniform_index


class _Lookup(Task):
    """A context and one query token.

    Attributes:
        length: Context tokens that may hold the answer.
        symbols: Kinds of symbol.
        extra_tokens: Filler put in front, to evaluate at greater lengths.
    """

    length: int = Field(default=32, ge=2, le=4096)
    symbols: int = Field(default=16, ge=2, le=4096)
    extra_tokens: int = Field(default=0, ge=0, le=16_384)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        return {"answer_position": range(self.length)}


class Index(_Lookup):
    """Symbols, then a position: answer with the symbol there. It needs a positional head."""

    name = "index"

    @property
    def outputs(self) -> Sequence[str]:
        return [f"s{symbol}" for symbol in range(self.symbols)]

    @property
    def vocabulary(self) -> Sequence[str]:
        return [*self.outputs, *(f"@{position}" for position in range(self.length))]

    def sample(self, key: PRNGKeyArray) -> Example:
        noise = jax.random.uniform(key, (self.extra_tokens + self.length + 1,))
        context, position = (
            uniform_index(self.symbols, noise[:-1]),
            uniform_index(self.length, noise[-1]),
        )
        return Example(
            tokens=jnp.append(context, self.symbols + position),
            answer=context[self.extra_tokens + position],
            strata={"answer_position": position},
        )


class Retrieval(_Lookup):
    """(symbol, value) tokens, then a symbol that occurs once: answer with its value.

    It needs a symbolic head. A token's embedding is the sum of those of its two parts.
    """

    name = "retrieval"
    values: int = Field(default=4, ge=2, le=4096)

    @property
    def outputs(self) -> Sequence[str]:
        return [f"v{value}" for value in range(self.values)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """Values, the query's blank value, symbols, and symbols as queries."""
        symbols = [f"s{symbol}" for symbol in range(self.symbols)]
        return [*self.outputs, "_", *symbols, *(f"?{symbol}" for symbol in symbols)]

    def sample(self, key: PRNGKeyArray) -> Example:
        noise = jax.random.uniform(key, (3, self.extra_tokens + self.length + 1))
        wanted, is_match = (
            uniform_index(self.symbols, noise[0, -1]),
            self._matches(noise[2, : self.length]),
        )
        others = (wanted + 1 + uniform_index(self.symbols - 1, noise[0, :-1])) % self.symbols
        symbols = jnp.where(jnp.pad(is_match, (self.extra_tokens, 0)), wanted, others)
        values = uniform_index(self.values, noise[1, :-1])
        position = jnp.max(is_match * jnp.arange(self.length))
        symbol_tokens = self.values + 1 + jnp.append(symbols, self.symbols + wanted)
        return Example(
            tokens=jnp.stack([symbol_tokens, jnp.append(values, self.values)], axis=1),
            answer=values[self.extra_tokens + position],
            strata={"answer_position": position},
        )

    def _matches(self, noise: Float[Array, " length"]) -> Bool[Array, " length"]:
        return jnp.arange(self.length) == uniform_index(self.length, noise[0])


class PartialInduction(Retrieval):
    """The queried symbol has several `occurrences`: answer with the value at the last.

    It needs both kinds of head, or one head with two planes.
    """

    name = "partial_induction"
    occurrences: int = Field(default=3, ge=2)

    @pydantic.model_validator(mode="after")
    def _occurrences_fit(self) -> "PartialInduction":
        if self.occurrences > self.length:
            raise ValueError(
                f"occurrences ({self.occurrences}) cannot exceed length ({self.length})."
            )
        return self

    def _matches(self, noise: Float[Array, " length"]) -> Bool[Array, " length"]:
        return permutation(noise) < self.occurrences
