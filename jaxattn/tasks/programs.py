"""Programs of assignments: drawing their skeletons, following their chains, and reading them."""

import re
import string
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxattn.errors import InputError
from jaxattn.tasks.sampling import first_accepted, uniform_index, weighted_index

DIGITS = 10
_MAX_ATTEMPTS = 1000
_ROOT_BITS = 15


class Program(NamedTuple):
    """A list of assignments and a query, with lines and variables counted from 0.

    `left` holds the variable that each line assigns. `right` holds a digit, or `DIGITS` plus the
    variable that the line reads.
    """

    left: Int[Array, " line"]
    right: Int[Array, " line"]
    query: Int[Array, ""]

    def chain(self, variable: Int[Array, ""] | None = None) -> Int[Array, " line"]:
        """Return each line's depth on a variable's chain, or 0 for a line that is not on it.

        The variable is by default the queried one.
        """

        def step_back(target: Array, line: tuple[Array, Array]) -> tuple[Array, Array]:
            is_found = line[0] == target
            return jnp.where(is_found, line[1] - DIGITS, target), is_found

        start = self.query if variable is None else variable
        _, on_chain = jax.lax.scan(step_back, start, (self.left, self.right), reverse=True)
        return jnp.cumsum(on_chain) * on_chain

    def value(self, variable: Int[Array, ""] | None = None) -> Int[Array, ""]:
        """Return the digit that a variable ends with, or -1 if it is undefined."""
        return jnp.sum((self.right + 1) * (self.chain(variable) == 1)) - 1

    def __str__(self) -> str:
        letters = string.ascii_lowercase
        rights = string.digits + string.ascii_lowercase
        lines = (f"{letters[a]}={rights[b]}" for a, b in zip(self.left, self.right, strict=True))
        return f"{' '.join(lines)} #{letters[self.query]}:"


def read_program(text: str, variables: int) -> Program:
    """Parse a program whose lines are separated by spaces, commas, semicolons or line breaks."""
    characters = re.sub(r"[\s,;]", "", text.partition("->")[0].lower())
    match = re.fullmatch(r"((?:[a-z]=[a-z0-9]){1,1024})#([a-z]):?", characters)
    if not match:
        raise InputError(
            f"Cannot read the program {text[:60]!r}. Type up to 1,024 assignments of one letter or "
            "digit and then a query, as in 'a=3 b=a #b:'."
        )
    left = match[1][::3]
    right = match[1][2::3]
    query = match[2]
    letters = string.ascii_lowercase[:variables]
    unknown = set(left + right + query) - set(letters + string.digits)
    if unknown:
        raise InputError(f"This task's variables are a to {letters[-1]}, not {min(unknown)}.")
    for line, operand in enumerate(right + query):
        if operand.isalpha() and operand not in left[:line]:
            raise InputError(f"The program reads {operand} before it is given a value.")
    return Program(
        jnp.array([letters.index(letter) for letter in left]),
        jnp.array([(string.digits + letters).index(operand) for operand in right]),
        jnp.array(letters.index(query)),
    )


class Skeleton(NamedTuple):
    """A program whose constants and query are not chosen yet."""

    left: Int[Array, " line"]
    right: Int[Array, " line"]  # The variable read, or -1 for a constant.
    depth: Int[Array, " variable"]  # Of each variable at the end; 0 if it is undefined.
    root: Int[Array, " variable"]  # The line whose constant it holds.


@dataclass(frozen=True)
class Sampler:
    """Draws the skeletons of programs. The fields are the settings of `Binding`."""

    lines: int
    variables: int
    depth: int
    constant_probability: float
    reassign: bool

    @partial(jax.jit, static_argnums=0)  # It is slow to trace, and is wanted several times.
    def draw(self, key: PRNGKeyArray) -> tuple[Int[Array, ""], Skeleton, Float[Array, " spare"]]:
        """Draw a depth and a skeleton that ends with a chain that deep, and return spare noise.

        The depth is drawn once and skeletons are redrawn until one fits, so depths stay balanced.
        Each attempt takes all its noise in one call, since calls are what cost time.
        """

        def attempt(key: PRNGKeyArray, number: Array, before: tuple) -> tuple[tuple, Array]:
            noise = jax.random.uniform(jax.random.fold_in(key, number), (self.lines + 1, 4))
            depth = jnp.where(number == 0, 1 + uniform_index(self.depth, noise[-1, 0]), before[0])
            skeleton = self._skeleton(noise[:-1, :3])
            return (depth, skeleton, noise[:, 3]), jnp.any(skeleton.depth == depth)

        by_line = np.zeros(self.lines, "int32")
        by_variable = np.zeros(self.variables, "int32")
        empty = Skeleton(by_line, by_line, by_variable, by_variable)  # type: ignore[arg-type]
        blank = np.int32(1), empty, np.zeros(self.lines + 1, "float32")
        return first_accepted(jax.jit(attempt), blank, key, _MAX_ATTEMPTS)

    def _skeleton(self, noise: Float[Array, "line 3"]) -> Skeleton:
        variables = jnp.arange(self.variables)

        # One number holds a variable's depth and root, since each array costs a pass in each line.
        def write_line(chains: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
            depth = chains >> _ROOT_BITS
            (line, noise) = inputs
            is_constant = (line == 0) | (noise[0] < self.constant_probability)
            weights = jnp.where(depth >= self.depth, 1, depth**3)
            right = jnp.where(is_constant, -1, weighted_index(weights, noise[1]))
            if self.reassign:  # Any variable but the one that is read.
                left = uniform_index(self.variables - 1 + is_constant, noise[2])
                left += ~is_constant & (left >= right)
            else:
                left = weighted_index(depth == 0, noise[2])
            deeper = jnp.where(is_constant, line, chains[right]) + 2**_ROOT_BITS
            return jnp.where(variables == left, deeper, chains), (left, right)

        inputs = jnp.arange(self.lines), noise
        chains, lines = jax.lax.scan(write_line, jnp.zeros_like(variables), inputs)
        return Skeleton(*lines, *jnp.divmod(chains, 2**_ROOT_BITS))


def first_digit(
    left: Int[Array, " line"],
    right: Int[Array, " line"],
    digits: int,
    noise: Float[Array, ""],
    held_out: bool,
) -> Int[Array, ""]:
    """Choose the constant on line 1 so that training and held-out programs never coincide.

    A hash of the rest of the program reserves one digit for evaluation. Training takes the others.
    The digit is uniform in both sets, and no program can be in both.
    """
    lines = jnp.arange(len(left))
    words = ((lines * 64 + left) * 64 + right.at[0].set(0)).astype(jnp.uint32)
    held_out_digit = (_scramble(_scramble(words).sum()) % digits).astype(int)
    if held_out:
        return held_out_digit
    return (held_out_digit + 1 + uniform_index(digits - 1, noise)) % digits


def _scramble(words: Array) -> Array:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        words = (words ^ (words >> 15)) * jnp.uint32(multiplier)
    return words ^ (words >> 16)
