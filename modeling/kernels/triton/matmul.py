"""Products with a matrix that stays packed in memory.

Tiles are [outputs, tokens], with the weights on the left: the tensor cores take their left operand from registers,
where it is unpacked, and accept as few as 8 columns on the right.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from modeling.kernels.triton.norm import as_rows
from modeling.matrix import Matrix

MAX_PACKED_TOKENS = 256  # beyond this, unpacking once for cuBLAS is faster
MAX_SPLITS = 8
WARPS = 1056  # enough loads in flight to fill the memory bus: eight warps on each of an H100's multiprocessors


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(num_tokens: int, matrix: Matrix, dtype: torch.dtype) -> Tile:
    """The tile for about `num_tokens` tokens a matrix."""
    if dtype == torch.float32:
        return Tile(16, 64, 32, 4, 2)
    tokens, fp8 = min(max(triton.next_power_of_2(num_tokens), 8), 256), matrix.format == "fp8"
    if matrix.format == "plain":
        return Tile(16, 64, 128, 4, 4) if tokens <= 16 else Tile(max(tokens, 64), 128, 64, 8, 4)
    # 8 tokens, or 2 warps, make Triton use the older matrix instruction, which is much the faster for few tokens.
    if tokens == 8:
        return Tile(8, 64 if fp8 else 128, 256, 4, 3)
    if tokens <= 32:
        return Tile(tokens, 64, 128 if fp8 else 256, 2, 3)
    if fp8 and matrix.group < 128:
        tokens = min(tokens, 128)  # the largest tile leaves shared memory for one scale a row
    return Tile(tokens, 128, 128, 4 if tokens == 64 else 8, 3)


def matrix_arguments(matrix: Matrix, tile: Tile) -> dict[str, Any]:
    """What every kernel that reads a matrix is told about it."""
    parts = {"data": matrix.data, "scale": matrix.scale, "row_scale": matrix.row_scale}
    return {name: None if part is None else part.contiguous() for name, part in parts.items()} | {
        "FORMAT": matrix.format,
        "OUTPUTS": matrix.num_outputs,
        "INPUTS": matrix.num_inputs,
        "GROUP": matrix.group,
        "RUN": math.gcd(matrix.group, tile.inputs),  # this many neighbouring inputs of a tile share a scale
        "TILE_OUT": tile.outputs,
        "TILE_IN": tile.inputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    rows = as_rows(x)
    if len(rows) > MAX_PACKED_TOKENS:
        return F.linear(x, unpack(matrix, x.dtype))
    tile = choose_tile(len(rows), matrix, x.dtype)
    grid = triton.cdiv(len(rows), tile.tokens), triton.cdiv(matrix.num_outputs, tile.outputs)
    num_warps = max(1, math.prod(grid)) * tile.warps
    splits = max(1, min(WARPS // num_warps, matrix.num_inputs // (4 * tile.inputs), MAX_SPLITS))
    parts = x.new_empty(len(rows), splits, matrix.num_outputs, dtype=x.dtype if splits == 1 else torch.float32)
    _matmul[(*grid, splits)](
        rows, rows.stride(0), parts, len(rows), TILE_TOKENS=tile.tokens, **matrix_arguments(matrix, tile)
    )
    return (parts if splits == 1 else add_parts(parts, x.dtype)).view(*x.shape[:-1], matrix.num_outputs)


def unpack(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    tile = Tile(0, 16, 256, 4, 1)
    out = matrix.data.new_empty(matrix.num_outputs, matrix.num_inputs, dtype=dtype)
    grid = triton.cdiv(matrix.num_inputs, tile.inputs), triton.cdiv(matrix.num_outputs, tile.outputs)
    _unpack[grid](out, **matrix_arguments(matrix, tile))
    return out


def add_parts(parts: Tensor, dtype: torch.dtype, shares: Tensor | None = None) -> Tensor:
    """Sums [tokens, parts, width] over its parts, in a fixed order. A part whose share is 0 is not read."""
    num_tokens, num_parts, width = parts.shape
    out = parts.new_empty(num_tokens, width, dtype=dtype)
    _add_parts[num_tokens, triton.cdiv(width, 512)](
        parts, shares, out, num_parts,
        WIDTH=width, PARTS=max(MAX_SPLITS, triton.next_power_of_2(num_parts)), BLOCK=512, num_warps=2,
    )  # fmt: skip
    return out


@triton.jit
def _load_columns(pointers: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, EVEN: tl.constexpr) -> tl.tensor:
    if EVEN:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (columns < COUNT)[None, :], 0.0)


@triton.jit
def _halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each int32 as two neighbouring bfloat16 values, which the GPU then adds and multiplies in one instruction."""
    if dtype == tl.float32:
        return tl.interleave(words << 16, words & -0x10000).to(dtype, bitcast=True)
    else:
        return tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def _load_scales(
    scale: tl.tensor, rows: tl.tensor, step: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, runs] at the `step`-th tile of inputs, and zeros past the last input."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    if RUN == GROUP:
        groups = step * (TILE_IN // RUN) + tl.arange(0, TILE_IN // RUN)
    else:
        groups = (step * TILE_IN + tl.arange(0, TILE_IN // RUN) * RUN) // GROUP
    return _load_columns(scale + rows[:, None] * GROUPS + groups[None, :], groups, GROUPS, INPUTS % TILE_IN == 0)


@triton.jit
def _load_data(data: tl.tensor, rows: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    columns = step * TILE + tl.arange(0, TILE)
    return _load_columns(data + rows[:, None] * WIDTH + columns[None, :], columns, WIDTH, WIDTH % TILE == 0)


@triton.jit
def _weights(
    data: tl.tensor, scale: tl.tensor, rows: tl.tensor, step: tl.tensor, dtype: tl.constexpr,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of `rows` (int64) at the `step`-th tile of inputs, before `row_scale`. Zeros past the last input."""
    if FORMAT == "plain":
        return _load_data(data, rows, step, INPUTS, TILE_IN)
    else:
        factors = _load_scales(scale, rows, step, INPUTS, GROUP, RUN, TILE_IN)
        if FORMAT == "fp8":
            values = _load_data(data, rows, step, INPUTS, TILE_IN).to(tl.float32)
        else:
            # Converting integers is slower than memory, so a byte's codes are laid into the bits of two floats instead.
            codes = _load_data(data, rows, step, INPUTS // 2, TILE_IN // 2).to(tl.int32) * 0x1001 & 0x000F000F
            if FORMAT == "int4":
                values = _halves(codes | 0x43004300, dtype) - 136  # 128 + code
            else:
                # 0x81C081C0: with the sign on top and the rest around the binary point, it reads as value / 2**126.
                values = _halves(codes * 0x1040 & -0x7E3F7E40, dtype) * 2.0**126
                factors = factors.to(tl.float32).to(dtype)
        if RUN < TILE_IN:
            factors = factors[:, :, None].broadcast_to(rows.shape[0], TILE_IN // RUN, RUN).reshape(values.shape)
        return (values * factors).to(dtype)


@triton.jit
def _await_products() -> None:
    """Triton 3.6 lets a loop unpack into registers that Hopper's tensor cores are still reading (its issue 9433)."""
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def multiply(
    x_rows: tl.tensor, live: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor,
    first_step: tl.tensor, last_step: tl.tensor,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [tokens, rows]: the live tokens at `x_rows` times the matrix's `rows`, over a range of input tiles."""
    dtype: tl.constexpr = x_rows.dtype.element_ty
    total = tl.zeros((rows.shape[0], live.shape[0]), tl.float32)
    for step in range(first_step, last_step):
        if FORMAT != "plain" and dtype != tl.float32 and live.shape[0] > 8 and tl.extra.cuda.num_warps() >= 4:
            _await_products()
        columns = step * TILE_IN + tl.arange(0, TILE_IN)
        wanted = live[:, None]
        if INPUTS % TILE_IN != 0:
            wanted = wanted & (columns < INPUTS)[None, :]
        x = tl.load(x_rows[:, None] + columns[None, :], wanted, 0.0)
        weights = _weights(data, scale, rows, step, dtype, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
        total = tl.dot(weights, x.T, total, input_precision="ieee")
    if row_scale is not None:
        total *= tl.load(row_scale + rows)[:, None]
    return total.T


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul(
    x: tl.tensor, x_stride: tl.tensor, parts: tl.tensor, num_tokens: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    outputs = tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT)
    split, splits = tl.program_id(2), tl.num_programs(2)
    STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
    live = tokens < num_tokens
    total = multiply(
        x + tokens * x_stride, live, data, scale, row_scale, tl.minimum(outputs, OUTPUTS - 1).to(tl.int64),
        split * STEPS // splits, (split + 1) * STEPS // splits, FORMAT, INPUTS, GROUP, RUN, TILE_IN,
    )  # fmt: skip
    targets = parts + (tokens[:, None] * splits + split) * OUTPUTS + outputs[None, :]
    tl.store(targets, total, live[:, None] & (outputs < OUTPUTS)[None, :])


@triton.jit
def _unpack(
    out: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT), OUTPUTS - 1).to(tl.int64)
    columns = step * TILE_IN + tl.arange(0, TILE_IN)
    values = _weights(data, scale, rows, step, out.dtype.element_ty, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
    if row_scale is not None:
        values *= tl.load(row_scale + rows)[:, None]
    tl.store(out + rows[:, None] * INPUTS + columns[None, :], values, (columns < INPUTS)[None, :])


@triton.jit(do_not_specialize=["num_parts"])
def _add_parts(
    parts: tl.tensor, shares: tl.tensor, out: tl.tensor, num_parts: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rows = token * num_parts + tl.arange(0, PARTS)[:, None]
    exists = tl.arange(0, PARTS)[:, None] < num_parts
    factors = exists.to(tl.float32) if shares is None else tl.load(shares + rows, exists, 0.0)
    values = tl.load(parts + rows * WIDTH + channels[None, :], (factors != 0) & (channels < WIDTH)[None, :], 0.0)
    tl.store(out + token * WIDTH + channels, tl.sum(values.to(tl.float32) * factors, 0), channels < WIDTH)
