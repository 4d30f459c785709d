"""Variable binding: follow a chain of assignments to its constant. After Wu et al. (2505.20896)."""

import string
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import below

DIGITS = 10
_MAX_ATTEMPTS = 1000


class Program(NamedTuple):
    """A program whose constants are not chosen yet. Lines count from 0."""

    left: Int[Array, " line"]
    right: Int[Array, " line"]  # The variable read, or -1 for a constant.
    depth: Int[Array, " variable"]  # Of each variable at the end; 0 if it is undefined.
    root: Int[Array, " variable"]  # The line whose constant it holds.


class Binding(Task):
    """Programs such as `a=3 b=a c=7 #b:`, whose answer is a digit.

    Attributes:
        lines: Assignments before the query.
        variables: Letters in use.
        depth: The longest chain. Depth 1 holds a constant directly. All depths are equally likely.
        constant_probability: Of each line after the first.
        reassign: Whether a variable may be assigned more than once.
        tokens: `line` gives a line one position, the sum of a left and a right embedding.
    """

    name = "binding"
    lines: int = Field(default=8, ge=2, le=1024)
    variables: int = Field(default=12, ge=2, le=26)
    depth: int = Field(default=3, ge=1)
    constant_probability: float = Field(default=0.3, ge=0, le=1)
    reassign: bool = True
    tokens: Literal["line"] = "line"

    @pydantic.model_validator(mode="after")
    def _programs_exist(self) -> "Binding":
        if self.depth > self.lines:
            raise ValueError(f"depth ({self.depth}) cannot exceed lines ({self.lines}).")
        if self.depth > 1 and self.constant_probability == 1:
            raise ValueError("constant_probability must be below 1 for chains deeper than 1.")
        if not self.reassign and self.variables < self.lines:
            raise ValueError(f"without reassign, variables must be at least lines ({self.lines}).")
        return self

    @property
    def vocabulary(self) -> Sequence[str]:
        """Right sides (digits, then variables), left sides, and the query's mark."""
        letters = string.ascii_lowercase[: self.variables]
        return [*string.digits, *letters, *(f"{letter}=" for letter in letters), "#"]

    @property
    def outputs(self) -> Sequence[str]:
        return list(string.digits)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        return {"depth": range(1, self.depth + 1)}

    @property
    def relation(self) -> Relation:
        """Self, previous line, other. Binding depends on content, so no relation is ideal."""
        return Relation(lambda query, key, scale: jnp.minimum(query - key, 2), count=3)

    def sample(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=False)

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=True)

    def describe(self, example: Example) -> str:
        vocabulary = self.vocabulary
        text = " ".join(vocabulary[left] + vocabulary[right] for left, right in example.tokens)
        return f"{text}: -> {example.answer[0]}"

    def _sample(self, key: PRNGKeyArray, held_out: bool) -> Example:
        depth, program, noise = self._program_of_any_depth(key)
        queried = _choose(program.depth == depth, noise[-1])
        digits = below(DIGITS, noise[:-1])
        right = jnp.where(program.right < 0, digits, DIGITS + program.right)
        first_digit = _first_digit(program.left, right, noise[0], held_out)
        right = right.at[0].set(first_digit)

        left = DIGITS + self.variables + jnp.append(program.left, self.variables)
        return Example(
            tokens=jnp.stack([left, jnp.append(right, DIGITS + queried)], axis=1),
            answer=right[program.root[queried]],
            mask=program.depth[queried] == depth,
            strata={"depth": depth},
            heuristics={
                "line_1": right[0],
                "line_2": jnp.where(right[1] < DIGITS, right[1], ABSTAIN),
            },
        )

    def _program_of_any_depth(
        self, key: PRNGKeyArray
    ) -> tuple[Int[Array, ""], Program, Float[Array, " spare"]]:
        """A depth, a program that ends with a chain that deep, and noise that is still unused.

        The depth is drawn once and programs are redrawn until one fits, so depths stay balanced.
        Each attempt takes all its noise in one call, since calls are what cost time.
        """

        def unfit(state: tuple) -> Array:
            attempt, depth, program, _ = state
            return (attempt < _MAX_ATTEMPTS) & ~jnp.any(program.depth == depth)

        def retry(state: tuple) -> tuple:
            attempt, depth, _, _ = state
            noise = jax.random.uniform(jax.random.fold_in(key, attempt), (self.lines + 1, 4))
            depth = jnp.where(attempt == 0, 1 + below(self.depth, noise[-1, 0]), depth)
            return attempt + 1, depth, self._program(noise[:-1, :3]), noise[:, 3]

        by_line, by_variable = jnp.zeros(self.lines, int), jnp.zeros(self.variables, int)
        empty = Program(by_line, by_line, by_variable, by_variable)
        start = jnp.array(0), jnp.array(1), empty, jnp.zeros(self.lines + 1)
        return jax.lax.while_loop(unfit, retry, start)[1:]

    def _program(self, noise: Float[Array, "line 3"]) -> Program:
        variables = jnp.arange(self.variables)

        def write_line(
            state: tuple[Array, Array], inputs: tuple
        ) -> tuple[tuple, tuple[Array, Array]]:
            (depth, root), (line, noise) = state, inputs
            is_constant = (line == 0) | (noise[0] < self.constant_probability)
            weights = jnp.where(depth >= self.depth, 1, depth**3)
            right = jnp.where(is_constant, -1, _choose(weights, noise[1]))
            read = variables == right
            left = _choose(~read if self.reassign else depth == 0, noise[2])
            written = variables == left
            root = jnp.where(written, jnp.where(is_constant, line, jnp.sum(root * read)), root)
            depth = jnp.where(written, 1 + jnp.sum(depth * read), depth)
            return (depth, root), (left, right)

        undefined = jnp.zeros_like(variables)
        inputs = jnp.arange(self.lines), noise
        variables_at_end, lines = jax.lax.scan(write_line, (undefined, undefined), inputs)
        return Program(*lines, *variables_at_end)


def _choose(
    weights: Int[Array, " option"] | Bool[Array, " option"], noise: Float[Array, ""]
) -> Int[Array, ""]:
    """An index with probability in proportion to its weight."""
    # Several times faster than jnp.cumsum and argmax on so few options.
    cumulative = jnp.sum(jnp.tri(len(weights), dtype=int) * weights[None], axis=1)
    return jnp.sum(cumulative <= below(cumulative[-1], noise))


def _first_digit(
    left: Int[Array, " line"], right: Int[Array, " line"], noise: Float[Array, ""], held_out: bool
) -> Int[Array, ""]:
    """Line 1's constant, which keeps training and held-out programs apart.

    A hash of the rest of the program reserves one digit for evaluation. Training takes the other
    nine. The digit is uniform in both sets, and no program can be in both.
    """
    lines = jnp.arange(len(left))
    words = ((lines * 64 + left) * 64 + right.at[0].set(0)).astype(jnp.uint32)
    reserved = (_scramble(_scramble(words).sum()) % DIGITS).astype(int)
    return reserved if held_out else (reserved + 1 + below(DIGITS - 1, noise)) % DIGITS


def _scramble(words: Array) -> Array:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        words = (words ^ (words >> 15)) * jnp.uint32(multiplier)
    return words ^ (words >> 16)
