"""Variable binding: follow a chain of assignments to its constant. After Wu et al. (2505.20896)."""

import re
import string
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.errors import InputError
from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import first_accepted, uniform_index, weighted_index

DIGITS = 10
_MARKS = "=;#:"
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
            left, right = line
            is_found = left == target
            return jnp.where(is_found, right - DIGITS, target), is_found

        start = self.query if variable is None else variable
        _, on_chain = jax.lax.scan(step_back, start, (self.left, self.right), reverse=True)
        return jnp.cumsum(on_chain) * on_chain

    def value(self, variable: Int[Array, ""] | None = None) -> Int[Array, ""]:
        """Return the digit that a variable ends with, or -1 if it is undefined."""
        is_root = self.chain(variable) == 1
        return jnp.sum((self.right + 1) * is_root) - 1

    def __str__(self) -> str:
        letters = string.ascii_lowercase
        operands = string.digits + letters
        lines = []
        for left, right in zip(self.left, self.right, strict=True):
            lines.append(f"{letters[left]}={operands[right]}")
        return f"{' '.join(lines)} #{letters[self.query]}:"


class Skeleton(NamedTuple):
    """A program whose constants and query are not chosen yet."""

    left: Int[Array, " line"]
    right: Int[Array, " line"]  # The variable read, or -1 for a constant.
    depth: Int[Array, " variable"]  # Of each variable at the end; 0 if it is undefined.
    root: Int[Array, " variable"]  # The line whose constant it holds.


