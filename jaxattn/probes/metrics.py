"""The quantity whose change an intervention measures."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes.behaviour import gives_answer
from jaxattn.probes.counterfactuals import SelectiveProbe
from jaxattn.tasks import Task
from jaxattn.tasks.losses import example_losses

Logits = Float[Array, "batch answer output"]


class MetricProbe(SelectiveProbe):
    """A probe that intervenes in a model, and measures how a metric of its answers changes.

    Attributes:
        metric: The quantity whose change is measured. `logit_difference` is the new answer's logit
            minus the original answer's, and `loss` and `accuracy` are those on the original answer.
    """

    metric: Literal["logit_difference", "loss", "accuracy"]

    def per_example(
        self, task: Task, logits: Logits, examples: Example, targets: Example
    ) -> Float[Array, " batch"]:
        """Compute the metric for each example. Override this to measure a metric of your own.

        Args:
            task: The task from which the examples come.
            logits: The model's outputs at the answer positions, with or without an intervention.
            examples: The original examples.
            targets: Their counterfactuals when patching, and the examples themselves when ablating.

        Returns:
            One number for each example. A cell's effect is the mean change in it.
        """
        if self.metric == "loss":
            return example_losses(task, logits, examples)
        if self.metric == "accuracy":
            return gives_answer(task, logits, examples.answer, examples).astype(jnp.float32)
        if examples.answer.dtype.kind == "f":
            raise InputError(f"Task {task.name} has no classes to compare. Set metric=loss.")
        new = jax.nn.one_hot(targets.answer, logits.shape[-1])
        old = jax.nn.one_hot(examples.answer, logits.shape[-1])
        is_counted = jnp.asarray(targets.mask)[..., None]
        return jnp.sum(logits * (new - old) * is_counted, axis=(1, 2))

    def _metric(self, task: Task, logits: Logits, examples: Example, targets: Example) -> Array:
        values = self.per_example(task, logits, examples, targets)
        if jnp.shape(values) != (len(examples),):
            raise InputError(
                f"Probe {self.name}: per_example must give one value for each of {len(examples)} "
                f"examples, not the shape {jnp.shape(values)}."
            )
        return values
