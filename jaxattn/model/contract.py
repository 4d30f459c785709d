"""What the trainer and the probes need of a network, and a network joined to its weights."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model.activations import Edit, Tap
from jaxattn.model.kernels import Kernels
from jaxattn.positions import Relation
from jaxattn.settings import Component

Params = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    """What a task asks of a network. `token_shape` is (length,) or (length, parts)."""

    vocabulary_size: int
    output_size: int
    token_shape: tuple[int, ...]
    relation: Relation | None = None
    held_out_length: int = 0

    @property
    def lengths(self) -> tuple[int, int]:
        """Those of the training examples and of the evaluation examples."""
        return self.token_shape[0], self.held_out_length


class Architecture(Component):
    """The settings of a network."""

    default_name = "transformer"

    @abstractmethod
    def module(self, signature: Signature, kernels: Kernels) -> nn.Module:
        """A Linen module that maps `(tokens, scale, tap, last)` to (batch, position, output)."""

    def without_frozen(self, changes: Params) -> Params:
        """Gradients or updates, with zeros for the parameters that must stay as they are."""
        return changes


class Output(NamedTuple):
    logits: Float[Array, "*batch position output"]
    activations: dict[str, Array]


@dataclass(frozen=True, eq=False)
class Model:
    """A network with its weights. Call it on tokens or on examples."""

    architecture: Architecture
    signature: Signature
    params: Params
    edits: tuple[Edit, ...] = ()  # Applied in every call, before that call's own.
    dropout_key: PRNGKeyArray | None = None  # Training sets it.
    kernels: Kernels = field(default_factory=Kernels)

    @classmethod
    def init(cls, architecture: Architecture, signature: Signature, key: PRNGKeyArray) -> "Model":
        tokens, scale = jnp.zeros((1, *signature.token_shape), jnp.int32), jnp.ones(1, jnp.int32)
        variables = architecture.module(signature, Kernels()).init(key, tokens, scale, Tap(), None)
        return cls(architecture, signature, dict(variables["params"]))

    def with_params(self, params: Params) -> "Model":
        return replace(self, params=params)

    def with_edits(self, *edits: Edit) -> "Model":
        """A model that always makes these edits, so that any probe can measure it under them."""
        return replace(self, edits=(*self.edits, *_checked_edits(edits)))

    @property
    def module(self) -> nn.Module:
        """The Linen module, bound to the weights."""
        return self._bound(Kernels(self.kernels.precision))

    def _bound(self, kernels: Kernels) -> nn.Module:
        params = jax.tree.map(jnp.asarray, self.params)
        keys = {} if self.dropout_key is None else {"dropout": self.dropout_key}
        return self.architecture.module(self.signature, kernels).bind({"params": params}, rngs=keys)

    def __call__(
        self,
        inputs: Any,
        *,
        scale: Any = None,
        edits: Sequence[Edit] = (),
        last: int | None = None,
    ) -> Output:
        """Logits and named activations, for a batch or for one sequence.

        Args:
            inputs: Token indices, or an `Example`, which brings its own `scale`.
            edits: Changes to activations, applied in order.
            last: Compute the outputs of the last few positions only, which is faster. The final
                layer's query axis is then that short too.
        """
        if isinstance(inputs, Example):
            inputs, scale = inputs.tokens, inputs.scale if scale is None else scale
        tokens = self._checked(inputs)
        single = tokens.ndim == len(self.signature.token_shape)
        tokens = tokens[None] if single else tokens
        if last is not None and last not in range(1, tokens.shape[1] + 1):
            raise InputError(f"last must be from 1 to the length, {tokens.shape[1]}, not {last}.")
        if np.shape(scale) not in ((), (1,), (len(tokens),)):
            raise InputError(f"scale needs one number, or one for each of {len(tokens)} examples.")
        scale = None if scale is None else jnp.broadcast_to(jnp.asarray(scale), len(tokens))
        tap = Tap([*self.edits, *_checked_edits(edits)], tokens.shape[1])
        module = self._bound(self.kernels.suited_to(*tokens.shape[:2]))
        output = Output(module(tokens, scale, tap, last), tap.seen)
        tap.require_edits_applied()
        return jax.tree.map(lambda array: array[0], output) if single else output

    def _checked(self, inputs: Any) -> Array:
        try:
            tokens = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
        except ValueError:
            raise InputError(
                "The sequences of a batch must be equally long. Call the model on each in turn."
            ) from None
        _, *parts = self.signature.token_shape
        rank_fits = tokens.ndim - len(parts) in (1, 2) and tokens.size > 0
        parts_fit = list(tokens.shape[tokens.ndim - len(parts) :]) == parts
        if not (rank_fits and parts_fit and jnp.issubdtype(tokens.dtype, jnp.integer)):
            expected = ", ".join(["length", *map(str, parts)])
            raise InputError(
                f"Tokens must be integers of shape ({expected}) or (batch, {expected}), "
                f"not {tokens.dtype} of shape {tokens.shape}."
            )
        size = self.signature.vocabulary_size
        if not isinstance(tokens, jax.core.Tracer):
            values = np.asarray(tokens)
            if (outside := values[(values < 0) | (values >= size)]).size:
                raise InputError(f"Token {outside[0]} is outside the vocabulary, 0 to {size - 1}.")
        return jnp.asarray(tokens)


def _checked_edits(edits: Any) -> list[Edit]:
    listed: list[Any] = list(edits) if isinstance(edits, Iterable) else [None]
    if not all(isinstance(edit, Edit) for edit in listed):
        raise InputError("Give edits as in model(x, edits=[Edit(...)]) or with_edits(Edit(...)).")
    return listed
