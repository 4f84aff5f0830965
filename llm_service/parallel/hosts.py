"""This process's place when torchrun has started it, once for each rank of a model that may span hosts."""

import os

from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


def torchrun_rank() -> int | None:
    """None outside torchrun."""
    return int(os.environ["RANK"]) if all(name in os.environ for name in _VARIABLES) else None


def num_local_ranks(layout: ParallelLayout) -> int:
    if torchrun_rank() is None:
        return layout.num_ranks
    if (size := int(os.environ["WORLD_SIZE"])) != layout.num_ranks:
        raise SetupError(f"torchrun started {size} processes, but --tp times --pp is {layout.num_ranks}.")
    return int(os.environ["LOCAL_WORLD_SIZE"])
