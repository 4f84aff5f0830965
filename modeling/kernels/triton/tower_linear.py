"""The layers of `tower_linear.py`. Programs stay resident and take tiles in turn, which the copy engine feeds."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from modeling.device import is_hopper
from modeling.kernels.tower_linear import FP8_MAX, Fp8Rows
from modeling.kernels.triton.activation import silu_gate

_TILE = 128  # rows, and gated outputs
_BAND = 8  # tiles of rows that pass over the weights together, and share them in the L2 cache


@triton.jit
def _quantise(
    x: tl.tensor, residual: tl.tensor, gains: tl.tensor, out: tl.tensor, scales: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK)
    places = row * WIDTH + channels
    inside = channels < WIDTH
    values = tl.load(x + places, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + places, inside, 0.0)
        tl.store(residual + places, values, inside)
    values = values.to(tl.float32)
    norm = 1.0
    if gains is not None:
        norm = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        values *= tl.load(gains + channels, inside, 0.0)
    scale = tl.maximum(tl.max(tl.abs(values)) * norm, 1e-12) / MOST
    tl.store(out + places, values * (norm / scale), inside)
    tl.store(scales + row, scale)


def quantise_rows(x: Tensor, residual: Tensor | None = None, gains: Tensor | None = None, eps: float = 0.0) -> Fp8Rows:
    out = Fp8Rows(torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32))
    block = triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 2048, 1), 8)
    _quantise[(len(x),)](x, residual, gains, *out, eps, x.shape[1], block, FP8_MAX, num_warps=warps)
    return out


@triton.jit
def _finish(
    products: tl.tensor, row_scale: tl.tensor, scales: tl.tensor, bias: tl.tensor, columns: tl.tensor, valid: tl.tensor,
) -> tl.tensor:  # fmt: skip
    if scales is not None:
        products *= row_scale * tl.load(scales + columns, valid, 0.0)[None, :]
    if bias is not None:
        products += tl.load(bias + columns, valid, 0.0).to(tl.float32)[None, :]
    return products


@triton.jit(do_not_specialize=["num_rows"])
def _gated_linear(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, bias: tl.tensor, row_scales: tl.tensor, scales: tl.tensor,
    num_rows: tl.tensor, INPUTS: tl.constexpr, HALF: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    BAND: tl.constexpr, HAS_TANH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has the same columns of both halves of the outputs, so that each gate meets the value that it gates."""
    down, across = tl.cdiv(num_rows, TILE), tl.cdiv(HALF, TILE)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        top = tile // (across * BAND) * BAND
        inside = tile % (across * BAND)
        height = tl.minimum(down - top, BAND)
        row, column = (top + inside % height) * TILE, inside // height * TILE
        products = tl.zeros([TILE, 2 * TILE], tl.float32)
        for step in range(tl.cdiv(INPUTS, DEPTH)):
            weights = weight.load([0, column, step * DEPTH]).reshape(2 * TILE, DEPTH)
            products = tl.dot(x.load([row, step * DEPTH]), weights.T, products)

        rows, columns = row + tl.arange(0, TILE), column + tl.arange(0, TILE)
        row_scale = 1.0
        if scales is not None:
            row_scale = tl.load(row_scales + rows, rows < num_rows, 0.0)[:, None]
        gate, up = products.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        gate = _finish(gate, row_scale, scales, bias, columns, columns < HALF)
        up = _finish(up, row_scale, scales, bias, HALF + columns, columns < HALF)
        if HAS_TANH:  # one instruction in place of an exponential and a division; the interpreter lacks it
            gate *= 0.5
            gate += gate * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [gate], tl.float32, True, 1)
        else:
            gate *= tl.sigmoid(gate)
        out.store([row, column], (gate * up).to(out.dtype))


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The copy engine moves rows of whole 16 bytes, and the tiles are sized for Hopper's shared memory.
    fits = x.element_size() == 2 and x.shape[1] % 8 == len(weight) % 16 == 0
    if not fits or (x.is_cuda and not is_hopper(x.device)):
        return silu_gate(F.linear(x, weight, bias))
    return _launch(x, None, weight, None, bias, x.dtype)


def fp8_linear(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    if gated:
        return _launch(x, x_scales, weight, scales, bias, torch.bfloat16)
    return torch._scaled_mm(
        x, weight.T, x_scales[:, None], scales[None], bias, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def _launch(
    x: Tensor, x_scales: Tensor | None, weight: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    half = len(weight) // 2
    num_inputs = x.shape[1]
    depth = 128 // x.element_size()
    out = x.new_empty(len(x), half, dtype=dtype)
    num_tiles = triton.cdiv(len(x), _TILE) * triton.cdiv(half, _TILE)
    num_cores = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    _gated_linear[(min(num_tiles, num_cores),)](
        TensorDescriptor.from_tensor(x, [_TILE, depth]),
        TensorDescriptor.from_tensor(weight.view(2, half, num_inputs), [2, _TILE, depth]),
        TensorDescriptor.from_tensor(out, [_TILE, _TILE]),
        bias, x_scales, scales, len(x), num_inputs, half, _TILE, depth, _BAND, x.is_cuda, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out
