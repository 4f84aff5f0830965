"""Which GPU each encoder of `epd serve` gets. The launcher asks the driver, so that it need not load torch."""

import ctypes
import os


def visible_gpus() -> list[str]:
    """The GPUs that CUDA shows this process, each spelled as in CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[: count.value] if named else [str(index) for index in range(count.value)]


def spread(gpus: list[str], num_ranks: int, num_encoders: int) -> list[str]:
    """Ranks take the first GPUs. Encoders take turns on the rest, or share from the last rank down if none is left."""
    free = gpus[num_ranks:] or gpus[::-1]
    return [free[index % len(free)] for index in range(num_encoders)]
