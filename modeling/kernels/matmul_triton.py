"""Products with a matrix that stays packed in memory.

Tiles are [outputs, tokens], with the weights on the left: the tensor cores take their left operand from registers,
where it is unpacked, and accept as few as 16 columns on the right.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.norm_triton import as_rows
from modeling.matrix import Matrix

MAX_PACKED_TOKENS = 256  # beyond this, unpacking once for cuBLAS is faster
MAX_SPLITS = 8
PROGRAMS = 528  # enough loads in flight to fill the memory bus: four programs on each of an H100's multiprocessors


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
    # Narrower tiles of 4-bit weights have too few bytes of scales to be fetched ahead.
    nibbles = matrix.format in ("int4", "nvfp4")
    if num_tokens <= 16:
        return Tile(16, 64, 128, 4, 4)
    if num_tokens <= 64:
        return Tile(64, 128, 128, 8, 3) if nibbles else Tile(64, 128, 64, 8, 4)
    tokens = 128 if num_tokens <= 128 else 256
    return Tile(tokens, 128, 128, 8, 3) if nibbles else Tile(tokens, 128, 64, 8, 4)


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
    splits = max(1, min(PROGRAMS // max(1, math.prod(grid)), matrix.num_inputs // (4 * tile.inputs), MAX_SPLITS))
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
def _int4(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Converting integers is slower than memory, so each byte is laid into the top of 16.0's mantissa instead."""
    bits = codes * 2**15 + 0x41800000
    low = (bits & 0x41878000).to(tl.float32, bitcast=True)  # 16 + nibble / 16
    high = (bits & 0x41F80000).to(tl.float32, bitcast=True)  # 16 + nibble
    return tl.interleave(tl.fma(low, factors * 16, factors * -264), tl.fma(high, factors, factors * -24))


@triton.jit
def _nvfp4(codes: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """An e2m1 code, moved to float16's sign and to either side of its binary point, reads as its value / 2**14."""
    low = ((codes << 9 & 0x0E00) | (codes << 12 & 0x8000)).to(tl.uint16)
    high = ((codes << 5 & 0x0E00) | (codes << 8 & 0x8000)).to(tl.uint16)
    low, high = low.to(tl.float16, bitcast=True).to(tl.float32), high.to(tl.float16, bitcast=True).to(tl.float32)
    return tl.interleave(low * (factors * 2.0**14), high * (factors * 2.0**14))


@triton.jit
def _weights(
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor, step: tl.tensor,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of `rows` (int64) at the `step`-th tile of inputs, and zeros past the last input."""
    EVEN: tl.constexpr = INPUTS % TILE_IN == 0
    PACK: tl.constexpr = 2 if FORMAT == "int4" or FORMAT == "nvfp4" else 1
    columns = step * (TILE_IN // PACK) + tl.arange(0, TILE_IN // PACK)
    values = _load_columns(data + rows[:, None] * (INPUTS // PACK) + columns[None, :], columns, INPUTS // PACK, EVEN)
    if FORMAT != "plain":
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        if RUN == GROUP:
            groups = step * (TILE_IN // RUN) + tl.arange(0, TILE_IN // RUN)
        else:
            groups = (step * TILE_IN + tl.arange(0, TILE_IN // RUN) * RUN) // GROUP
        factors = _load_columns(scale + rows[:, None] * GROUPS + groups[None, :], groups, GROUPS, EVEN).to(tl.float32)
        if row_scale is not None:
            factors *= tl.load(row_scale + rows)[:, None]
        if RUN < TILE_IN:
            factors = factors[:, :, None].broadcast_to(rows.shape[0], TILE_IN // RUN, RUN // PACK).reshape(values.shape)
        if FORMAT == "int4":
            values = _int4(values.to(tl.int32), factors)
        elif FORMAT == "nvfp4":
            values = _nvfp4(values.to(tl.int32), factors)
        else:
            values = values.to(tl.float32) * factors
    return values


@triton.jit
def multiply(
    x_rows: tl.tensor, live: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor,
    first_step: tl.tensor, last_step: tl.tensor,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [tokens, rows]: the live tokens at `x_rows` times the matrix's `rows`, over a range of input tiles."""
    total = tl.zeros((rows.shape[0], live.shape[0]), tl.float32)
    for step in range(first_step, last_step):
        columns = step * TILE_IN + tl.arange(0, TILE_IN)
        wanted = live[:, None]
        if INPUTS % TILE_IN != 0:
            wanted = wanted & (columns < INPUTS)[None, :]
        x = tl.load(x_rows[:, None] + columns[None, :], wanted, 0.0)
        weights = _weights(data, scale, row_scale, rows, step, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
        total = tl.dot(weights.to(x.dtype), x.T, total, input_precision="ieee")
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
    values = _weights(data, scale, row_scale, rows, step, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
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
