"""Rotary frequencies and angles."""

import math
from typing import Any

import torch
from torch import Tensor


def frequencies(width: int, theta: float, device: torch.device) -> Tensor:
    """float32 [width / 2]: theta^(-2j / width)."""
    return (1.0 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)).to(device)


def yarn(width: int, rope: dict[str, Any], device: torch.device) -> Tensor:
    """`frequencies` under YaRN: fast channels are kept, slow ones divided by the factor, and those between blended."""
    theta, length = rope["rope_theta"], rope["original_max_position_embeddings"]

    def channel(num_turns: float) -> float:
        """The one that turns this often over the original context."""
        return width * math.log(length / (2 * math.pi * num_turns)) / (2 * math.log(theta))

    low = max(0, math.floor(channel(rope.get("beta_fast", 32))))
    high = min(width - 1, math.ceil(channel(rope.get("beta_slow", 1))))
    slowed = ((torch.arange(width // 2, device=device) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return frequencies(width, theta, device) * (1 - slowed + slowed / rope["factor"])


def turns(positions: Tensor, frequencies: Tensor) -> Tensor:
    """float32 [tokens, cos | sin]. Made for each step, since a table for a million positions would not pay."""
    angles = positions[:, None] * frequencies
    return torch.cat((angles.cos(), angles.sin()), -1)
