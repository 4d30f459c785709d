"""The multi-hop Number and Letter tasks of Urrutia et al. (2605.31558)."""

import string
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import pydantic
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from pydantic import Field

from jaxattn.examples import ABSTAIN, Example
from jaxattn.tasks.contract import Task
from jaxattn.tasks.sampling import permutation, uniform_index


class _MultiHop(Task):
    """A task of targets, pointers and a query, from which a chain leads back to one target.

    Attributes:
        targets: The number of target tokens, which come first. One of them is the answer.
        pointers: The number of pointer tokens between the targets and the query, which must be at
            least `hops` - 1.
        hops: The number of hops in the longest chain from the query to a target. All counts from 1
            up to it are equally likely.
        extra_tokens: The number of further targets that are put in front, to evaluate at greater
            lengths. They are never the answer.
    """

    targets: int = Field(default=8, ge=1, le=1024)
    pointers: int = Field(default=8, ge=1, le=1024)
    hops: int = Field(default=4, ge=1)
    extra_tokens: int = Field(default=0, ge=0, le=16_384)

    @pydantic.model_validator(mode="after")
    def _chain_fits(self) -> "_MultiHop":
        if self.hops - 1 > self.pointers:
            raise ValueError(f"{self.hops} hops need at least {self.hops - 1} pointers.")
        return self

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The one stratum, `hops`: the length of the example's chain."""
        return {"hops": range(1, self.hops + 1)}

    @property
    def descriptions(self) -> dict[str, str]:
        """Plain words for its roles, and for Letter's shortcut."""
        hops = {f"hop_{hop}": f"where hop {hop} leads" for hop in range(1, self.hops + 1)}
        return hops | {"unique_letter": "picking a target whose letter is unique"}

    @property
    def harder_settings(self) -> dict[str, dict[str, Any]]:
        """Inputs with 30 more tokens."""
        return {"inputs with 30 more tokens": {"extra_tokens": self.extra_tokens + 30}}

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Name the positions of an example by their place on its chain.

        Args:
            example: One example, without a batch axis.

        Returns:
            A mask over the positions for each role. `query` is the last. `hop_1`, `hop_2`, ... are
            where that many hops lead, and the last of them is also the `target`.
        """
        tokens = jnp.asarray(example.tokens)
        positions = jnp.arange(len(example.tokens))
        roles = super().roles(example)
        first_pointer = len(tokens) - self.pointers - 1
        reached = positions[-1]
        for hop in range(1, self.hops + 1):
            is_pointer = reached >= first_pointer
            reached = jnp.where(is_pointer, self._follow(tokens, reached), reached)
            roles[f"hop_{hop}"] = (positions == reached) & is_pointer
        roles["target"] = positions == reached
        return roles

    @abstractmethod
    def _follow(
        self, tokens: Int[Array, "length *part"], pointer: Int[Array, ""]
    ) -> Int[Array, ""]:
        """Return the position to which the token at the position `pointer` leads."""

    @property
    def _slots(self) -> Int[Array, " length"]:
        """Each token's slot. Those of the extra targets are negative."""
        return jnp.arange(-self.extra_tokens, self.targets + self.pointers + 1)

    def _chain(
        self, noise: Float[Array, " length"]
    ) -> tuple[Int[Array, ""], Int[Array, " length"]]:
        """Draw the hop count, and each token's hops from the query, which is -1 off the chain."""
        hops = 1 + uniform_index(self.hops, noise[0])
        target = uniform_index(self.targets, noise[1])
        is_visited = permutation(noise[-self.pointers :]) < hops - 1
        is_answer = (self._slots == target)[: self.extra_tokens + self.targets]
        on_chain = jnp.concatenate([is_answer, is_visited, jnp.array([True])])
        later_on_chain = jnp.cumsum(on_chain[::-1])[::-1] - 1
        return hops, jnp.where(on_chain, later_on_chain, -1)


