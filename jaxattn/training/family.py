"""Members that differ only in traced numbers: their shapes, kernels and evaluation set."""

import math
import operator
import threading
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jaxattn.errors import ChangedCodeError, InputError
from jaxattn.examples import Example
from jaxattn.model.batch_last import BatchLast
from jaxattn.model.kernels import Kernels
from jaxattn.settings.keys import differences
from jaxattn.store.evaluation_sets import EvaluationSet
from jaxattn.tasks.checks import check_examples
from jaxattn.training import step
from jaxattn.training.compiling import Compiled, Effort, pinned_numerics, shapes_of
from jaxattn.training.config import Config

_SMALL_MODEL_BYTES = 4 * 2**20


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Family:
    """What follows from a member's static settings without compiling anything."""

    def __init__(self, config: Config) -> None:
        self.config = config.filled()
        with pinned_numerics():
            self.signature = step.signature_of(config.task)
        if config.trained_lengths:
            length, held_out = config.trained_lengths
            shape = length, *self.signature.token_shape[1:]
            self.signature = replace(self.signature, token_shape=shape, held_out_length=held_out)
        self.state = shapes_of(lambda: step.initial_state(self.config, self.signature))
        self._evaluation_set: EvaluationSet | None = None
        self._lock = threading.Lock()
        self.param_bytes = size_in_bytes(self.state.params)
        self.effort: Effort = "small" if self.param_bytes <= _SMALL_MODEL_BYTES else "large"

    def kernels(self, training: bool = False) -> Kernels:
        """Probes always compute in float32."""
        precision = self.config.train.precision if training else "float32"
        if self.effort == "small" and jax.default_backend() == "cpu":
            return BatchLast(precision, own_gradients=training)
        return Kernels(precision)

    def require_weights_of(self, trained: "Family") -> None:
        old, new = ({k: v.shape for k, v in one.state.params.items()} for one in (trained, self))
        for name, shapes in differences(old, new).items():
            before, after = (shape or "absent" for shape in shapes)
            raise InputError(
                f"The trained weights do not fit these settings, which change {name} from {before} "
                f"to {after}. Start a new run for them."
            )
        tasks = trained.config.task, self.config.task
        if len({(tuple(task.vocabulary), tuple(task.outputs)) for task in tasks}) > 1:
            raise InputError(
                "These settings change what the tokens mean. Start a new run for them."
            )

    def evaluation_set(self, device: Any) -> EvaluationSet:
        with self._lock:
            self._evaluation_set = self._evaluation_set or self._draw(device)
            return self._evaluation_set

    @cached_property
    def example_shapes(self) -> Example:
        return shapes_of(lambda: step.evaluation_batch(self.config))

    def usable(self, stored: EvaluationSet, device: Any) -> EvaluationSet:
        """A run's examples, with any strata that its task has gained since."""
        shapes = (jax.tree.map(np.shape, one) for one in (as_examples(stored), self.example_shapes))
        if operator.eq(*shapes):
            return stored
        return self.checked(stored, device)

    def checked(self, stored: EvaluationSet, device: Any, grown: bool = True) -> EvaluationSet:
        """The examples that the task draws now: the stored ones, with more strata if `grown`.

        Training cannot take more, since the blocks that are stored would lack them.
        """
        drawn = self.evaluation_set(device)
        if not stored.is_within(drawn) or not (grown or drawn.is_within(stored)):
            raise ChangedCodeError(
                f"Task {self.config.task.name} no longer draws this run's examples, so its code "
                "has changed. Restore it, or train in another folder."
            )
        return drawn

    def _draw(self, device: Any) -> EvaluationSet:
        task = self.config.task
        batch = jax.device_get(Compiled(lambda: step.evaluation_batch(self.config))(device))
        check_examples(task, batch)
        text = [task.describe(batch[index]) for index in range(len(batch))]
        guessing = np.mean(float(len(task.outputs)) ** -batch.mask.sum(axis=1))
        chance = guessing if task.chance is None else task.chance
        return EvaluationSet(text, float(chance), **vars(batch))


def as_examples(stored: EvaluationSet) -> Example:
    fields = {name: getattr(stored, name) for name in Example.__dataclass_fields__}
    return Example(**fields)
