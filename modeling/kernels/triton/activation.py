"""The gated activations of `activation.py`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.overlap import await_inputs, can_overlap


def silu_gate(x: Tensor) -> Tensor:
    rows = as_rows(x)
    width = x.shape[-1] // 2
    block = 1024
    out = x.new_empty(*x.shape[:-1], width)
    _silu_gate[len(rows), triton.cdiv(width, block)](
        rows, rows.stride(0), out, WIDTH=width, BLOCK=block, launch_pdl=can_overlap()
    )
    return out


@triton.jit
def _silu_gate(x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < WIDTH
    gate = tl.load(x + row * x_stride + channels, inside).to(tl.float32)
    up = tl.load(x + row * x_stride + WIDTH + channels, inside).to(tl.float32)
    tl.store(out + row * WIDTH + channels, gate * tl.sigmoid(gate) * up, inside)
