"""Members that differ only in traced numbers: their shapes, and their shared compiled code."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.model import Model
from jaxattn.model.kernels import CpuKernels, Kernels, OneHotEmbedding
from jaxattn.probes import Accuracy, Probe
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
from jaxattn.training import sizes
from jaxattn.training.config import Config
from jaxattn.training.snapshots import Measurer
from jaxattn.training.step import update
from jaxattn.training.step.batches import evaluation_batch, signature_of, training_data

_SMALL_MODEL_BYTES = 4 * 2**20
_RUN_ONCE = "initialise", "restart"
_PROBE_BATCH = 128  # The most examples that `Example.in_batches` takes at once.


class Programs:
    """One set of static settings. Its functions are vmapped over `size` members."""

    def __init__(self, config: Config) -> None:
        self.config = config.filled()
        self.once = Memo()
        with pinned_numerics():
            self.signature = signature_of(config.task)
        if config.trained_lengths:
            length, held_out = config.trained_lengths
            shape = length, *self.signature.token_shape[1:]
            self.signature = replace(self.signature, token_shape=shape, held_out_length=held_out)
        self.state = shapes_of(lambda: update.initial_state(self.config, self.signature))
        self.param_bytes, self.opt_state_bytes = map(size_in_bytes, self.state)
        self.is_small = self.param_bytes <= _SMALL_MODEL_BYTES
        # Phases are found from the verdict on each example.
        self.recorded_probes = Accuracy(per_example=True), *config.evaluate.probes

    @cached_property
    def example_shapes(self) -> Example:
        return shapes_of(lambda: evaluation_batch(self.config))

    @cached_property
    def data_shapes(self) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._data())

    def _data(self) -> list[Any]:
        return list(map(training_data, self.config.tasks))

    def model(self, config: Config, params: dict[str, Any], at: Any) -> Model:
        """A member's network with its weights of step `at`, as probes measure it."""
        model = Model(config.model, self.signature, nest(params), kernels=self.kernels())
        return update.steered(model, config.train.steering, config.task, at)

    def kernels(self, training: bool = False) -> Kernels:
        """Probes always compute in float32."""
        precision = self.config.train.precision if training else "float32"
        if sizes.on_accelerator():
            return OneHotEmbedding(precision) if training else Kernels()
        return (
            CpuKernels(precision, own_gradients=training) if self.is_small else Kernels(precision)
        )

    def chunk_size(self, size: int) -> sizes.ChunkSize:
        return self.once(("chunk", size), lambda: sizes.chunk_size(size * self.param_bytes))

    def working_bytes(self) -> int:
        """Roughly what one member takes of a device: activations, and copies of its state."""

        def activations(params: dict[str, Any], tokens: Any) -> Any:
            model = Model(self.config.model, self.signature, nest(params))
            return model(tokens, scale=1).activations

        batch = max(self.config.batch_size // self.config.train.batch_shards, _PROBE_BATCH)
        tokens = jax.ShapeDtypeStruct((batch, *self.signature.token_shape), np.int32)
        seen = shapes_of(activations, self.state.params, tokens)
        return 2 * size_in_bytes(seen) + 4 * size_in_bytes(self.state)

    def initialiser(self, size: int) -> Compiled:
        """From each member's numbers to its state at step 0."""
        initialise = partial(update.initial_state, signature=self.signature)
        return self._compiled("initialise", size, initialise)

    def restarter(self, size: int) -> Compiled:
        """From (numbers, params) to a fresh optimiser state for those parameters."""
        return self._compiled("restart", size, update.fresh_opt_state, (self.state.params,))

    def advancer(self, size: int) -> Compiled:
        """From (numbers, state, start, count, row_of, data) to what `update.advance` gives."""
        span = span_of(self.config.train.batch_shards)
        kernels = self.kernels(training=True)
        steps, rows = self.chunk_size(size)

        def advance(
            config: Config, state: Any, start: Any, count: Any, row_of: Any, data: Any
        ) -> Any:
            take_step = partial(update.update, config, self.signature, kernels, span, data=data)
            return update.advance(take_step, config, rows, state, start, count, row_of)

        shapes = self.state, *np.zeros(2, "int32"), np.zeros(steps, "int32"), self.data_shapes
        return self._compiled(f"advance, with {rows} rows", size, advance, shapes, span)

    def data_on(self, device: Any) -> Any:
        """The task's training examples, which go to each device once."""
        sharding = sharding_at(device, span_of(self.config.train.batch_shards))
        return self.once(sharding, lambda: jax.device_put(self._data(), sharding))

    def measurer(self, size: int, probes: tuple[Probe, ...]) -> Measurer:
        """For a group of this size."""

        def measure(probe: Probe, config: Config, weights: tuple, examples: Example) -> Any:
            results = probe(self.model(config, *weights), config.task, examples)
            return jax.tree.map(partial(_blank_unless, update.is_finite(weights[0])), results)

        lanes = sizes.measured_lanes(size)
        shapes = (self.state.params, np.int32(0)), self.example_shapes
        each = (self._compiled(one, lanes, partial(measure, one), shapes) for one in probes)
        return self.once((probes, lanes), lambda: Measurer(tuple(each), lanes))

    def name_of(self, job: str | Probe) -> str | None:
        """Text that decides what a job computes, or None if that depends on the user's code."""
        parts = [self.config, *([job] if isinstance(job, Probe) else [])]
        kinds = [type(section) for part in parts for _, section in sections(part)]
        if not all(kind.__module__.startswith("jaxattn.") for kind in kinds):
            return None
        written = job.to_dict() if isinstance(job, Probe) else job
        return f"{self.config.compile_key()} {written} {kinds}"

    def _compiled(
        self, key: str | Probe, size: int, function: Callable, shapes: tuple = (), span: int = 1
    ) -> Compiled:
        """Vmap `function(config, *arguments)` over the traced numbers and the first argument."""

        def for_member(numbers: dict[str, Any], *arguments: Any) -> Any:
            return function(with_numbers(self.config, numbers), *arguments)

        def widen(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size, *leaf.shape), leaf.dtype)

        def make() -> Compiled:
            wide = jax.tree.map(widen, (self.config.numbers(), *shapes[:1]))
            shared = shapes[1:]
            vmapped = jax.vmap(for_member, (0,) * len(wide) + (None,) * len(shared))
            is_slight = key._is_slight if isinstance(key, Probe) else key in _RUN_ONCE
            effort: Effort = "once" if is_slight else "small"
            effort = effort if self.is_small else "large"
            return Compiled(
                vmapped, *wide, *shared, effort=effort, span=span, name=self.name_of(key)
            )

        return self.once((key, size), make)

    def require_weights_of(self, trained: "Programs") -> None:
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

    def takes_opt_state_of(self, trained: "Programs") -> bool:
        old, new = (jax.tree.map(np.shape, one.state) for one in (trained, self))
        return old == new and len({one.config.train.optimizer.name for one in (trained, self)}) == 1


def _blank_unless(finite: Any, value: Any) -> Any:
    """NaN or false for a diverged member, whose argmax would otherwise still give an answer."""
    value = jnp.asarray(value)
    if value.dtype == bool:
        return value & finite
    if jnp.iscomplexobj(value):
        raise InputError("A probe's results must be real. Give the two parts of a complex number.")
    return jnp.where(finite, value.astype(jnp.float32), jnp.nan)


class Families:
    """Makes each family once, and keeps what has been found out about them.

    Attributes:
        audited: The groups, by folder and family, that agree with what they stored.
        outcomes: What `warn_of_no_effect` has lowered so far.
    """

    def __init__(self) -> None:
        self.audited: set[tuple[Any, Programs]] = set()
        self.outcomes = Memo()
        self._once = Memo()

    def of(self, config: Config) -> Programs:
        # A class that is defined again, as in a notebook, keeps its name.
        return self._once((config.compile_key(), users_classes(config)), partial(Programs, config))
