"""The two halves of a norm that spans ranks, a program a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def mean_squares(x: Tensor, split: int) -> Tensor:
    assert x.stride(1) == 1
    out = x.new_empty(len(x), 2, dtype=torch.float32)
    _mean_squares[(len(x),)](x, x.stride(0), out, split, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=8)
    return out


def scale_parts(x: Tensor, split: int, squares: Tensor, num_ranks: int, weight: Tensor, eps: float) -> None:
    assert x.stride(1) == 1 and squares.is_contiguous()
    block = triton.next_power_of_2(x.shape[1])
    _scale_parts[(len(x),)](x, x.stride(0), squares, weight, 1 / num_ranks, eps, split, x.shape[1], block, num_warps=8)


@triton.jit
def _mean_squares(
    x: tl.tensor, stride: tl.tensor, out: tl.tensor, SPLIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    values = tl.load(x + token * stride + channels, channels < WIDTH, 0.0).to(tl.float32)
    squares = values * values
    tl.store(out + 2 * token, tl.sum(tl.where(channels < SPLIT, squares, 0.0)) / SPLIT)
    tl.store(out + 2 * token + 1, tl.sum(tl.where(channels < SPLIT, 0.0, squares)) / tl.maximum(WIDTH - SPLIT, 1))


@triton.jit
def _scale_parts(
    x: tl.tensor, stride: tl.tensor, squares: tl.tensor, weight: tl.tensor, share: tl.tensor, eps: tl.tensor,
    SPLIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    places = x + token * stride + channels
    live = channels < WIDTH
    mean = tl.where(channels < SPLIT, tl.load(squares + 2 * token), tl.load(squares + 2 * token + 1)) * share
    values = tl.load(places, live).to(tl.float32) * tl.rsqrt(mean + eps) * tl.load(weight + channels, live)
    tl.store(places, values.to(x.dtype.element_ty), live)
