"""What an encoder asks of a tower."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from modeling.device import is_hopper
from modeling.loading.checkpoint import Checkpoint
from protocol.errors import SetupError
from protocol.units import TowerName


class Tower(Protocol):
    """Built from `(checkpoint, device, dtype)`. Its media is `Pixels` or `Samples`."""

    max_cost: int  # of the largest unit that the checkpoint's limits allow

    def __call__(self, batch: Sequence[Any]) -> Sequence[Tensor]:
        """Each unit's [rows, hidden]. Nothing passes between the units of a batch."""

    def blank(self, cost: int) -> Any:
        """Media of about this cost, for warming up and for measuring memory."""


def warm_up(tower: Tower, batch_cost: int) -> None:
    """Compiles the kernels and captures the graphs, then those of smaller batches, down to a single row."""
    while batch_cost >= 1:
        unit_cost = min(batch_cost, tower.max_cost)
        tower([tower.blank(unit_cost)] * -(-batch_cost // unit_cost))
        batch_cost = batch_cost * 2 // 3


def load_towers(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> dict[TowerName, Tower]:
    family = checkpoint.family
    if checkpoint.options.vision_fp8:
        if family.towers and not family.has_fp8_tower:
            raise SetupError(f"--vision-fp8 is only for MiMo's vision tower, which {checkpoint.name} does not have.")
        if dtype != torch.bfloat16 or not (is_hopper(device) or device.type == "meta"):
            raise SetupError("--vision-fp8 needs a Hopper GPU (H100 or H200) and --dtype bfloat16.")
    try:
        return {name: family.tower_class(name)(checkpoint, device, dtype) for name in family.towers}
    except KeyError as error:
        raise SetupError(f"The configuration of {checkpoint.name} lacks {error}, which its towers need.") from error
