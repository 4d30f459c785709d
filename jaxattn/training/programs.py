"""The compiled programs of the members that differ only in traced numbers."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.heuristics import SHALLOW
from jaxattn.model import Model
from jaxattn.model.kernels import CpuKernels, Kernels, OneHotEmbedding
from jaxattn.probes import Accuracy, Probe, Strategies
from jaxattn.runtime.compiling import (
    Compiled,
    Effort,
    Memo,
    pinned_numerics,
    shapes_of,
    size_in_bytes,
)
from jaxattn.runtime.devices import sharding_at, span_of
from jaxattn.settings import differences, nest, sections, users_classes, with_numbers
from jaxattn.store import State
from jaxattn.store.manifest import fits_shallow
from jaxattn.tasks import Task
from jaxattn.tasks.checks import strategies_of
from jaxattn.tasks.finite import FiniteTask
from jaxattn.training import sizes
from jaxattn.training.config import Config
from jaxattn.training.steering import steered
from jaxattn.training.step.batches import evaluation_batch, signature_of, training_data
from jaxattn.training.step.update import (
    advance,
    fresh_opt_state,
    initial_params,
    initial_state,
    is_finite,
    update,
)

_SMALL_MODEL_BYTES = 4 * 2**20
_NARROWED = {"int64": np.int32, "float64": np.float32}  # As JAX takes them.
_PROBE_BATCH = 128  # The most examples that `Example.in_batches` takes at once.


class Programs:
    """The shapes of one compile key, and its programs, each vmapped over `size` members."""

    def __init__(self, config: Config) -> None:
        self.config = config.as_trained()
        self.once = Memo()
        with pinned_numerics():
            self.signature = signature_of(config.task)
        if config.trained_lengths:
            length, held_out_length = config.trained_lengths
            self.signature = replace(
                self.signature,
                token_shape=(length, *self.signature.token_shape[1:]),
                held_out_length=held_out_length,
            )
        self.param_shapes = shapes_of(lambda: initial_params(self.config, self.signature))
        self.param_bytes = size_in_bytes(self.param_shapes)
        self.is_small = self.param_bytes <= _SMALL_MODEL_BYTES
        # Phases are found from the verdict on each example.
        probes: list[Probe] = [Accuracy(per_example=True), *config.evaluate.probes]
        if self.has_strategies and not any(isinstance(one, Strategies) for one in probes):
            probes.append(Strategies())
        self.recorded_probes = tuple(probes)

    @classmethod
    def of(cls, config: Config, memo: Memo) -> "Programs":
        """The programs for this config, which `memo` keeps for others with its compile key."""
        # A class that is defined again, as in a notebook, keeps its name.
        key = (config.compile_key(), users_classes(config))
        return memo(key, partial(cls, config))

    @cached_property
    def has_strategies(self) -> bool:
        """The default ones count for the user's own sampler, and where the task names one ideal."""
        task = self.config.task
        if task.ideal_strategy or type(task).strategies is not Task.strategies:
            return True
        if not self.fits_shallow or isinstance(task, FiniteTask):
            return False
        return bool(shapes_of(partial(strategies_of, task), self._drawn_shapes))

    @cached_property
    def state(self) -> State:
        """The shapes of a member's state. Only training needs the optimiser's."""
        opt_state = shapes_of(partial(fresh_opt_state, self.config), self.param_shapes)
        return State(self.param_shapes, opt_state)

    @cached_property
    def example_shapes(self) -> Example:
        """Of the evaluation set that a new run draws."""
        shapes = self._drawn_shapes
        if not self.fits_shallow:
            return shapes
        guesses = jax.ShapeDtypeStruct(shapes.answer.shape, np.int32)
        return replace(shapes, heuristics=shapes.heuristics | {SHALLOW: guesses})

    @cached_property
    def fits_shallow(self) -> bool:
        """It needs answers that are classes."""
        task = self.config.task
        if not fits_shallow(task.name, self.config.evaluate.shallow):
            return False
        shapes = self._drawn_shapes
        return shapes.answer.dtype.kind in "iu" and SHALLOW not in shapes.heuristics

    @cached_property
    def _drawn_shapes(self) -> Example:
        return shapes_of(lambda: evaluation_batch(self.config))

    @cached_property
    def data_shapes(self) -> Any:
        return jax.tree.map(_shape_of, self._data())

    def _data(self) -> list[Any]:
        return list(map(training_data, self.config.tasks))

    def data_on(self, device: Any) -> Any:
        """The task's training examples, which go to each device once."""
        sharding = sharding_at(device, span_of(self.config.train.batch_shards))
        return self.once(sharding, lambda: jax.device_put(self._data(), sharding))

    def model(self, config: Config, params: dict[str, Any], step: Any) -> Model:
        """A member's network with its weights of `step`, as probes measure it."""
        model = Model(config.model, self.signature, nest(params), kernels=self.kernels())
        return steered(model, config.train.steering, config.task, step)

    def kernels(self, training: bool = False) -> Kernels:
        """Probes always compute in float32."""
        precision = self.config.train.precision if training else "float32"
        if sizes.on_accelerator():
            return OneHotEmbedding(precision) if training else Kernels()
        if self.is_small:
            return CpuKernels(precision, own_gradients=training)
        return Kernels(precision)

    def chunk_size(self, size: int) -> tuple[int, int]:
        return self.once(("chunk", size), lambda: sizes.chunk_size(size * self.param_bytes))

    def working_bytes(self) -> int:
        """Roughly what one member takes of a device: activations, and copies of its state."""

        def activations(params: dict[str, Any], tokens: Any) -> Any:
            model = Model(self.config.model, self.signature, nest(params))
            return model(tokens, scale=1).activations

        batch = max(self.config.batch_size // self.config.train.batch_shards, _PROBE_BATCH)
        tokens = jax.ShapeDtypeStruct((batch, *self.signature.token_shape), np.int32)
        seen = shapes_of(activations, self.param_shapes, tokens)
        return 2 * size_in_bytes(seen) + 4 * size_in_bytes(self.state)

    def initialise(self, size: int) -> Compiled:
        """From each member's numbers to its state at step 0."""
        function = partial(initial_state, signature=self.signature)
        return self._compiled("initialise", size, function, effort="once")

    def restart(self, size: int) -> Compiled:
        """From (numbers, params) to a fresh optimiser state for those parameters."""
        by_member = (self.param_shapes,)
        return self._compiled("restart", size, fresh_opt_state, by_member, effort="once")

    def advance(self, size: int) -> Compiled:
        """From (numbers, state, start, count, row_of, data) to what `update.advance` gives."""
        span = span_of(self.config.train.batch_shards)
        kernels = self.kernels(training=True)
        steps, rows = self.chunk_size(size)

        def function(
            config: Config, state: State, start: Any, count: Any, row_of: Any, data: Any
        ) -> Any:
            take_step = partial(update, config, self.signature, kernels, span, data=data)
            return advance(take_step, config, rows, state, start, count, row_of)

        return self._compiled(
            f"advance, with {rows} rows",
            size,
            function,
            by_member=(self.state,),
            shared=(np.int32(0), np.int32(0), np.zeros(steps, np.int32), self.data_shapes),
            span=span,
        )

    def probe(self, probe: Probe, size: int, examples: Example | None = None) -> Compiled:
        """From (numbers, params, step, examples) to the probe's results, for a group of `size`.

        Each probe is a program of its own, so that training, phases and replays can share it.
        """

        def function(config: Config, params: Any, step: Any, examples: Example) -> Any:
            results = probe(self.model(config, params, step), config.task, examples)
            return jax.tree.map(partial(_blank_unless, is_finite(params)), results)

        return self._compiled(
            probe,
            sizes.measured_at_once(size),
            function,
            by_member=(self.param_shapes, np.int32(0)),
            shared=(
                self.example_shapes if examples is None else jax.tree.map(_shape_of, examples),
            ),
            effort="once" if probe._is_slight else "measuring",
        )

    def for_one_member(self, job: Hashable, function: Callable, *arguments: Any) -> Compiled:
        """From (numbers, *arguments) to `function(config, *arguments)`, which `job` names."""

        def for_member(numbers: dict[str, Any], *given: Any) -> Any:
            return function(with_numbers(self.config, numbers), *given)

        def make() -> Compiled:
            effort: Effort = "small" if self.is_small else "large"
            name = self.name_of(job) if isinstance(job, str) else None
            return Compiled(for_member, self.config.numbers(), *arguments, effort=effort, name=name)

        shapes, structure = jax.tree.flatten(jax.tree.map(_shape_of, arguments))
        return self.once((job, structure, *shapes), make)

    def name_of(self, job: str | Probe) -> str | None:
        """Text that decides what a job computes, or None if that depends on the user's code."""
        kinds = [type(section) for _, section in sections(self.config)]
        written: Any = job
        if isinstance(job, Probe):
            kinds += [type(section) for _, section in sections(job)]
            written = job.to_dict()
        if not all(kind.__module__.startswith("jaxattn.") for kind in kinds):
            return None
        return f"{self.config.compile_key()} {written} {kinds}"

    def _compiled(
        self,
        job: str | Probe,
        size: int,
        function: Callable,
        by_member: tuple = (),
        shared: tuple = (),
        span: int = 1,
        effort: Effort = "small",
    ) -> Compiled:
        """Vmap `function(config, *by_member, *shared)` over the traced numbers and `by_member`."""

        def for_member(numbers: dict[str, Any], *arguments: Any) -> Any:
            return function(with_numbers(self.config, numbers), *arguments)

        def widen(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype)

        def make() -> Compiled:
            wide = jax.tree.map(widen, (self.config.numbers(), *by_member))
            axes = [0] * len(wide) + [None] * len(shared)
            chosen = effort if self.is_small else "large"
            vmapped = jax.vmap(for_member, axes)
            name = self.name_of(job)
            return Compiled(vmapped, *wide, *shared, effort=chosen, span=span, name=name)

        shapes, structure = jax.tree.flatten(jax.tree.map(_shape_of, shared))
        return self.once((job, size, structure, *shapes), make)

    def require_weights_of(self, trained: "Programs") -> None:
        old = {name: leaf.shape for name, leaf in trained.param_shapes.items()}
        new = {name: leaf.shape for name, leaf in self.param_shapes.items()}
        changed = differences(old, new)
        if changed:
            name = next(iter(changed))
            before, after = changed[name]
            raise InputError(
                f"The trained weights do not fit these settings, which change {name} from "
                f"{before or 'absent'} to {after or 'absent'}. Start a new run for them."
            )
        if not self.config.task.has_tokens_of(trained.config.task):
            raise InputError(
                "These settings change what the tokens mean. Start a new run for them."
            )

    def takes_opt_state_of(self, trained: "Programs") -> bool:
        if self.config.train.optimizer.name != trained.config.train.optimizer.name:
            return False
        return jax.tree.map(np.shape, self.state) == jax.tree.map(np.shape, trained.state)


def _shape_of(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, _NARROWED.get(array.dtype.name, array.dtype))


def _blank_unless(finite: Any, value: Any) -> Any:
    """NaN or false for a diverged member, whose argmax would otherwise still give an answer."""
    value = jnp.asarray(value)
    if value.dtype == bool:
        return value & finite
    if jnp.iscomplexobj(value):
        raise InputError("A probe's results must be real. Give the two parts of a complex number.")
    return jnp.where(finite, value.astype(jnp.float32), jnp.nan)
