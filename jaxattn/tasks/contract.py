"""The contract that every task keeps."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from jaxattn.errors import InputError, suggest
from jaxattn.examples import ABSTAIN, Example
from jaxattn.positions import Relation
from jaxattn.settings import Component

_MOST_COUNTED = 64


class Task(Component):
    """A distribution of examples to train and evaluate on. Subclass it to make your own.

    Define `vocabulary` and `sample`. Everything else has a default. The annotated fields of the
    subclass are its settings, which can be overridden and swept. They are never traced, so they may
    set shapes and steer Python code. `check_task` tells you whether a subclass is sound.

    Example:
        >>> import jax
        >>> from jaxattn import Example, Task
        >>> class Largest(Task):
        ...     length: int = 4
        ...
        ...     @property
        ...     def vocabulary(self):
        ...         return list("0123456789")
        ...
        ...     def sample(self, key):
        ...         digits = jax.random.randint(key, (self.length,), 0, 10)
        ...         return Example(tokens=digits, answer=digits.max())
        >>> batch = Largest(length=6).batch(jax.random.key(0), 32)
        >>> batch.tokens.shape, batch.answer.shape
        ((32, 6), (32, 1))
    """

    ideal_strategy: ClassVar[str | None] = None
    """The one among `strategies` that solves the task. Phases are then judged by its weight."""

    @property
    @abstractmethod
    def vocabulary(self) -> Sequence[str]:
        """The text of each input token. A token is an index into this sequence."""

    @abstractmethod
    def sample(self, key: PRNGKeyArray) -> Example:
        """Draw one training example.

        It runs under `jax.jit` and `jax.vmap`, so it must always give arrays of the same shapes.

        Args:
            key: A JAX random key, which must be the only source of randomness.

        Returns:
            One example, without a batch axis.
        """

    def sample_held_out(self, key: PRNGKeyArray) -> Example:
        """Draw one evaluation example.

        By default this is `sample`, so the training and evaluation examples of a small task may
        overlap. Override it to keep them apart, or to evaluate on longer examples.

        Args:
            key: A JAX random key, which must be the only source of randomness.

        Returns:
            One example, without a batch axis, and with a value for each of `strata`.
        """
        return self.sample(key)

    @property
    def outputs(self) -> Sequence[str]:
        """The text of each class that the model can answer with. By default, the vocabulary."""
        return self.vocabulary

    @property
    def answer_count(self) -> int:
        """How many of the `outputs` can be an answer. By default, all."""
        return len(self.outputs)

    @property
    def chance(self) -> float | None:
        """The accuracy of guessing, against which the `chance` phase is judged.

        None, the default, stands for a uniform guess among `outputs` at each answer position.
        """
        return None

    @property
    def strata(self) -> dict[str, Sequence[int]]:
        """The values that each of `Example.strata` can take, as in `{"depth": [1, 2, 3]}`.

        A stratum is a property by which examples are grouped. The accuracy on each group is
        recorded as `accuracy_by_<stratum>`.
        """
        return {}

    @property
    def difficulty_stratum(self) -> str | None:
        """The stratum that says how hard an example is. Its worst level decides the phases.

        By default it is the first of `depth`, `hops` and `scale` that the task has. With None, all
        examples are pooled.
        """
        return next((name for name in ("depth", "hops", "scale") if name in self.strata), None)

    @property
    def trained_levels(self) -> Sequence[int] | None:
        """The levels of `difficulty_stratum` that training draws, if evaluation has others too."""
        return None

    def strategies(self, example: Example) -> dict[str, Float[Array, "answer output"]]:
        """Give the ways in which a model might answer, where the answers are partly random.

        Training then records which mixture of them the model is, and names its phases by them. A
        task that asks for every next token, among up to 64, has two by default. Each goes by the
        counts so far in the example, with one added: `unigram` by those of all tokens, and `bigram`
        by those of what followed the present token.

        Args:
            example: One example, without a batch axis.

        Returns:
            For each strategy, the probability of each output at each answer position.
        """
        size = len(self.vocabulary)
        has_next_tokens = example.answer.shape == example.tokens.shape
        if not has_next_tokens or size > _MOST_COUNTED or [*self.outputs] != [*self.vocabulary]:
            return {}
        tokens = jax.nn.one_hot(example.tokens, size)
        is_same = example.tokens[:, None] == example.tokens[None, :-1]
        followed = jnp.tril(is_same, k=-1).astype(tokens.dtype) @ tokens[1:]
        counts = {"unigram": 1 + jnp.cumsum(tokens, axis=0), "bigram": 1 + followed}
        return {name: count / count.sum(axis=1, keepdims=True) for name, count in counts.items()}

    @property
    def descriptions(self) -> dict[str, str]:
        """Plain words for the names of its heuristics, strategies and roles, which `explain` uses.

        A shortcut reads like `answering with the first digit`, and a role like `the first digit`.
        """
        return {}

    @property
    def harder_settings(self) -> dict[str, dict[str, Any]]:
        """Changes to its settings under which `explain` tries a trained model, by description.

        An example is `{"programs of 16 lines": {"lines": 16}}`. By default there are none.
        """
        return {}

    @property
    def phase_metric(self) -> str | None:
        """The recorded result that decides the phases, unless `phases.metric` names another.

        None, the default, stands for `accuracy`, or for `token_accuracy` if the examples ask for
        the next token at every position.
        """
        return None

    @property
    def padding_token(self) -> int | None:
        """The token that pads shorter examples, if one does. An encoder does not attend to it."""
        return None

    def baseline_results(self, examples: Example) -> dict[str, dict[str, float]]:
        """Say what simple models get, to be shown beside the trained ones.

        Args:
            examples: The evaluation set, held in NumPy arrays.

        Returns:
            For each result, each baseline's figure, as in `{"loss": {"bigram": 2.5}}`.
        """
        return {}

    @property
    def relation(self) -> Relation | None:
        """The label of each pair of positions that the `IPE` encoding uses, if the task has one."""
        return None

    def operands(self, scale: int) -> dict[int, dict[str, list[int]]]:
        """Say which positions each answer is computed from.

        Only `jaxattn.theory.check_relation` needs this, to compare a relation function with it.

        Args:
            scale: The size of the instance, such as its number of digits.

        Returns:
            `{query: {role: positions}}`: for each position that gives an answer, the positions that
            it must read, under the name of the role that they play.

        Raises:
            InputError: If the task does not define its operands.
        """
        raise InputError(f"Task {self.name} has no `operands` to check a relation against.")

    def loss(
        self, logits: Float[Array, "batch answer output"], answer: Shaped[Array, "batch answer"]
    ) -> Float[Array, "batch answer"]:
        """Compute the loss at each answer position. By default it is the cross-entropy.

        Args:
            logits: The model's outputs at the answer positions.
            answer: The right answers.

        Returns:
            A loss for each position, shaped like `answer`. The caller applies the examples' mask.
        """
        return optax.softmax_cross_entropy_with_integer_labels(logits, answer)

    def matches(
        self, logits: Float[Array, "batch answer output"], answer: Shaped[Array, "batch answer"]
    ) -> Bool[Array, "batch answer"]:
        """Decide whether the model gives an answer. By default, its top logit must be that class.

        Args:
            logits: The model's outputs at the answer positions.
            answer: The answers to compare with, which may be the right ones or those of a shortcut.

        Returns:
            A boolean for each position, shaped like `answer`.
        """
        return logits.argmax(axis=-1) == answer

    def describe(self, example: Example) -> str:
        """Write one example as a line of text.

        Args:
            example: One row of a batch, held in NumPy arrays, as `jax.device_get(batch)[0]` is.

        Returns:
            The tokens, then `->`, then the answers that count.
        """
        vocabulary = self.vocabulary
        outputs = self.outputs
        words = [",".join(vocabulary[p] for p in np.atleast_1d(parts)) for parts in example.tokens]
        answer = example.answer[example.mask]
        answer_words = [outputs[a] if answer.dtype.kind in "iu" else f"{a:.4g}" for a in answer]
        return f"{' '.join(words)} -> {' '.join(answer_words)}"

    def describe_answer(self, outputs: Sequence[int]) -> str:
        """Write what a model has answered as text. By default, with a space between `outputs`."""
        return " ".join(self.outputs[output] for output in outputs)

    @property
    def end_output(self) -> int | None:
        """The output with which a model ends an answer, if the task has one."""
        return None

    def answer_length(self, typed: Example) -> int | None:
        """Return the most outputs that a model may write after a `typed` input from `parse`.

        None, the default, stands for as many as the evaluation examples have from there on.
        """
        return None

    def parse(self, text: str) -> Example:
        """Read one input from text, in the form that `describe` writes. `jaxattn ask` uses it.

        Args:
            text: By default, tokens with spaces between them, and commas between the parts of one
                token. Anything from `->` on is ignored.

        Returns:
            One example. Its answer is `ABSTAIN`, unless the task can work the answer out.

        Raises:
            InputError: If the text is not an input of this task.
        """
        token_ids = {word: number for number, word in enumerate(self.vocabulary)}
        words = text.partition("->")[0].split()
        parts = [[word] if word in token_ids else word.split(",") for word in words]
        for part in itertools.chain(*parts):
            if part not in token_ids:
                raise InputError(
                    f"Task {self.name} has no token '{part}'. {suggest(part, token_ids)}"
                )
        if len(set(map(len, parts))) != 1:
            raise InputError("Type tokens with spaces between them, as in the run's examples.")
        tokens = jnp.array([[token_ids[part] for part in word] for word in parts])
        return Example(tokens[:, 0] if tokens.shape[1] == 1 else tokens, jnp.array([ABSTAIN]))

    def counterfactuals(self, example: Example, key: PRNGKeyArray) -> dict[str, Example]:
        """Make changed copies of one example, from which activation patching takes its values.

        Besides these, every task has the counterfactual `other_example`, which is the next example
        of the same length.

        Args:
            example: One example, without a batch axis.
            key: A JAX random key with which to choose the changes.

        Returns:
            The copies by name, each as long as the original. Probes use the first unless told
            otherwise. A copy's `answer` is where the change should lead, and its `mask` is false if
            the change cannot be made to this example.
        """
        return {}

    def roles(self, example: Example) -> dict[str, Bool[Array, " length"]]:
        """Name sets of positions by the part that they play in one example.

        An intervention can then address the same part of every example, wherever it lies.

        Args:
            example: One example, without a batch axis.

        Returns:
            A boolean mask over the positions for each role. By default the only role is `query`,
            the position of the last answer that counts.
        """
        return {"query": jnp.arange(len(example.tokens)) == example[None].query_positions()[0]}

    def concepts(self, example: Example) -> dict[str, Int[Array, "*slot"]]:
        """Give the labels of one example that linear probes can try to read from activations.

        Args:
            example: One example, without a batch axis.

        Returns:
            A scalar or a vector of integers for each concept. Each integer is a token, an output,
            or `ABSTAIN` for no label. By default the only concept is `answer`, the last answer that
            counts.
        """
        from_end = example[None].query_positions()[0] - len(example.tokens)
        return {"answer": jnp.asarray(example.answer)[from_end]}

    def has_tokens_of(self, other: "Task") -> bool:
        """Return whether each token and output means here what it does in the `other` task."""
        is_same_input = list(self.vocabulary) == list(other.vocabulary)
        return is_same_input and list(self.outputs) == list(other.outputs)

    def batch(self, key: PRNGKeyArray, size: int, *, held_out: bool = False) -> Example:
        """Draw a batch of independent examples, in the form that models and probes take.

        Args:
            key: A JAX random key. The same key always gives the same batch.
            size: The number of examples.
            held_out: Whether to draw from `sample_held_out` in place of `sample`.

        Returns:
            The batch. Its `answer`, `mask` and heuristics have the shape (size, answer positions),
            even if `sample` gives a scalar answer and no mask.

        Raises:
            InputError: If the sampler does not work under `jax.vmap`, or returns no `Example`.
        """
        sample = self.sample_held_out if held_out else self.sample
        try:
            return jax.vmap(lambda key: with_answer_axis(sample(key)))(jax.random.split(key, size))
        except jax.errors.JAXTypeError as error:
            raise InputError(
                f"Task {self.name}: sample must work under jax.jit and jax.vmap. Use jnp.where in "
                f"place of `if`, and jax.numpy in place of NumPy. {str(error).splitlines()[0]}"
            ) from error


def with_answer_axis(example: object) -> Example:
    """Give one example's answer, mask and heuristics a common shape with one axis."""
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
