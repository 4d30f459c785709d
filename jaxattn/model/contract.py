"""The contract that every architecture keeps."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxattn.positions import Geometry, Relation
from jaxattn.settings import Component

Params = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    """What a task asks of a network: the sizes of its inputs and outputs.

    Attributes:
        vocabulary_size: The number of input tokens.
        output_size: The number of logits at each position.
        token_shape: The shape of one training example's tokens: (length,), or (length, parts)
            where a position's embedding is the sum of several.
        relation: The task's relation between positions, which the encoding `ipe` reads.
        held_out_length: The length of the evaluation examples, which may be longer.
        padding_token: The token that pads shorter examples, which an encoder does not attend to.
    """

    vocabulary_size: int
    output_size: int
    token_shape: tuple[int, ...]
    relation: Relation | None = None
    held_out_length: int = 0
    padding_token: int | None = None

    @property
    def lengths(self) -> tuple[int, int]:
        """The lengths of a training example and of an evaluation example."""
        return self.token_shape[0], self.held_out_length

    def is_padding(
        self, tokens: Int[Array | np.ndarray, "batch length *part"]
    ) -> Bool[Array, "batch length"]:
        """Return which positions of a batch of `tokens` are padding."""
        parts = jnp.reshape(tokens, (*tokens.shape[:2], -1))
        return jnp.all(parts == (-1 if self.padding_token is None else self.padding_token), axis=-1)

    def geometry(
        self, width: int, heads: int, query_key_width: int | None = None, causal: bool = True
    ) -> Geometry:
        """Return the `Geometry` of an `Attention` for this task.

        Args:
            width: The width of the vectors that it reads and writes.
            heads: The number of heads.
            query_key_width: The width of each head's queries and keys; by default `width / heads`.
            causal: Whether a query sees only the positions up to its own.
        """
        return Geometry(
            width=width,
            heads=heads,
            query_key_width=query_key_width or width // heads,
            length=self.token_shape[0],
            relation=self.relation,
            held_out_length=self.held_out_length,
            causal=causal,
        )


class Architecture(Component):
    """The settings of a network, and the Linen module that they describe.

    A subclass gets sweeps, stored steps, replay, forks and the report. If its module is built with
    `jaxattn.Attention`, it gets head scores and patching too. `check_architecture` tests it.

    Example:
        >>> import flax.linen as nn, jaxattn
        >>> class Bigram(jaxattn.Architecture):
        ...     def module(self, signature):
        ...         return nn.Embed(signature.vocabulary_size, signature.output_size)
        >>> jaxattn.check_architecture(Bigram(), jaxattn.tasks.Index(length=4))
    """

    default_name = "transformer"

    @abstractmethod
    def module(self, signature: Signature) -> nn.Module:
        """Return the network as a Linen module, whose only variables are float32 parameters.

        Args:
            signature: The sizes of the task's inputs and outputs.

        Returns:
            A module that maps tokens of shape (batch, length) to logits of shape (batch, length,
            output), or (batch, output) for the last position alone. Its `__call__` is also given
            each of these keywords that it names: `train`, which is true in training, when there is
            a `dropout` key too; `scale`, the examples' sizes; and `last`, the number of final
            positions whose logits are needed, or None for all.
        """

    def keeps_positions(self, layer: int) -> bool:
        """Return whether the position embedding is still part of the input of layer `layer`.

        It is, if a residual stream carries it there. Head scores then leave it in place.
        """
        return True
