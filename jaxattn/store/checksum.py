"""A 32-bit checksum of exact bits, the same on the device and on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def checksum(arrays: Mapping[str, Any]) -> Any:
    """Of 32-bit NumPy or JAX arrays, by name. Any change to a single number changes it."""
    xp = next(iter(arrays.values())).__array_namespace__()
    words = xp.concat([xp.reshape(arrays[name], (-1,)).view(np.uint32) for name in sorted(arrays)])
    # Each operation is one-to-one, and the odd weights make the sum depend on order.
    words = (words ^ (words >> 16)) * np.uint32(0x9E3779B1)
    words = (words ^ (words >> 15)) * (2 * xp.arange(words.size, dtype=np.uint32) + 1)
    return xp.sum(words, dtype=np.uint32)
