"""What an encoder asks of a tower."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from modeling.checkpoint import Checkpoint
from protocol.errors import SetupError
from protocol.units import TowerName


class Tower(Protocol):
    """Built from `(checkpoint, device, dtype)`. Its media is `Pixels` or `Samples`."""

    max_cost: int  # of the largest unit that the checkpoint's limits allow

    def __call__(self, batch: Sequence[Any]) -> Sequence[Tensor]:
        """Each unit's [rows, hidden]. Nothing passes between the units of a batch."""

    def blank(self, cost: int) -> Any:
        """Media of about this cost, for warming up and for measuring memory."""


def load_towers(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> dict[TowerName, Tower]:
    family = checkpoint.family
    try:
        return {name: family.tower_class(name)(checkpoint, device, dtype) for name in family.towers}
    except KeyError as error:
        raise SetupError(f"The configuration of {checkpoint.name} lacks {error}, which its towers need.") from error
