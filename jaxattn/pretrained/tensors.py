"""Reading weights from safetensors files, and on request from PyTorch's own."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from jaxattn.errors import InputError, extra

_SAFE_TORCH = "2.6"  # Before it, `weights_only` could run code (CVE-2025-32434).


def count_weights(shard: Path) -> int:
    """Count the numbers in a file, if possible without loading them."""
    if shard.suffix != ".safetensors":
        return sum(tensor.numel() for tensor in _unpickled(shard).values())
    with _open_safetensors(shard) as file:
        names = file.keys()
        shapes = [file.get_slice(name).get_shape() for name in names]
    return sum(math.prod(shape) for shape in shapes)


def read_tensors(shard: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a file's tensors one at a time, as float32. Importing JAX taught NumPy bfloat16."""
    if shard.suffix != ".safetensors":
        for name, tensor in _unpickled(shard).items():
            is_float = tensor.is_floating_point() and tensor.element_size() > 1
            _require_floats(name, is_float)
            yield name, tensor.detach().float().numpy().copy()
        return
    with _open_safetensors(shard) as file:
        names = list(file.keys())
    for name in names:
        # Opened anew each time: pages of a mapped file count as memory until it is closed.
        with _open_safetensors(shard) as file:
            dtype = file.get_slice(name).get_dtype()
            _require_floats(name, is_float=dtype in ("F64", "F32", "F16", "BF16"))
            yield name, file.get_tensor(name).astype(np.float32)


def _require_floats(name: str, is_float: bool) -> None:
    if name.endswith(".weight") and not is_float:
        raise InputError(f"{name} is quantised. Use weights of 16 bits or more.")


@contextmanager
def _open_safetensors(shard: Path) -> Iterator[Any]:
    safetensors = extra("safetensors")
    try:
        with safetensors.safe_open(shard, framework="numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {shard} ({error}). Save or fetch it again.") from None


def _unpickled(shard: Path) -> dict[str, Any]:
    torch = extra("torch", "pickle")
    if torch.__version__ < _SAFE_TORCH:  # It compares as a version, and not as text.
        raise InputError(
            f"torch {torch.__version__} can run code from {shard}. Install {_SAFE_TORCH} or later."
        )
    try:
        can_map = zipfile.is_zipfile(shard)
        tensors = torch.load(shard, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # A damaged pickle can raise anything.
        raise _not_tensors(shard, found=error) from None
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise _not_tensors(shard, found=tensors)
    return tensors


def _not_tensors(shard: Path, found: object) -> InputError:
    return InputError(
        f"{shard} is damaged, or holds more than named tensors ({type(found).__name__}). Fetch "
        "it again, or save the model with save_pretrained."
    )