class Binding(Task):
    """Follow a chain of assignments, as in `a=3 b=a c=7 #b:`, to the digit that a variable holds.

    The depth of an example is the number of lines on the queried variable's chain: 2 in this one,
    whose answer is 3. The other lines are distractors. Answering with the constant on line 1 or on
    line 2 is a shortcut, and the two are tracked as the heuristics `line_1` and `line_2`. No
    evaluation program is ever drawn for training.

    The task is after Wu, Geiger and Millière (arXiv 2505.20896), with our own sampler.

    Attributes:
        lines: The number of assignments before the query.
        variables: The number of letters that serve as variables, at most 26.
        depth: The length of the longest chain that is asked for, at most 80 and at most `lines`. At
            depth 1 the queried variable holds a constant directly, and all depths are equally
            likely.
        constant_probability: The probability that a line after the first assigns a digit, and not a
            variable that is already defined. The first line always assigns a digit.
        reassign: Whether a variable may be assigned more than once. If not, there must be at least
            as many `variables` as `lines`.
        tokens: With `line`, each line takes one position, whose embedding is the sum of those of
            its left and right sides. With `char`, a line takes four positions, as in `a=3;`, and
            the query three.
        pairs: Which pairs of variable and digit occur: with `all`, any. `seen` never gives variable
            number v the digit v mod 10, and `unseen` always does so on the answer's line and
            nowhere else.

    Example:
        >>> from jaxattn.tasks import Binding
        >>> int(Binding().parse("a=3 b=a c=7 #b:").answer)
        3
    """

    name = "binding"
    lines: int = Field(default=8, ge=2, le=1024)
    variables: int = Field(default=12, ge=2, le=26)
    depth: int = Field(default=3, ge=1, le=80)
    constant_probability: float = Field(default=0.3, ge=0, le=1)
    reassign: bool = True
    tokens: Literal["line", "char"] = "line"
    pairs: Literal["all", "seen", "unseen"] = "all"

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
        """The digits, the variables, and the marks `=;#:`, or for line tokens `a=`, ..., `#`."""
        letters = string.ascii_lowercase[: self.variables]
        if self.tokens == "char":
            return [*string.digits, *letters, *_MARKS]
        left_sides = [f"{letter}=" for letter in letters]
        return [*string.digits, *letters, *left_sides, "#"]

    @property
    def outputs(self) -> Sequence[str]:
        """The ten digits."""
        return list(string.digits)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The chain's `depth`, and the `answer_line` that holds its constant, counted from 1."""
        return {"depth": range(1, self.depth + 1), "answer_line": range(1, self.lines + 1)}

    @property
    def descriptions(self) -> dict[str, str]:
        """Plain words for its two shortcuts and its roles."""
        links = {
            f"depth_{depth}": f"link {depth} of the chain" for depth in range(2, self.depth + 1)
        }
        return links | {
            "line_1": "answering with the constant on line 1",
            "line_2": "answering with the constant on line 2",
            "root": "the line that holds the answer",
            "off_chain": "lines that are off the chain",
        }

    @property
    def harder_settings(self) -> dict[str, dict[str, Any]]:
        """Programs that are twice as long, and chains that are one link deeper."""
        harder = {f"programs of {2 * self.lines} lines": {"lines": 2 * self.lines}}
        return harder | {f"chains of depth {self.depth + 1}": {"depth": self.depth + 1}}

    @property
    def relation(self) -> Relation:
        """Label 0 for the query's own position, 1 for the one before it, and 2 for all others.

        Binding depends on content, so no relation of positions is ideal for it.
        """
        return Relation(lambda query, key: jnp.minimum(query - key, 2), count=3)

    def sample(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=False)

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=True)

    def describe(self, example: Example) -> str:
        return f"{self._to_program(example)} -> {example.answer[0]}"

    def parse(self, text: str) -> Example:
        """Read a program and its query, and work out the answer.

        Args:
            text: A program such as `a=3 b=a #b:`. Spaces, commas, semicolons or line breaks may
                separate its lines.

        Returns:
            One example, with the right answer.

        Raises:
            InputError: If the text is no such program, or reads a variable that has no value.
        """
        program = _read_program(text, self.variables)
        return Example(tokens=self._to_tokens(program), answer=program.value())

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Make four copies of a program, each with one change.

        Args:
            example: One example, without a batch axis.
            key: A JAX random key with which to choose the changes.

        Returns:
            `root` has another digit on the line that holds the answer. `distractor` has another
            digit on a line off the chain. The `answer` of both is the new digit, so for
            `distractor` it is one that a correct model does not give. `query` asks for a variable
            that has another value. `line_1` has another digit on line 1, which is its `answer`.
        """
        program = self._to_program(example)
        noise = jax.random.uniform(key, (2,))
        chain = program.chain()
        answer = program.value()

        def with_new_digit(lines: Bool[Array, " line"]) -> Example:
            line = weighted_index(lines, noise[0])
            digits = jnp.arange(DIGITS)
            is_new = (digits != answer) & (digits != program.right[line])
            digit = weighted_index(is_new, noise[1])
            new_program = program._replace(right=program.right.at[line].set(digit))
            return Example(tokens=self._to_tokens(new_program), answer=digit, mask=lines.any())

        values = jax.vmap(program.value)(jnp.arange(self.variables))
        has_other_value = (values >= 0) & (values != answer)
        new_query = weighted_index(has_other_value, noise[0]) % self.variables
        with_new_query = program._replace(query=new_query)
        return {
            "root": with_new_digit(chain == 1),
            "distractor": with_new_digit((chain == 0) & (program.right < DIGITS)),
            "query": Example(
                tokens=self._to_tokens(with_new_query),
                answer=values[new_query],
                mask=has_other_value.any(),
            ),
            "line_1": with_new_digit(jnp.arange(len(chain)) == 0),
        }

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Name the positions of a program by their place on the queried variable's chain.

        Args:
            example: One example, without a batch axis.

        Returns:
            A mask over the positions for each role. `root`, `depth_2`, ... are the right sides of
            the chain's lines, starting from its constant. `query` is the queried variable, and
            `off_chain` is all the other lines. With character tokens, `colon` is the last position.
        """
        chain = self._to_program(example).chain()
        positions = jnp.arange(len(example.tokens))
        span = 4 if self.tokens == "char" else 1
        depths = jnp.append(chain, -1)[positions // span]
        is_right_side = positions % span == span // 2
        roles = {"root": (depths == 1) & is_right_side}
        for depth in range(2, self.depth + 1):
            roles[f"depth_{depth}"] = (depths == depth) & is_right_side
        last = len(positions) - 1
        if self.tokens == "char":
            roles["query"] = positions == last - 1
            roles["colon"] = positions == last
        else:
            roles["query"] = positions == last
        roles["off_chain"] = depths == 0
        return roles

    def concepts(self, example: Example) -> dict[str, Int[Array, "*slot"]]:
        """Give the labels of a program that linear probes can try to read.

        Args:
            example: One example, without a batch axis.

        Returns:
            The `answer`, the token that is the queried variable's `name`, and the `state`: every
            variable's final value, or `ABSTAIN` if it has none.
        """
        program = self._to_program(example)
        state = jax.vmap(program.value)(jnp.arange(self.variables))
        return {"answer": program.value(), "name": DIGITS + program.query, "state": state}

    def _sample(self, key: PRNGKeyArray, held_out: bool) -> Example:
        depth, skeleton, noise = _draw_skeleton(
            key,
            lines=self.lines,
            variables=self.variables,
            max_depth=self.depth,
            constant_probability=self.constant_probability,
            reassign=self.reassign,
        )
        query = weighted_index(skeleton.depth == depth, noise[-1])
        left = skeleton.left
        root = skeleton.root[query]

        digits = DIGITS if self.pairs == "all" else DIGITS - 1
        is_constant = skeleton.right < 0
        constants = uniform_index(digits, noise[:-1])
        right = jnp.where(is_constant, constants, DIGITS + skeleton.right)
        first_digit = _first_digit(left, right, digits, noise[0], held_out)
        right = right.at[0].set(first_digit)
        if self.pairs != "all":  # Count on from the digit that each variable is never given.
            right = jnp.where(right < DIGITS, (left + 1 + right) % DIGITS, right)
        if self.pairs == "unseen":
            right = right.at[root].set(left[root] % DIGITS)

        return Example(
            tokens=self._to_tokens(Program(left=left, right=right, query=query)),
            answer=right[root],
            mask=skeleton.depth[query] == depth,
            strata={"depth": depth, "answer_line": root + 1},
            heuristics={
                "line_1": right[0],
                "line_2": jnp.where(right[1] < DIGITS, right[1], ABSTAIN),
            },
        )

    def _to_tokens(self, program: Program) -> Int[Array, "length *part"]:
        left, right, query = program
        after_letters = DIGITS + self.variables
        if self.tokens == "line":
            left_parts = after_letters + jnp.append(left, self.variables)
            right_parts = jnp.append(right, DIGITS + query)
            return jnp.stack([left_parts, right_parts], axis=1)
        equals, semicolon, hash_sign, colon = after_letters + jnp.arange(len(_MARKS))
        columns = jnp.broadcast_arrays(DIGITS + left, equals, right, semicolon)
        lines = jnp.stack(columns, axis=1)
        return jnp.append(lines, jnp.array([hash_sign, DIGITS + query, colon]))

    def _to_program(self, example: Example) -> Program:
        tokens = example.tokens
        if self.tokens == "char":
            return Program(
                left=tokens[:-3:4] - DIGITS, right=tokens[2:-3:4], query=tokens[-2] - DIGITS
            )
        left, right = tokens.T
        return Program(
            left=left[:-1] - DIGITS - self.variables, right=right[:-1], query=right[-1] - DIGITS
        )


def _read_program(text: str, variables: int) -> Program:
    """Parse a program whose lines are separated by spaces, commas, semicolons or line breaks."""
    prompt, _, _ = text.partition("->")
    characters = re.sub(r"[\s,;]", "", prompt.lower())
    match = re.fullmatch(r"((?:[a-z]=[a-z0-9]){1,1024})#([a-z]):?", characters)
    if not match:
        raise InputError(
            f"Cannot read the program {text[:60]!r}. Type up to 1,024 assignments of one letter or "
            "digit and then a query, as in 'a=3 b=a #b:'."
        )
    assignments, query = match.groups()
    left = assignments[::3]
    right = assignments[2::3]
    letters = string.ascii_lowercase[:variables]
    operands = string.digits + letters
    unknown = set(left + right + query) - set(operands)
    if unknown:
        raise InputError(f"This task's variables are a to {letters[-1]}, not {min(unknown)}.")
    for line, operand in enumerate(right + query):
        if operand.isalpha() and operand not in left[:line]:
            raise InputError(f"The program reads {operand} before it is given a value.")
    return Program(
        left=jnp.array([letters.index(letter) for letter in left]),
        right=jnp.array([operands.index(operand) for operand in right]),
        query=jnp.array(letters.index(query)),
    )


# It is slow to trace, and is wanted several times.
@partial(
    jax.jit, static_argnames=("lines", "variables", "max_depth", "constant_probability", "reassign")
)
def _draw_skeleton(
    key: PRNGKeyArray,
    *,
    lines: int,
    variables: int,
    max_depth: int,
    constant_probability: float,
    reassign: bool,
) -> tuple[Int[Array, ""], Skeleton, Float[Array, " spare"]]:
    """Draw a depth and a skeleton that ends with a chain that deep, and return spare noise.

    The depth is drawn once and skeletons are redrawn until one fits, so depths stay balanced.
    Each attempt takes all its noise in one call, since calls are what cost time.
    """

    # One number holds a variable's depth and root, since each array costs a pass in each line.
    def write_line(chains: Array, inputs: tuple) -> tuple[Array, tuple[Array, Array]]:
        line, noise = inputs
        depths = chains >> _ROOT_BITS
        is_constant = (line == 0) | (noise[0] < constant_probability)
        weights = jnp.where(depths >= max_depth, 1, depths**3)
        right = jnp.where(is_constant, -1, weighted_index(weights, noise[1]))
        if reassign:  # Any variable but the one that is read.
            left = uniform_index(variables - 1 + is_constant, noise[2])
            left += ~is_constant & (left >= right)
        else:
            left = weighted_index(depths == 0, noise[2])
        deeper = jnp.where(is_constant, line, chains[right]) + 2**_ROOT_BITS
        is_assigned = jnp.arange(variables) == left
        return jnp.where(is_assigned, deeper, chains), (left, right)

    def attempt(key: PRNGKeyArray, number: Array, before: tuple) -> tuple[tuple, Array]:
        noise = jax.random.uniform(jax.random.fold_in(key, number), (lines + 1, 4))
        depth_before, _, _ = before
        new_depth = 1 + uniform_index(max_depth, noise[-1, 0])
        depth = jnp.where(number == 0, new_depth, depth_before)

        undefined = jnp.zeros(variables, int)
        inputs = (jnp.arange(lines), noise[:-1, :3])
        chains, assignments = jax.lax.scan(write_line, undefined, inputs)
        left, right = assignments
        depths, roots = jnp.divmod(chains, 2**_ROOT_BITS)
        skeleton = Skeleton(left=left, right=right, depth=depths, root=roots)
        return (depth, skeleton, noise[:, 3]), jnp.any(depths == depth)

    by_line: Any = np.zeros(lines, "int32")
    by_variable: Any = np.zeros(variables, "int32")
    empty = Skeleton(left=by_line, right=by_line, depth=by_variable, root=by_variable)
    blank = (np.int32(1), empty, np.zeros(lines + 1, "float32"))
    return first_accepted(jax.jit(attempt), blank, key, most=_MAX_ATTEMPTS)


def _first_digit(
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
    program_hash = _scramble(_scramble(words).sum())
    held_out_digit = (program_hash % digits).astype(int)
    if held_out:
        return held_out_digit
    return (held_out_digit + 1 + uniform_index(digits - 1, noise)) % digits


def _scramble(words: Array) -> Array:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        words = (words ^ (words >> 15)) * jnp.uint32(multiplier)
    return words ^ (words >> 16)
