"""Rotary embedding in place. A program turns all heads of one row."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotate(
    x: tl.tensor, turns: tl.tensor, ROW: tl.constexpr, HEAD: tl.constexpr, TURNS_ROW: tl.constexpr, HEADS: tl.constexpr,
    HALF: tl.constexpr, HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    channels = tl.arange(0, HALF_BLOCK)[None, :]
    cos = tl.load(turns + row * TURNS_ROW + channels, channels < HALF, other=0.0)
    sin = tl.load(turns + row * TURNS_ROW + HALF + channels, channels < HALF, other=0.0)
    first = x + row * ROW + heads * HEAD + channels
    valid = (heads < HEADS) & (channels < HALF)
    a, b = tl.load(first, valid, other=0.0).to(tl.float32), tl.load(first + HALF, valid, other=0.0).to(tl.float32)
    # A block smaller than its threads is loaded by several, which must all have read before one writes.
    tl.debug_barrier()
    tl.store(first, a * cos - b * sin, valid)
    tl.store(first + HALF, b * cos + a * sin, valid)


def rotate(x: Tensor, turns: Tensor) -> None:
    num_heads = x.shape[1]
    half = x.shape[2] // 2
    blocks = triton.next_power_of_2(num_heads), triton.next_power_of_2(half)
    warps = min(max(blocks[0] * blocks[1] // 256, 1), 4)
    _rotate[(len(x),)](x, turns, *x.stride()[:2], turns.stride(0), num_heads, half, *blocks, num_warps=warps)
