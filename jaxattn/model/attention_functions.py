"""The step from attention logits to weights: its contract, and the built-in functions."""

from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxattn.model.forward import current_pass
from jaxattn.model.kernels import Kernels
from jaxattn.settings import Component, Traced

Logits = Float[Array, "*axes key"]
Visible = Bool[Array, "*#axes key"]


class AttentionFunction(Component):
    """How a query's logits become its weights on the keys. Choose one with `model.attention`.

    A subclass defines `weights`. Scores, patching, edges and steering all go through it.

    Example:
        >>> import jax, jax.numpy as jnp, jaxattn
        >>> class ReLU(jaxattn.AttentionFunction):
        ...     def weights(self, logits, visible):
        ...         return jax.nn.relu(logits) / visible.sum(axis=-1, keepdims=True)
        >>> ReLU()(jnp.array([4.0, -1.0, 9.0]), jnp.array([True, True, False])).tolist()
        [2.0, 0.0, 0.0]
    """

    default_name = "softmax"

    is_distribution: ClassVar[bool] = False
    """Whether a query's weights are never negative and sum to 1. Only then have they an entropy."""

    @abstractmethod
    def weights(self, logits: Logits, visible: Visible) -> Logits:
        """Turn each query's logits into weights. This runs under `jit`, `vmap` and `grad`.

        Args:
            logits: The last axis is over keys. A key that the query does not see has the logit 0.
            visible: Which keys the query sees. It has the same shape.

        Returns:
            A weight for each key. Those of the keys that the query does not see are set to 0.
        """

    def __call__(self, logits: Logits, visible: Visible) -> Logits:
        """Return the `weights`, on which no key that is not `visible` has any bearing."""
        visible = jnp.broadcast_to(visible, logits.shape)
        return jnp.where(visible, self.weights(jnp.where(visible, logits, 0), visible), 0)


class Softmax(AttentionFunction):
    """The softmax over the keys that a query sees."""

    name = "softmax"
    is_distribution = True

    def weights(self, logits: Logits, visible: Visible) -> Logits:
        return masked_softmax(logits, visible, current_pass().kernels)

    def __call__(self, logits: Logits, visible: Visible) -> Logits:
        if type(self) is Softmax:  # It masks for itself.
            return self.weights(logits, visible)
        return super().__call__(logits, visible)


class Linear(AttentionFunction):
    """Each logit is itself the weight, so weights may be negative."""

    name = "linear"

    def weights(self, logits: Logits, visible: Visible) -> Logits:
        return logits


class Sigmoid(AttentionFunction):
    """Each key's weight is the sigmoid of its logit, whatever the other keys get.

    Attributes:
        bias: It is added to every logit. Minus the log of the length makes the first weights sum
            to about 1.
    """

    name = "sigmoid"
    bias: Traced[float] = 0.0

    def weights(self, logits: Logits, visible: Visible) -> Logits:
        return jax.nn.sigmoid(logits + self.bias)


def masked_softmax(logits: Logits, visible: Visible, kernels: Kernels) -> Logits:
    """Take the softmax over the `visible` keys. A query that sees none attends to nothing."""
    masked = jnp.where(visible, logits, jnp.finfo(logits.dtype).min)
    return kernels.softmax(masked) * visible
