"""The norms of `norm.py`: one program a row, which it reads once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs_briefly, can_overlap


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, None, weight, None, eps, centre=False)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _launch(x, residual, weight, None, eps, centre=False)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _launch(x, None, weight, bias, eps, centre=True)


def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return _launch(x, residual, weight, bias, eps, centre=True)


def as_rows(x: Tensor) -> Tensor:
    """[rows, width] with adjacent channels; a view wherever one exists."""
    rows = x.flatten(0, -2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _launch(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, *, centre: bool
) -> Tensor:
    rows = as_rows(x)
    width = x.shape[-1]
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    residual_stride = 0
    if residual is not None:
        assert residual.stride(-1) == 1
        residual_stride = residual.view(rows.shape).stride(0)
    block = triton.next_power_of_2(width)
    _norm[(len(rows),)](
        rows, rows.stride(0), residual, residual_stride, weight, bias, out, eps,
        WIDTH=width, BLOCK=block, CENTRE=centre, num_warps=min(max(block // 512, 1), 16), launch_pdl=can_overlap(),
    )  # fmt: skip
    return out


@triton.jit
def _norm(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor, residual_stride: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CENTRE: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    inside = channels < WIDTH
    gains = tl.load(weight + channels, inside)
    await_inputs_briefly()
    values = tl.load(x + row * x_stride + channels, inside, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + row * residual_stride + channels
        total = (values + tl.load(stream, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(stream, total, inside)
        values = total.to(tl.float32)
    if CENTRE:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains.to(tl.float32)
    if bias is not None:
        values += tl.load(bias + channels, inside).to(tl.float32)
    tl.store(out + row * WIDTH + channels, values, inside)
