"""Rotary embedding for towers, whose angles differ by row and by channel but not by head."""

from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def rotate(x: Tensor, turns: Tensor) -> None:
    """Turns channels (j, j + size / 2) of [tokens, heads, size] in place, by float32 [tokens, cos | sin]."""
    cos, sin = turns[:, None].chunk(2, -1)
    a, b = x.chunk(2, -1)
    first, second = a * cos - b * sin, b * cos + a * sin
    a.copy_(first)
    b.copy_(second)
