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
    """Programs such as `a=3 b=a c=7 #b:`, whose answer is a digit.

    Attributes:
        lines: Assignments before the query.
        variables: Letters in use.
        depth: The longest chain. Depth 1 holds a constant directly. All depths are equally likely.
        constant_probability: Of each line after the first.
        reassign: Whether a variable may be assigned more than once.
        tokens: `line` gives a line one position, the sum of a left and a right embedding. `char`
            gives it four, as in `a=3;`, and the query three.
        pairs: `seen` never gives variable number v the digit v mod 10. `unseen` does so on the
            answer's line, always, and nowhere else.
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
        """Digits and variables, then the marks or, for whole lines, left sides and the query's."""
        letters = string.ascii_lowercase[: self.variables]
        rest = _MARKS if self.tokens == "char" else [*(f"{letter}=" for letter in letters), "#"]
        return [*string.digits, *letters, *rest]

    @property
    def outputs(self) -> Sequence[str]:
        return list(string.digits)

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        return {"depth": range(1, self.depth + 1), "answer_line": range(1, self.lines + 1)}

    @property
    def relation(self) -> Relation:
        """Self, previous position, other. Binding depends on content, so no relation is ideal."""
        return Relation(lambda query, key: jnp.minimum(query - key, 2), count=3)

    def sample(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=False)

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        return self._sample(key, held_out=True)

    def describe(self, example: Example) -> str:
        return f"{self._program(example)} -> {example.answer[0]}"

    def parse(self, text: str) -> Example:
        program = read_program(text, self.variables)
        return Example(self._tokens(program), program.value())

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Another constant at the chain's `root`, or on a `distractor` line, or another `query`."""
        program, noise = self._program(example), jax.random.uniform(key, (2,))
        chain, answer = program.chain(), program.value()

        def with_new_digit(lines: Bool[Array, " line"]) -> Example:
            line, digits = weighted_index(lines, noise[0]), jnp.arange(DIGITS)
            digit = weighted_index((digits != answer) & (digits != program.right[line]), noise[1])
            changed = program._replace(right=program.right.at[line].set(digit))
            return Example(self._tokens(changed), digit, lines.any())

        values = jax.vmap(program.value)(jnp.arange(self.variables))
        others = (values >= 0) & (values != answer)
        asked = program._replace(queried=weighted_index(others, noise[0]) % self.variables)
        return {
            "root": with_new_digit(chain == 1),
            "distractor": with_new_digit((chain == 0) & (program.right < DIGITS)),
            "query": Example(self._tokens(asked), values[asked.queried], others.any()),
        }

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """The chain's right sides by depth, the query, and all lines that are off the chain."""
        chain, positions = self._program(example).chain(), jnp.arange(len(example.tokens))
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
        """The `answer`, the queried variable's `name`, and the `state`: every variable's value."""
        program = self._program(example)
        state = jax.vmap(program.value)(jnp.arange(self.variables))
        return {"answer": program.value(), "name": DIGITS + program.queried, "state": state}

    def _sample(self, key: PRNGKeyArray, held_out: bool) -> Example:
        shape = self.lines, self.variables, self.depth, self.constant_probability, self.reassign
        depth, skeleton, noise = Sampler(*shape).draw(key)
        queried = weighted_index(skeleton.depth == depth, noise[-1])
        left, root = skeleton.left, skeleton.root[queried]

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
            tokens=self._tokens(Program(left, right, queried)),
            answer=right[root],
            mask=skeleton.depth[queried] == depth,
            strata={"depth": depth, "answer_line": root + 1},
            heuristics={
                "line_1": right[0],
                "line_2": jnp.where(right[1] < DIGITS, right[1], ABSTAIN),
            },
        )

    def _tokens(self, program: Program) -> Int[Array, "length *part"]:
        left, right, queried = program
        rest = DIGITS + self.variables
        if self.tokens == "line":
            lefts = rest + jnp.append(left, self.variables)
            return jnp.stack([lefts, jnp.append(right, DIGITS + queried)], axis=1)
        equals, end, mark, colon = rest + jnp.arange(len(_MARKS))
        lines = jnp.stack(jnp.broadcast_arrays(DIGITS + left, equals, right, end), axis=1)
        return jnp.append(lines, jnp.array([mark, DIGITS + queried, colon]))

    def _program(self, example: Example) -> Program:
        tokens = example.tokens
        if self.tokens == "char":
            return Program(tokens[:-3:4] - DIGITS, tokens[2:-3:4], tokens[-2] - DIGITS)
        left, right = tokens.T
        return Program(left[:-1] - DIGITS - self.variables, right[:-1], right[-1] - DIGITS)
