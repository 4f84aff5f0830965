"""Rotary frequencies and angles."""

import torch
from torch import Tensor


def frequencies(width: int, theta: float, device: torch.device) -> Tensor:
    """float32 [width / 2]: theta^(-2j / width)."""
    return (1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)).to(device)


def turns(positions: Tensor, frequencies: Tensor) -> Tensor:
    """float32 [tokens, cos | sin]. Made for each step, since a table for a million positions would not pay."""
    angles = positions[:, None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), -1)
