"""Differentiating a target back through one member's updates, to the weight of each example.

After Engstrom et al., arXiv 2503.13751. The reverse pass needs the states in reverse order. A fixed
number are kept at a time, and the others are trained again from those.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxattn.errors import InputError
from jaxattn.runtime.compiling import Compiled, size_in_bytes
from jaxattn.store import Arrays, State
from jaxattn.training.config import Config
from jaxattn.training.programs import Programs
from jaxattn.training.step.update import stage_of, update_in_stage

# From the weights to the target's value, and its gradient.
Target = Callable[[Arrays, int], tuple[Any, Arrays]]
Span = tuple[int, int]  # The updates after one step, up to the one that leads to another.

_MOST_CHUNK_STEPS = 10
_CHUNK_BYTES = 16 * 2**20
_KEPT_CHUNKS = 16
_TINY = 1e-30


class Window:
    """A member's training from its `state` at step `start` to step `stop`."""

    def __init__(
        self, programs: Programs, config: Config, state: State, span: Span, device: Any
    ) -> None:
        self.start, self.stop = span
        self._state = state
        self._device = device
        self._batch = config.batch_size
        self._length = int(np.clip(_CHUNK_BYTES // size_in_bytes(state), 1, _MOST_CHUNK_STEPS))
        forward, backward = programs.once("influence", partial(_programs, programs, self._length))
        self.programs = (forward, backward)
        numbers = forward.placed(device, config.numbers())
        data = forward.placed(device, programs.data_on(device))
        self._forward = partial(forward, device, numbers, data)
        self._backward = partial(backward, device, numbers, data)
        starts = range(self.start, self.stop, self._length)
        self._chunks = [(first, min(first + self._length, self.stop)) for first in starts]

    def retrain(self, weights: Float[np.ndarray, "step example"]) -> Arrays:
        """The parameters at the end, had the examples' losses been given these `weights`."""
        state = self._state
        for first, last in self._chunks:
            own = weights[first - self.start : last - self.start]
            state, _ = self._train(state, (first, last), own)
        return state.params

    def influence(self, target: Target) -> tuple[Float[np.ndarray, "step example"], float, Arrays]:
        """The target's derivative by each example's weight, its value, and the last parameters."""
        chunks = self._in_reverse(self._state, self._chunks)
        span, states, last = next(chunks)
        value, gradient = target(last.params, self.stop)
        cotangent, rows = self._pull_back(states, span, _at_params(last, gradient), carries=True)
        parts = [rows]
        for span, states, _ in chunks:
            cotangent, rows = self._pull_back(states, span, cotangent, carries=True)
            parts.append(rows)
        return np.concatenate(parts[::-1]), float(value), jax.device_get(last.params)

    def gradient_products(self, target: Target) -> Float[np.ndarray, "step example"]:
        """The baseline: each example's part in its own update, times the target's gradient nearby.

        That is TracIn (Pruthi et al., arXiv 2002.08484) with the optimiser's scaling.
        """
        parts = []
        state = self._state
        for span in self._chunks:
            state, states = self._train(state, span)
            _, gradient = target(state.params, span[1])
            _, rows = self._pull_back(states, span, _at_params(state, gradient), carries=False)
            parts.append(rows)
        return np.concatenate(parts)

    def _in_reverse(
        self, state: State, chunks: Sequence[Span]
    ) -> Iterator[tuple[Span, State, State]]:
        """From the last chunk to the first: the states before its updates, and the one after."""
        if len(chunks) <= _KEPT_CHUNKS:
            kept = []
            for span in chunks:
                state, states = self._train(state, span)
                kept.append((span, states, state))
            while kept:
                yield kept.pop()
            return
        size = max(_KEPT_CHUNKS, math.ceil(len(chunks) / _KEPT_CHUNKS))
        parts = [chunks[first : first + size] for first in range(0, len(chunks), size)]
        firsts = [state]
        for part in parts[:-1]:
            for span in part:
                state, _ = self._train(state, span)
            firsts.append(state)
        for part in reversed(parts):
            yield from self._in_reverse(firsts.pop(), part)

    def _train(self, state: State, span: Span, weights: Any = 1.0) -> tuple[State, State]:
        first, last = span
        padded = np.ones((self._length, self._batch), np.float32)
        padded[: last - first] = weights
        # Waiting keeps the device from piling up the results of later chunks.
        return jax.block_until_ready(self._forward(np.array(span, np.int32), state, padded))

    def _pull_back(
        self, states: State, span: Span, cotangent: State, carries: bool
    ) -> tuple[State, Float[np.ndarray, "step example"]]:
        first, last = span
        cotangent, rows = self._backward(
            np.array(span, np.int32), states, cotangent, np.bool_(carries)
        )
        return cotangent, np.asarray(rows)[: last - first]


def _at_params(state: State, gradient: Arrays) -> State:
    kept = _floats(state.opt_state)
    return State(gradient, {name: np.zeros(kept[name].shape, np.float32) for name in kept})


def _floats(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if array.dtype == np.float32}


def _programs(programs: Programs, length: int) -> tuple[Compiled, Compiled]:
    """Each takes the member's numbers, the task's data, and a span of up to `length` steps."""
    kernels = programs.kernels(training=True)

    def take_step(config: Config, data: Any, step: Array, state: State, weights: Array) -> State:
        def in_stage(stage: int) -> State:
            arguments = (config, programs.signature, kernels, 1, stage, state, step, data, weights)
            return update_in_stage(*arguments)[0]

        stages = [partial(in_stage, stage) for stage in range(len(config.tasks))]
        return jax.lax.switch(stage_of(config, step), stages)

    def forward(config: Config, data: Any, span: Array, state: State, weights: Array) -> Any:
        def body(index: Array, carry: tuple[State, State]) -> tuple[State, State]:
            before, states = carry
            states = jax.tree.map(lambda rows, row: rows.at[index].set(row), states, before)
            return take_step(config, data, span[0] + index + 1, before, weights[index]), states

        blank = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), state)
        return jax.lax.fori_loop(0, span[1] - span[0], body, (state, blank))

    def backward(
        config: Config, data: Any, span: Array, states: State, cotangent: State, carries: Array
    ) -> Any:
        def body(turn: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            later, influences = carry
            index = span[1] - span[0] - 1 - turn
            before = jax.tree.map(lambda rows: rows[index], states)
            step = partial(take_step, config, data, span[0] + index + 1)
            earlier, by_example = _pulled_back(step, before, later, config.batch_size)
            earlier = jax.tree.map(partial(jnp.where, carries), earlier, later)
            return earlier, influences.at[index].set(by_example)

        blank = jnp.zeros((length, config.batch_size))
        return jax.lax.fori_loop(0, span[1] - span[0], body, (cotangent, blank))

    state = programs.state
    states = jax.tree.map(lambda one: jax.ShapeDtypeStruct((length, *one.shape), one.dtype), state)
    weights = np.ones((length, programs.config.batch_size), np.float32)
    cotangent = State(state.params, _floats(state.opt_state))
    shared = (programs.data_shapes, np.zeros(2, np.int32))
    return (
        programs.for_one_member("weighted steps", forward, *shared, state, weights),
        programs.for_one_member("reverse steps", backward, *shared, states, cotangent, np.True_),
    )


def _pulled_back(
    take_step: Callable[[State, Array], State], before: State, cotangent: State, batch: int
) -> tuple[State, Float[Array, " example"]]:
    """The derivatives by the state before one update, and by its examples' weights."""

    def smooth_part(state: State, weights: Array) -> State:
        after = take_step(State(state.params, before.opt_state | state.opt_state), weights)
        return State(after.params, _floats(after.opt_state))

    # A root has no derivative at 0, where Adam's second moment is for a weight that is never used.
    # Moving the point of the derivative mends that for any optimiser, and leaves training alone.
    off_zero: dict[str, Any] = {
        name: jnp.where(abs(array) < _TINY, _TINY, array)
        for name, array in _floats(before.opt_state).items()
    }
    _, pull_back = jax.vjp(smooth_part, State(before.params, off_zero), jnp.ones(batch))
    try:
        return pull_back(cotangent)
    except ValueError as error:
        if "while_loop" not in str(error):
            raise
        raise InputError(
            "This run's update has a loop of no fixed length, such as the line search of lbfgs, "
            "and JAX cannot differentiate back through one. Fork it with another optimiser."
        ) from None
