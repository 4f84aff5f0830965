"""The limits of the GPU that kernels are compiled for. Tiles are chosen from them."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Card(NamedTuple):
    capability: int  # 90 for sm90
    shared_bytes: int  # the most that one program can have
    num_processors: int

    @property
    def is_hopper(self) -> bool:
        """The largest tiles are for it alone: other cards have less shared memory, or need more for a product."""
        return self.capability // 10 == 9

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


@cache
def this_card() -> Card:
    """Triton's interpreter takes the tiles of an H100."""
    if INTERPRETED:
        return Card(capability=90, shared_bytes=232448, num_processors=132)
    driver = triton.runtime.driver.active
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Card(driver.get_current_target().arch, properties["max_shared_mem"], properties["multiprocessor_count"])
