"""Variable binding: follow a chain of assignments to its constant. After Wu et al. (2505.20896)."""

import string
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.tasks.contract import Task
from jaxattn.tasks.programs import DIGITS, Program, Sampler, first_digit, read_program
from jaxattn.tasks.sampling import uniform_index, weighted_index

_MARKS = "=;#:"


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
        rest = _MARKS if self.tokens == "char" else [*(f"{letter}=" for letter in letters), "#"]
        return [*string.digits, *letters, *rest]

    @property
    def outputs(self) -> Sequence[str]:
        """The ten digits."""
        return list(string.digits)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The chain's `depth`, and the `answer_line` that holds its constant, counted from 1."""
        return {"depth": range(1, self.depth + 1), "answer_line": range(1, self.lines + 1)}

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
        program = read_program(text, self.variables)
        return Example(self._to_tokens(program), program.value())

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Make three copies of a program, each with one change.

        Args:
            example: One example, without a batch axis.
            key: A JAX random key with which to choose the changes.

        Returns:
            `root` has another digit on the line that holds the answer. `distractor` has another
            digit on a line off the chain. The `answer` of both is the new digit, so for
            `distractor` it is one that a correct model does not give. `query` asks for a variable
            that has another value.
        """
        program = self._to_program(example)
        noise = jax.random.uniform(key, (2,))
        chain = program.chain()
        answer = program.value()

        def with_new_digit(lines: Bool[Array, " line"]) -> Example:
            line = weighted_index(lines, noise[0])
            digits = jnp.arange(DIGITS)
            digit = weighted_index((digits != answer) & (digits != program.right[line]), noise[1])
            new_program = program._replace(right=program.right.at[line].set(digit))
            return Example(self._to_tokens(new_program), digit, lines.any())

        values = jax.vmap(program.value)(jnp.arange(self.variables))
        has_other_value = (values >= 0) & (values != answer)
        new_query = weighted_index(has_other_value, noise[0]) % self.variables
        with_new_query = program._replace(query=new_query)
        return {
            "root": with_new_digit(chain == 1),
            "distractor": with_new_digit((chain == 0) & (program.right < DIGITS)),
            "query": Example(
                self._to_tokens(with_new_query), values[new_query], has_other_value.any()
            ),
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
        names = ["root", *(f"depth_{depth}" for depth in range(2, self.depth + 1))]
        roles = {name: (depths == depth) & is_right_side for depth, name in enumerate(names, 1)}
        last = len(positions) - 1
        ends = {"query": last - 1, "colon": last} if self.tokens == "char" else {"query": last}
        return (
            roles
            | {name: positions == at for name, at in ends.items()}
            | {"off_chain": depths == 0}
        )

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
        shape = self.lines, self.variables, self.depth, self.constant_probability, self.reassign
        depth, skeleton, noise = Sampler(*shape).draw(key)
        query = weighted_index(skeleton.depth == depth, noise[-1])
        left = skeleton.left
        root = skeleton.root[query]

        choices = DIGITS if self.pairs == "all" else DIGITS - 1
        right = jnp.where(
            skeleton.right < 0, uniform_index(choices, noise[:-1]), DIGITS + skeleton.right
        )
        right = right.at[0].set(first_digit(left, right, choices, noise[0], held_out))
        if self.pairs != "all":
            right = jnp.where(right < DIGITS, (left + 1 + right) % DIGITS, right)
        if self.pairs == "unseen":
            right = right.at[root].set(left[root] % DIGITS)

        return Example(
            tokens=self._to_tokens(Program(left, right, query)),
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
        rest = DIGITS + self.variables
        if self.tokens == "line":
            lefts = rest + jnp.append(left, self.variables)
            return jnp.stack([lefts, jnp.append(right, DIGITS + query)], axis=1)
        equals, end, mark, colon = rest + jnp.arange(len(_MARKS))
        lines = jnp.stack(jnp.broadcast_arrays(DIGITS + left, equals, right, end), axis=1)
        return jnp.append(lines, jnp.array([mark, DIGITS + query, colon]))

    def _to_program(self, example: Example) -> Program:
        tokens = example.tokens
        if self.tokens == "char":
            return Program(tokens[:-3:4] - DIGITS, tokens[2:-3:4], tokens[-2] - DIGITS)
        left, right = tokens.T
        return Program(left[:-1] - DIGITS - self.variables, right[:-1], right[-1] - DIGITS)
