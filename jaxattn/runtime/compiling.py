"""Compiling a function once for all threads, under settings that keep its bits reproducible."""

import math
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from jaxattn.runtime import loaded, program_cache
from jaxattn.runtime.devices import BATCH_AXIS, reserved, sharding_at
from jaxattn.runtime.memory import memory_of, require_memory
from jaxattn.runtime.workers import in_parallel

Effort = Literal["once", "small", "measuring", "large"]

# One thread for each small model, with groups on separate cores, is about twice as fast as XLA's
# own threading, which costs more than it saves on matrices this small.
_SMALL: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,  # It compiles a third sooner, and runs as fast.
    "xla_cpu_copy_insertion_use_region_analysis": True,  # Loops then copy less.
    # These drop optimisation barriers before fusion, slow short sums, and split work again.
    "xla_disable_hlo_passes": (
        "cse_barrier_expander,tree_reduction_rewriter,cpu-parallel-task-assigner"
    ),
}
# YNNPACK is faster at a forward pass's wide products, and slower at those of a training step.
_WIDE_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_CPU_OPTIONS: dict[Effort, dict[str, Any]] = {
    "once": {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False},
    "small": _SMALL,
    "measuring": _SMALL | _WIDE_PRODUCTS,
    "large": {},
}
# Without autotuning, Triton finds no tiling for some small products, so cuBLAS takes them all.
GPU_OPTIONS = {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}
_TRACING = threading.Lock()


@contextmanager
def pinned_numerics() -> Iterator[None]:
    """Hold, on this thread only, the JAX options that would change a run's data or bits."""
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("float32"),
        jax.softmax_custom_jvp(False),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.debug_nans(False),  # NaN marks a diverged member, and a log's first row.
    ):
        yield


@contextmanager
def _turn_to_trace() -> Iterator[None]:
    """Threads that trace side by side all finish late. In turn, one compiles while one traces."""
    has_turn = _TRACING.acquire(timeout=10)  # The code being traced may itself be waiting for this.
    try:
        yield
    finally:
        if has_turn:
            _TRACING.release()


def shapes_of(function: Callable, *arguments: Any) -> Any:
    with pinned_numerics():
        return jax.eval_shape(function, *arguments)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Memo:
    """Makes each value once, however many threads ask for it. Other keys do not wait."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def __call__(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = make()
            return self._values[key]


class Compiled:
    """`function`, for arguments shaped like `arguments`, compiled on first use for each device.

    With a `span`, it runs on that many devices at once, which each hold all of its arrays. With a
    `name`, which must decide all that it computes, it may be kept for later processes.
    """

    def __init__(
        self,
        function: Callable,
        *arguments: Any,
        effort: Effort = "once",
        span: int = 1,
        name: str | None = None,
    ) -> None:
        self._effort = effort
        self._span = span
        self._name = name
        if span > 1:
            mesh = AbstractMesh((span,), (BATCH_AXIS,))
            whole = PartitionSpec()
            function = jax.shard_map(
                function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False
            )
        self.function = jax.jit(function)
        self.arguments = shapes_of(lambda *x: x, *arguments)
        self._once = Memo()
        self._executables = Memo()
        self._fitting: set[Any] = set()

    def __call__(self, device: Any, *arguments: Any) -> Any:
        executable = self.executable(device)
        sharding = sharding_at(device, self._span)
        if sharding not in self._fitting:  # XLA may abort the process if it runs out.
            hint = "Use fewer or shorter examples, or a smaller model."
            require_memory("One computation", self.working_bytes(device), memory_of(device), hint)
            self._fitting.add(sharding)

        def is_elsewhere(leaf: Any) -> bool:  # The call itself is faster at placing NumPy arrays.
            return isinstance(leaf, jax.Array) and leaf.devices() != sharding.device_set

        with pinned_numerics():
            if any(map(is_elsewhere, jax.tree.leaves(arguments))):
                arguments = jax.device_put(arguments, sharding)
            if self._span == 1:
                return executable(*arguments)
            with reserved(sharding):
                return jax.block_until_ready(executable(*arguments))

    def placed(self, device: Any, tree: Any) -> Any:
        """A copy on the device, of an argument that many calls take."""
        with pinned_numerics():
            return jax.device_put(tree, sharding_at(device, self._span))

    def result_shapes(self) -> Any:
        def find() -> Any:
            device = jax.local_devices()[0]
            results = (self._kept(device) or self.traced(device)).out_info
            return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), results)

        return self._once("results", find)

    def working_bytes(self, device: Any) -> int:
        def find() -> int:
            use = self.executable(device).memory_analysis()  # It takes tens of milliseconds.
            sizes = ("argument_size_in_bytes", "output_size_in_bytes", "temp_size_in_bytes")
            return sum(getattr(use, size, 0) for size in sizes)

        return self._once(sharding_at(device, self._span), find)

    def traced(self, device: Any) -> jax.stages.Traced:
        sharding = sharding_at(device, self._span)
        placed = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            self.arguments,
        )
        with pinned_numerics(), jax.default_device(sharding.mesh.devices.flat[0]):
            return self.function.trace(*placed)

    def executable(self, device: Any) -> jax.stages.Compiled:
        place = sharding_at(device, self._span).mesh

        def compiled(*_: Any) -> jax.stages.Compiled:
            with pinned_numerics(), jax.default_device(place.devices.flat[0]):
                with _turn_to_trace():
                    lowered = self.traced(device).lower()
                return program_cache.compile(lowered, self._options(device), self._entry(device))

        def make() -> jax.stages.Compiled:
            kept = self._kept(device)
            if kept:
                return kept
            loaded.make_room()  # `_kept` may have been answered long ago, for the shapes alone.
            # On another thread, since a thread that is inside XLA cannot hear Ctrl-C.
            return in_parallel(compiled, [None], [device])[0]

        executable = self._executables(place, make)
        loaded.note_use(self)
        return executable

    def unload(self) -> None:
        """Let go of the machine code. It is loaded or compiled again when it is next needed."""
        self._executables = Memo()
        self.function.clear_cache()  # type: ignore[attr-defined]

    def _kept(self, device: Any) -> jax.stages.Compiled | None:
        devices = tuple(sharding_at(device, self._span).mesh.devices.flat)

        def load() -> jax.stages.Compiled | None:
            loaded.make_room()
            loaded.note_use(self)
            return program_cache.load(self._entry(device), devices)

        return self._executables(devices, load)

    def _entry(self, device: Any) -> Path | None:
        devices = list(sharding_at(device, self._span).mesh.devices.flat)
        return program_cache.entry(self._name, devices, self.arguments, self._effort)

    def _options(self, device: Any) -> dict[str, Any]:
        options = {"cpu": _CPU_OPTIONS[self._effort], "gpu": GPU_OPTIONS}.get(device.platform, {})
        if jax.config.values["jax_disable_most_optimizations"]:  # That level is lower still.
            options = {name: options[name] for name in options if "optimization_level" not in name}
        is_each_known = _are_known(*options.items())
        known = dict(item for item in options.items() if is_each_known or _are_known(item))
        if device.platform == "gpu" and known != options:
            warnings.warn(
                f"This version of XLA does not know {', '.join(options.keys() - known)}, so the "
                "GPU may not repeat its bits. Keep checkpoint.every=1, or use the JAX of "
                "constraints.txt.",
                stacklevel=1,
            )
        return known


@cache
def _are_known(*options: tuple[str, Any]) -> bool:
    """XLA renames its options from release to release."""
    try:
        jax.jit(jnp.negative).lower(0.0).compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True
