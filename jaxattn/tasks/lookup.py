"""Index, Retrieval and Partial induction. After Urrutia et al. (2511.11579), with our tokens."""

from abc import abstractmethod
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import Example
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import permutation, uniform_index


class _Lookup(Task):
    """A task whose examples are a context followed by one query token.

    Attributes:
        length: The number of context tokens, any of which may hold the answer.
        symbols: The number of different symbols.
        extra_tokens: The number of filler tokens that are put in front of the context, to evaluate
            at greater lengths. They never hold the answer.
    """

    length: int = Field(default=32, ge=2, le=4096)
    symbols: int = Field(default=16, ge=2, le=4096)
    extra_tokens: int = Field(default=0, ge=0, le=16_384)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The one stratum, `answer_position`: where in the context the answer lies, from 0."""
        return {"answer_position": range(self.length)}

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Name the positions of the `query`, and of the `target` that holds the answer.

        Args:
            example: One example, without a batch axis.

        Returns:
            A mask over the positions for each role.
        """
        tokens = jnp.asarray(example.tokens)
        is_target = jnp.arange(len(tokens)) == self._target(tokens)
        return super().roles(example) | {"target": is_target}

    @abstractmethod
    def _target(self, tokens: Int[Array, "length *part"]) -> Int[Array, ""]:
        """Return the position that holds the answer."""


class Index(_Lookup):
    """Given a list of symbols and then a position, answer with the symbol at that position.

    For example, `s3 s0 s7 @2` has the answer `s7`. It takes a positional head, which attends to a
    place whatever that holds. `jaxattn.theory.index_head` builds one. The task is after Urrutia et
    al. (arXiv 2511.11579), with our own tokens.
    """

    name = "index"

    @property
    def outputs(self) -> Sequence[str]:
        """The symbols `s0`, `s1`, ..."""
        return [f"s{symbol}" for symbol in range(self.symbols)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The symbols, then the positions `@0`, `@1`, ..."""
        positions = [f"@{position}" for position in range(self.length)]
        return [*self.outputs, *positions]

    def sample(self, key: PRNGKeyArray) -> Example:
        noise = jax.random.uniform(key, (self.extra_tokens + self.length + 1,))
        context = uniform_index(self.symbols, noise[:-1])
        position = uniform_index(self.length, noise[-1])
        return Example(
            tokens=jnp.append(context, self.symbols + position),
            answer=context[self.extra_tokens + position],
            strata={"answer_position": position},
        )

    def _target(self, tokens: Int[Array, "length *part"]) -> Int[Array, ""]:
        return self.extra_tokens + tokens[-1] - self.symbols


class Retrieval(_Lookup):
    """Given (symbol, value) tokens and then a symbol that occurs once, answer with its value.

    For example, `s3,v1 s0,v2 ?s3,_` has the answer `v1`. A token's embedding is the sum of those of
    its two parts. It takes a symbolic head, which attends to a token wherever that lies.
    `jaxattn.theory.retrieval_head` builds one. The task is after Urrutia et al. (arXiv 2511.11579),
    with our own tokens.

    Attributes:
        values: The number of different values, which are the possible answers.
    """

    name = "retrieval"
    values: int = Field(default=4, ge=2, le=4096)

    @property
    def outputs(self) -> Sequence[str]:
        """The values `v0`, `v1`, ..."""
        return [f"v{value}" for value in range(self.values)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The values, the query's blank value `_`, the symbols, and the symbols as queries."""
        symbols = [f"s{symbol}" for symbol in range(self.symbols)]
        queries = [f"?{symbol}" for symbol in symbols]
        return [*self.outputs, "_", *symbols, *queries]

    def sample(self, key: PRNGKeyArray) -> Example:
        noise = jax.random.uniform(key, (3, self.extra_tokens + self.length + 1))
        query_symbol = uniform_index(self.symbols, noise[0, -1])
        is_match = self._match_mask(noise[2, : self.length])
        shifts = 1 + uniform_index(self.symbols - 1, noise[0, :-1])
        other_symbols = (query_symbol + shifts) % self.symbols
        holds_query_symbol = jnp.pad(is_match, (self.extra_tokens, 0))
        symbols = jnp.where(holds_query_symbol, query_symbol, other_symbols)
        values = uniform_index(self.values, noise[1, :-1])
        position = jnp.max(is_match * jnp.arange(self.length))
        symbol_tokens = self.values + 1 + jnp.append(symbols, self.symbols + query_symbol)
        value_tokens = jnp.append(values, self.values)
        return Example(
            tokens=jnp.stack([symbol_tokens, value_tokens], axis=1),
            answer=values[self.extra_tokens + position],
            strata={"answer_position": position},
        )

    def _target(self, tokens: Int[Array, "length *part"]) -> Int[Array, ""]:
        is_match = tokens[:, 0] == tokens[-1, 0] - self.symbols
        return jnp.max(is_match * jnp.arange(len(tokens)))

    def _match_mask(self, noise: Float[Array, " length"]) -> Bool[Array, " length"]:
        """Choose the positions of the context that hold the queried symbol."""
        return jnp.arange(self.length) == uniform_index(self.length, noise[0])


class PartialInduction(Retrieval):
    """Like `Retrieval`, but the symbol occurs several times: answer with the value at the last.

    For example, `s3,v1 s0,v2 s3,v0 ?s3,_` has the answer `v0`. The answer depends on both content
    and position, so `jaxattn.theory.partial_induction_head` solves it with a RoPE plane for each.
    The task is after Urrutia et al. (arXiv 2511.11579), with our own tokens.

    Attributes:
        occurrences: How many times the queried symbol occurs in the context, from 2 up to `length`.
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

    def _match_mask(self, noise: Float[Array, " length"]) -> Bool[Array, " length"]:
        return permutation(noise) < self.occurrences
