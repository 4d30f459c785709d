"""The compiled, vmapped functions that the groups of one family share."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn.errors import InputError
from jaxattn.examples import Example
from jaxattn.probes import Accuracy, Labelled, Probe
from jaxattn.settings.components import users_classes
from jaxattn.settings.tracing import with_numbers
from jaxattn.store.blocks import Arrays, State
from jaxattn.store.tables import Table
from jaxattn.training import step
from jaxattn.training.compiling import Compiled, Effort
from jaxattn.training.config import Config
from jaxattn.training.devices import span_of
from jaxattn.training.family import Family

_STRETCH_BYTES = 8 * 2**20
_STRETCH_STEPS = 128


def stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class Stretch(NamedTuple):
    """Some consecutive steps of a group, and its state after them, with any padding."""

    params: Table
    log: Table
    padded_state: State


class Program:
    """A family's functions, vmapped over `size` lanes. Fewer members are padded to that width."""

    def __init__(self, family: Family, size: int) -> None:
        self.family, self.size = family, size
        self._measures: dict[tuple[Probe, ...], Compiled] = {}
        self._lock = threading.Lock()
        capacity = max(1, min(_STRETCH_STEPS, _STRETCH_BYTES // (size * family.param_bytes)))
        self._capacity, signature = capacity, family.signature
        span = span_of(family.config.train.batch_shards)

        def advance(config: Config, state: State, start: Any, count: Any) -> Any:
            take_step = partial(step.update, config, signature, family.kernels(training=True), span)
            return step.advance(take_step, capacity, state, start, count)

        state, scalar = self._widened(family.state), np.int32(0)
        self.initialise = self._compile(
            lambda config: step.initial_state(config, signature), once=True
        )
        self.advance = self._compile(advance, state, shared=(scalar, scalar), span=span)
        self._blank_log = Compiled(jax.vmap(step.blank_log), state.params)

    @cached_property
    def recorded_probes(self) -> tuple[Probe, ...]:
        """What training records. Phases are found from the verdict on each example."""
        return (Accuracy(per_example=True), *self.family.config.evaluate.probes)

    def initial_state(self, device: Any, numbers: Arrays) -> State:
        return self.unpadded(self.initialise(device, self._padded(numbers)), numbers)

    def first_stretch(self, device: Any, numbers: Arrays, state: State, at: int) -> Stretch:
        """`state` itself, as a stretch of one step."""
        padded = self._padded(state)
        rows = padded.params, self._blank_log(device, padded.params)
        rows = jax.tree.map(lambda array: np.asarray(array)[:, None], rows)
        return self._stretch(np.array([at]), rows, padded, numbers)

    def unroll(
        self, device: Any, numbers: Arrays, state: State, start: int, end: int
    ) -> Iterator[Stretch]:
        """Train from `state`, which is at step `start`, to step `end`."""
        padded_numbers, state = self._padded(numbers), self._padded(state)
        for at in range(start, end, self._capacity):
            count = min(self._capacity, end - at)
            state, rows = self.advance(device, padded_numbers, state, np.int32(at), np.int32(count))
            yield self._stretch(np.arange(at + 1, at + count + 1), rows, state, numbers)

    def measure(
        self,
        device: Any,
        probes: tuple[Probe, ...],
        numbers: Arrays,
        params: Table,
        examples: Example,
    ) -> Table:
        """Apply probes at each (step, member) of `params`, filling the lanes with such pairs."""
        compiled = self.measurer(probes)
        pairs = np.indices((len(params.steps), len(numbers["seed"]))).reshape(2, -1)
        batches = []
        for start in range(0, pairs.shape[1], self.size):
            rows, lanes = pairs[:, start : start + self.size]
            inputs = (
                {key: array[lanes] for key, array in numbers.items()},
                {name: array[rows, lanes] for name, array in params.values.items()},
            )
            batches.append(jax.device_get(compiled(device, *self._padded(inputs), examples)))
        if not batches:
            return Table.join([])
        values = {}
        for name in batches[0]:
            joined = np.concatenate([batch[name].values for batch in batches])[: pairs.shape[1]]
            values[name] = joined.reshape(len(params.steps), -1, *joined.shape[1:])
        return Table(params.steps, values, {name: got.axes for name, got in batches[0].items()})

    def measurer(self, probes: tuple[Probe, ...]) -> Compiled:
        def measure(config: Config, params: Arrays, examples: Example) -> dict[str, Labelled]:
            model = step.model_of(config, self.family.signature, self.family.kernels(), params)
            results = _merged([probe(model, config.task, examples) for probe in probes])
            return jax.tree.map(lambda value: _blanked(value, step.is_finite(params)), results)

        with self._lock:
            if probes not in self._measures:
                params = self._widened(self.family.state.params)
                examples = self.family.example_shapes
                self._measures[probes] = self._compile(measure, params, shared=(examples,))
            return self._measures[probes]

    def unpadded(self, tree: Any, numbers: Arrays) -> Any:
        return jax.tree.map(lambda array: np.asarray(array)[: len(numbers["seed"])], tree)

    def _compile(
        self, function: Any, *per_member: Any, shared: tuple = (), once: bool = False, span: int = 1
    ) -> Compiled:
        template = self.family.config

        def for_member(numbers: Arrays, *arguments: Any) -> Any:
            return function(with_numbers(template, numbers), *arguments)

        vmapped = jax.vmap(for_member, (0,) * (1 + len(per_member)) + (None,) * len(shared))
        numbers = self._widened(template.numbers())
        effort: Effort = "once" if once and self.family.effort == "small" else self.family.effort
        return Compiled(vmapped, numbers, *per_member, *shared, effort=effort, span=span)

    def _widened(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.size, *x.shape), x.dtype), tree)

    def _padded(self, tree: Any) -> Any:
        def pad(array: Any) -> Any:
            lanes = np.minimum(np.arange(self.size), len(array) - 1)
            return array if len(array) == self.size else array[lanes]

        return jax.tree.map(pad, tree)

    def _stretch(self, steps: np.ndarray, rows: Any, state: State, numbers: Arrays) -> Stretch:
        by_member = self.unpadded(rows, numbers)
        params, log = jax.tree.map(lambda array: array.swapaxes(0, 1)[: len(steps)], by_member)
        return Stretch(Table(steps, params), Table(steps, log), state)


