"""What JAX does not tell of NVIDIA's cards. CUDA's driver numbers them as JAX does."""

import ctypes

from jaxattn.errors import JaxattnError

_DRIVER = "libcuda.so.1"


def count_cards() -> int:
    """Count the cards that this process may use. It can be called before JAX starts."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return 0
    count = ctypes.c_int()
    driver.cuInit(0)
    driver.cuDeviceGetCount(ctypes.byref(count))  # Where it fails, the count stays 0.
    return count.value


def unclaimed_bytes(ordinal: int) -> int:
    """Return how much of a card's memory no process holds."""
    driver = ctypes.CDLL(_DRIVER)
    card = ctypes.c_int()
    context = ctypes.c_void_p()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(card), ordinal)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)  # The one that JAX has opened.
    driver.cuCtxPushCurrent_v2(context)
    status = driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(card)
    if status:
        raise JaxattnError(f"CUDA gave error {status} for GPU {ordinal}. Check it with nvidia-smi.")
    return free.value
