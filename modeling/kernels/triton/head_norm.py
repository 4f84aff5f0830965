"""The norm of `head_norm.py`. A program takes a few heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs, can_overlap

_ELEMENTS = 1024  # a program


def norm_heads(x: Tensor, gains: Tensor, eps: float, gate: Tensor | None = None) -> None:
    num_tokens, num_heads, width = x.shape
    assert x[0].is_contiguous() and gains.is_contiguous() and (gate is None or gate[0].is_contiguous())
    block = triton.next_power_of_2(width)
    heads = max(1, _ELEMENTS // block)
    _norm_heads[num_tokens, triton.cdiv(num_heads, heads)](
        x, x.stride(0), gains, gate, 0 if gate is None else gate.stride(0), eps,
        NUM_HEADS=num_heads, WIDTH=width, HEADS=heads, BLOCK=block, num_warps=2, launch_pdl=can_overlap(),
    )  # fmt: skip


@triton.jit
def _norm_heads(
    x: tl.tensor, x_stride: tl.tensor, gains: tl.tensor, gate: tl.tensor, gate_stride: tl.tensor, eps: tl.tensor,
    NUM_HEADS: tl.constexpr, WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    places = heads * WIDTH + channels
    inside = (heads < NUM_HEADS) & (channels < WIDTH)
    values = tl.load(x + token * x_stride + places, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps) * tl.load(gains + places, inside, 0.0)
    if gate is not None:
        opening = tl.load(gate + token * gate_stride + places, inside, 0.0).to(tl.float32)
        values *= opening * tl.sigmoid(opening)
    tl.store(x + token * x_stride + places, values, inside)
