"""Compiling a function once for all threads, under settings that keep its bits reproducible."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import jax
import jax.numpy as jnp

Effort = Literal["once", "small", "large"]

_CPU_OPTIONS: dict[Effort, dict[str, Any]] = {
    "once": {"xla_backend_optimization_level": 0},
    # One thread for each small model, with groups on separate cores, is about twice as fast as
    # XLA's own threading, which costs more than it saves on matrices this small.
    "small": {"xla_cpu_multi_thread_eigen": False, "xla_cpu_experimental_ynn_fusion_type": ""},
    "large": {},
}
_GPU_OPTIONS = {"xla_gpu_deterministic_ops": True}


@contextmanager
def pinned_numerics() -> Iterator[None]:
    """Hold, on this thread only, the JAX options that would change a run's data or bits."""
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("float32"),
    ):
        yield


def shapes_of(function: Callable, *arguments: Any) -> Any:
    with pinned_numerics():
        return jax.eval_shape(function, *arguments)


class Compiled:
    """`function`, for arguments shaped like `arguments`, compiled on first use for each device."""

    def __init__(self, function: Callable, *arguments: Any, effort: Effort = "once") -> None:
        self._function, self._effort = jax.jit(function), effort
        self._arguments = shapes_of(lambda *same: same, *arguments)
        self._executables: dict[Any, jax.stages.Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, device: Any, *arguments: Any) -> Any:
        with pinned_numerics():
            return self.executable(device)(*jax.device_put(arguments, device))

    def result_shapes(self) -> Any:
        with pinned_numerics():
            return self._function.eval_shape(*self._arguments)

    def working_bytes(self, device: Any) -> int:
        use = self.executable(device).memory_analysis()
        sizes = ("argument_size_in_bytes", "output_size_in_bytes", "temp_size_in_bytes")
        return sum(getattr(use, size, 0) for size in sizes)

    def executable(self, device: Any) -> jax.stages.Compiled:
        with self._lock, pinned_numerics(), jax.default_device(device):
            if device not in self._executables:
                lowered = self._function.lower(*self._arguments)
                self._executables[device] = lowered.compile(self._options(device))
            return self._executables[device]

    def _options(self, device: Any) -> dict[str, Any]:
        options = {"cpu": _CPU_OPTIONS[self._effort], "gpu": _GPU_OPTIONS}.get(device.platform, {})
        return {name: value for name, value in options.items() if _is_known(name, value)}


def _is_known(option: str, value: Any) -> bool:
    """XLA renames its options from release to release."""
    try:
        jax.jit(jnp.negative).lower(0.0).compile({option: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
