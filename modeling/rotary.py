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
    theta = rope["rope_theta"]
    length = rope["original_max_position_embeddings"]

    def channel(num_turns: float) -> float:
        """The one that turns this often over the original context."""
        return width * math.log(length / (2 * math.pi * num_turns)) / (2 * math.log(theta))

    low = max(0, math.floor(channel(rope.get("beta_fast", 32))))
    high = min(width - 1, math.ceil(channel(rope.get("beta_slow", 1))))
    slowed = ((torch.arange(width // 2, device=device) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return frequencies(width, theta, device) * (1 - slowed + slowed / rope["factor"])


def by_axis(frequencies: Tensor, sections: list[int], *, interleaved: bool) -> Tensor:
    """M-RoPE: [axes, width / 2], each frequency in the row of the axis that turns it, and 0 in the others.

    The axes take `sections` frequencies each: in blocks, or in turn, with the first axis taking what is left.
    """
    if interleaved:
        channels = torch.arange(len(frequencies))
        axes = channels % len(sections)
        axes[channels >= len(sections) * torch.tensor(sections)[axes]] = 0
    else:
        axes = torch.repeat_interleave(torch.tensor(sections))
    return frequencies * (axes == torch.arange(len(sections))[:, None]).to(frequencies.device)


def turns(positions: Tensor, frequencies: Tensor) -> Tensor:
    """float32 [tokens, cos | sin]. Made for each step, since a table for a million positions would not pay.

    With frequencies `by_axis`, positions are [tokens, axes], or [tokens] where the axes agree.
    """
    if frequencies.dim() == 1:
        angles = positions[:, None] * frequencies
    else:
        angles = (positions.reshape(len(positions), -1, 1) * frequencies).sum(1)
    return torch.cat((angles.cos(), angles.sin()), -1)