def _merged(results: Sequence[dict[str, Labelled]]) -> dict[str, Labelled]:
    merged: dict[str, Labelled] = {}
    for result in results:
        if repeated := merged.keys() & result.keys():
            raise InputError(
                f"Two probes both give '{min(repeated)}'. Keep one; accuracy is always recorded."
            )
        merged |= result
    return merged


def _blanked(value: Any, finite: Any) -> Any:
    """NaN or false for a diverged member, whose argmax would otherwise still give an answer."""
    value = jnp.asarray(value)
    if value.dtype == bool:
        return value & finite
    if jnp.iscomplexobj(value):
        raise InputError("A probe's results must be real. Give the two parts of a complex number.")
    return jnp.where(finite, value.astype(jnp.float32), jnp.nan)


class Programs:
    """Makes each family and program once, and keeps what has been found out about them.

    Attributes:
        audited: The groups, by folder and program, that agree with what they stored.
        outcomes: What `warn_of_no_effect` has lowered so far.
    """

    def __init__(self) -> None:
        self.audited: set[tuple[Path, Program]] = set()
        self.outcomes: dict[tuple, Any] = {}
        self._families: dict[tuple, Family] = {}
        self._programs: dict[tuple[Family, int], Program] = {}
        self._lock = threading.RLock()

    def family(self, config: Config) -> Family:
        with self._lock:
            # A class that is defined again, as in a notebook, keeps its name.
            if (key := (config.family(), users_classes(config))) not in self._families:
                self._families[key] = Family(config)
            return self._families[key]

    def program(self, family: Family, size: int) -> Program:
        with self._lock:
            if (family, size) not in self._programs:
                self._programs[family, size] = Program(family, size)
            return self._programs[family, size]