class Number(_MultiHop):
    """Follow pointers that say how many places to go back, and answer with the letter reached.

    The targets are letters. The pointers and the query are numbers. For example, `L5 L9 2 1` has
    the answer `L5` after two hops: the query leads one place back, and that pointer two more.
    Positional heads solve it, as `jaxattn.theory.solve_number` shows. The task is after Urrutia et
    al. (arXiv 2605.31558).

    Attributes:
        letters: The number of different letters, which are the possible answers.
    """

    name = "number"
    letters: int = Field(default=120, ge=2, le=4096)

    @property
    def outputs(self) -> Sequence[str]:
        """The letters `L0`, `L1`, ..."""
        return [f"L{letter}" for letter in range(self.letters)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The letters, then the offsets `1`, `2`, ..."""
        offsets = [str(offset) for offset in range(1, self.targets + self.pointers + 1)]
        return [*self.outputs, *offsets]

    def sample(self, key: PRNGKeyArray) -> Example:
        slots = self._slots
        noise = jax.random.uniform(key, (2, len(slots)))
        hops, chain_step = self._chain(noise[0])

        is_at_step = chain_step[None] == jnp.arange(self.hops + 2)[:, None]
        slot_by_step = jnp.sum(is_at_step * slots[None], axis=1)
        chain_offsets = slots - slot_by_step[chain_step + 1]
        random_offsets = 1 + uniform_index(jnp.maximum(slots, 1), noise[1])
        offsets = jnp.where(chain_step >= 0, chain_offsets, random_offsets)

        is_target = slots < self.targets
        letters = uniform_index(self.letters, noise[1])
        tokens = jnp.where(is_target, letters, self.letters + offsets - 1)
        answer = jnp.sum(tokens * (chain_step == hops))
        return Example(tokens=tokens, answer=answer, strata={"hops": hops})

    def _follow(
        self, tokens: Int[Array, "length *part"], pointer: Int[Array, ""]
    ) -> Int[Array, ""]:
        offset = tokens[pointer] - self.letters + 1
        return pointer - offset


class Letter(_MultiHop):
    """Follow pointers that name the letter to go to, and answer with the target reached.

    A target is a pair (letter, integer). A pointer or the query is a pair (letter, letter), and
    leads to the one token whose left letter is its right letter. For example, `a,3 b,5 c,>a d,>c`
    has the answer `a,3` after two hops. Symbolic heads solve it, as `jaxattn.theory.solve_letter`
    shows.

    No other target has the answer's letter, so picking a target with a unique letter is a shortcut.
    It is tracked as the heuristic `unique_letter`. The task is after Urrutia et al. (arXiv
    2605.31558).

    Attributes:
        letters: The number of different letters, which must exceed `hops` and be at most 26.
        integers: The number of different integers that a target can hold.
        decoys: How many other targets have a letter that no other target has. With `extra_tokens`
            and no decoys, the shortcut is always right.
        tokens: With `parts`, a token's embedding is the sum of those of its two parts. With
            `atomic`, each pair has an embedding of its own, as in the paper.
    """

    name = "letter"
    letters: int = Field(default=8, ge=2, le=26)
    integers: int = Field(default=8, ge=1, le=1024)
    decoys: int = Field(default=0, ge=0)
    tokens: Literal["parts", "atomic"] = "parts"

    @pydantic.model_validator(mode="after")
    def _letters_are_left_over(self) -> "Letter":
        taken = self.hops + self.decoys
        if self.letters <= taken:
            decoys = f" and {self.decoys} decoys" if self.decoys else ""
            raise ValueError(f"{self.hops} hops{decoys} need at least {taken + 1} letters.")
        if self.decoys >= self.targets:
            raise ValueError(f"{self.decoys} decoys need at least {self.decoys + 1} targets.")
        return self

    @property
    def outputs(self) -> Sequence[str]:
        """Every possible target, from `a,0` on."""
        letters = string.ascii_lowercase[: self.letters]
        return [f"{letter},{integer}" for letter in letters for integer in range(self.integers)]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The left letters `a`, ..., the right letters `>a`, ... and the integers, or all pairs."""
        letters = string.ascii_lowercase[: self.letters]
        right_letters = [f">{letter}" for letter in letters]
        integers = [str(integer) for integer in range(self.integers)]
        rights = [*right_letters, *integers]
        if self.tokens == "atomic":
            return [f"{left},{right}" for left in letters for right in rights]
        return [*letters, *rights]

    def sample(self, key: PRNGKeyArray) -> Example:
        slots = self._slots
        noise = jax.random.uniform(key, (4, max(len(slots), self.letters)))
        letter_order = permutation(noise[3, : self.letters])
        noise = noise[:, : len(slots)]
        hops, chain_step = self._chain(noise[0])
        # The first `hops` shuffled letters make the chain. Everything else comes from the rest.
        off_chain = hops + uniform_index(self.letters - hops, noise[1:3])
        others = off_chain[0]
        if self.decoys:
            others = self._with_decoys(others, hops, chain_step, jax.random.fold_in(key, 1))
        left = letter_order[jnp.where(chain_step >= 1, chain_step - 1, others)]
        right_letter = letter_order[jnp.where(chain_step >= 0, chain_step, off_chain[1])]
        integer = uniform_index(self.integers, noise[2])
        is_target = slots < self.targets
        right = jnp.where(is_target, self.letters + integer, right_letter)

        as_answer = left * self.integers + integer
        has_letter = left[None] == jnp.arange(self.letters)[:, None]
        targets_by_letter = jnp.sum(has_letter & is_target[None], axis=1)
        is_unique = is_target & (targets_by_letter[left] == 1)
        guess = jnp.where(is_unique.any(), as_answer[jnp.argmax(is_unique)], ABSTAIN)
        return Example(
            tokens=self._to_tokens(left, right),
            answer=jnp.sum(as_answer * (chain_step == hops)),
            strata={"hops": hops},
            heuristics={"unique_letter": guess},
        )

    @property
    def harder_settings(self) -> dict[str, dict[str, Any]]:
        """Inputs with 30 more tokens, and a decoy, without which the shortcut would solve all."""
        decoys = {"decoys": max(1, self.decoys)}
        return {name: longer | decoys for name, longer in super().harder_settings.items()}

    def _to_tokens(
        self, left: Int[Array, " length"], right: Int[Array, " length"]
    ) -> Int[Array, "length *part"]:
        if self.tokens == "atomic":
            return left * (self.letters + self.integers) + right
        return jnp.stack([left, self.letters + right], axis=1)

    def _to_pairs(self, tokens: Int[Array, "..."]) -> tuple[Int[Array, "..."], Int[Array, "..."]]:
        """Each token's left letter, and its right part: a letter, or `letters` plus an integer."""
        if self.tokens == "atomic":
            return jnp.divmod(tokens, self.letters + self.integers)
        return tokens[..., 0], tokens[..., 1] - self.letters

    def _with_decoys(
        self,
        others: Int[Array, " length"],
        hops: Int[Array, ""],
        chain_step: Int[Array, " length"],
        key: PRNGKeyArray,
    ) -> Int[Array, " length"]:
        """Give the last few letters to one target each, among those that could be the answer."""
        slots = self._slots
        first_decoy_letter = self.letters - self.decoys
        noise = jax.random.uniform(key, (2, len(slots)))
        is_target = slots < self.targets
        is_eligible = is_target & (slots >= 0) & (chain_step < 0)
        rank = jnp.argsort(jnp.argsort(noise[0] + ~is_eligible))  # The eligible come first.
        shared_letters = hops + uniform_index(first_decoy_letter - hops, noise[1])
        without_decoys = jnp.where(is_target, shared_letters, others)
        return jnp.where(rank < self.decoys, first_decoy_letter + rank, without_decoys)

    def _follow(
        self, tokens: Int[Array, "length *part"], pointer: Int[Array, ""]
    ) -> Int[Array, ""]:
        left, right = self._to_pairs(tokens)
        return jnp.argmax(left == right[pointer])
