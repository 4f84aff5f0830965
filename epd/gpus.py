"""Which GPUs each worker of `epd serve` gets. The launcher asks the driver, so that it need not load torch."""

import ctypes
import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """Each worker's CUDA_VISIBLE_DEVICES. With an empty list, they see what the launcher does."""

    encoders: list[str] = field(default_factory=list)
    prefillers: list[str] = field(default_factory=list)
    engines_share: bool = False  # a prefill worker is on the language service's GPUs
    is_shared: bool = False  # some worker is on an engine's GPU


def place(device: str, num_ranks: int, num_encoders: int, num_prefillers: int) -> Placement:
    """The language service takes the first GPUs, each prefill worker as many again, and the encoders the rest."""
    if device == "cpu" or not num_encoders + num_prefillers or not (visible := visible_gpus()):
        return Placement()
    if device.startswith("cuda:"):
        return Placement(engines_share=True, is_shared=True)
    num_engine_gpus = num_ranks * (1 + num_prefillers)
    encoders = spread(visible, num_engine_gpus, num_encoders)
    if len(visible) < num_engine_gpus:
        return Placement(encoders, engines_share=True, is_shared=True)
    starts = range(num_ranks, num_engine_gpus, num_ranks)
    prefillers = [",".join(visible[start : start + num_ranks]) for start in starts]
    return Placement(encoders, prefillers, is_shared=len(visible) == num_engine_gpus)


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
