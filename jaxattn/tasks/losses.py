"""The loss of whole examples, which training minimises and probes report."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.examples import Example
from jaxattn.tasks.checks import per_answer
from jaxattn.tasks.contract import Task


def example_losses(
    task: Task, logits: Float[Array, "batch answer output"], examples: Example
) -> Float[Array, " batch"]:
    """Return each example's mean loss over the answer positions that count."""
    mask = jnp.asarray(examples.mask)
    losses = jnp.where(mask, per_answer(task.loss, logits, examples.answer), 0)
    return losses.sum(axis=1) / jnp.maximum(mask.sum(axis=1), 1)
