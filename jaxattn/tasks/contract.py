"""The contract that every task keeps."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from jaxattn.errors import InputError, suggest
from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.settings import Component


class Task(Component):
    """A distribution of examples. Define `vocabulary` and `sample`; the rest has defaults.

    A task's settings are never traced, so they may set shapes and steer Python code.
    """

    @property
    @abstractmethod
    def vocabulary(self) -> Sequence[str]:
        """The text of each input token."""

    @abstractmethod
    def sample(self, key: PRNGKeyArray) -> Example:
        """One training example: a pure JAX function of `key`, always of the same shape."""

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        """One evaluation example. Override it to keep the two sets apart by construction."""
        return self.sample(key)

    @property
    def outputs(self) -> Sequence[str]:
        """The text of each class that the model can answer with."""
        return self.vocabulary

    @property
    def chance(self) -> float | None:
        """The accuracy of guessing. By default, of guessing each answer position from `outputs`."""
        return None

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The values of each of `Example.strata`. Accuracy is recorded for each value."""
        return {}

    @property
    def relation(self) -> Relation | None:
        """The positional relation function that IPE uses."""
        return None

    def operands(self, scale: int) -> dict[int, dict[str, list[int]]]:
        """For each query that answers at this scale, the positions that play each role.

        `check_relation` compares a relation function with them.
        """
        raise InputError(f"Task {self.name} has no `operands` to check a relation against.")

    def loss(
        self, logits: Float[Array, "batch answer output"], answer: Shaped[Array, "batch answer"]
    ) -> Float[Array, "batch answer"]:
        """The loss at each answer position."""
        return optax.softmax_cross_entropy_with_integer_labels(logits, answer)

    def matches(
        self, logits: Float[Array, "batch answer output"], answer: Shaped[Array, "batch answer"]
    ) -> Bool[Array, "batch answer"]:
        """Whether the model gives `answer` at each answer position."""
        return logits.argmax(axis=-1) == answer

    def describe(self, example: Example) -> str:
        """One example, held in NumPy arrays, as a line of text."""
        vocabulary, outputs = self.vocabulary, self.outputs
        words = [",".join(vocabulary[p] for p in np.atleast_1d(parts)) for parts in example.tokens]
        answer = example.answer[example.mask]
        shown = [outputs[a] if answer.dtype.kind in "iu" else f"{a:.4g}" for a in answer]
        return f"{' '.join(words)} -> {' '.join(shown)}"

    def parse(self, text: str) -> Example:
        """One typed input, as `describe` writes it. Its answer is `ABSTAIN` if that is unknown."""
        numbers = {word: number for number, word in enumerate(self.vocabulary)}
        words = text.partition("->")[0].split()
        parts = [[word] if word in numbers else word.split(",") for word in words]
        for part in itertools.chain(*parts):
            if part not in numbers:
                raise InputError(
                    f"Task {self.name} has no token '{part}'. {suggest(part, numbers)}"
                )
        if len(set(map(len, parts))) != 1:
            raise InputError("Type tokens with spaces between them, as in the run's examples.")
        tokens = jnp.array([[numbers[part] for part in word] for word in parts])
        return Example(tokens[:, 0] if tokens.shape[1] == 1 else tokens, jnp.array([ABSTAIN]))

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Changed copies of one example, for patching to draw on. The first is the default.

        A copy's `answer` is where the change should lead, and its `mask` is false if the change
        cannot be made. Every task also has `other_example`.
        """
        return {}

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Named sets of one example's positions, which line up patches across examples."""
        return {"query": jnp.arange(len(example.tokens)) == example[None].query_positions()[0]}

    def concepts(self, example: Example) -> dict[str, Int[Array, "*slot"]]:
        """Labels of one example for linear probes: tokens, outputs, or `ABSTAIN`."""
        from_end = example[None].query_positions()[0] - len(example.tokens)
        return {"answer": jnp.asarray(example.answer)[from_end]}

    def batch(self, key: PRNGKeyArray, size: int, *, held_out: bool = False) -> Example:
        """`size` independent examples, each with an answer axis and a mask."""
        sample = self.sample_held_out if held_out else self.sample
        try:
            return jax.vmap(lambda key: with_answer_axis(sample(key)))(jax.random.split(key, size))
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"Task {self.name}: sample must work under jax.jit and jax.vmap. Use jnp.where in "
                f"place of `if`, and jax.numpy in place of NumPy. {str(error).splitlines()[0]}"
            ) from error


def with_answer_axis(example: object) -> Example:
    """One example with an answer axis and a mask."""
    if not isinstance(example, Example):
        raise InputError(f"A task must sample a jaxattn.Example, not {type(example).__name__}.")
    answer = jnp.atleast_1d(example.answer)
    mask = True if example.mask is None else example.mask
    return replace(
        example,
        answer=answer,
        mask=jnp.broadcast_to(mask, answer.shape).astype(bool),
        heuristics={
            name: jnp.broadcast_to(guess, answer.shape)
            for name, guess in example.heuristics.items()
        },
    )
