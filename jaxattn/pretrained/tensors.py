"""Reading safetensors files."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.errors import InputError, extra


def count_weights(shard: Path) -> int:
    """Count the numbers in a safetensors file without loading them."""
    with _open_safetensors(shard) as file:
        return sum(math.prod(file.get_slice(name).get_shape()) for name in list(file.keys()))


def read_tensors(shard: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a file's tensors one at a time, as float32. Importing JAX taught NumPy bfloat16."""
    with _open_safetensors(shard) as file:
        names = list(file.keys())
    for name in names:
        # Opened anew each time: pages of a mapped file count as memory until it is closed.
        with _open_safetensors(shard) as file:
            kind = file.get_slice(name).get_dtype()
            if name.endswith(".weight") and kind not in ("F64", "F32", "F16", "BF16"):
                raise InputError(f"{name} is {kind}. Use weights that are not quantised.")
            yield name, file.get_tensor(name).astype(np.float32)


@contextmanager
def _open_safetensors(shard: Path) -> Iterator[Any]:
    safetensors = extra("safetensors")
    try:
        with safetensors.safe_open(shard, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {shard} ({error}). Save or fetch it again.") from None
