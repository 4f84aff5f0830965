"""Reads tiles of a matrix that stays packed in memory. Every kernel that takes a `Matrix` goes through here."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.fp8 import readable, widen
from modeling.kernels.triton.overlap import await_inputs, can_overlap, prefetch
from modeling.matrix import NF4, Matrix


def matrix_arguments(matrix: Matrix, tile_inputs: int) -> dict[str, Any]:
    """What every kernel that reads a matrix is told about it."""
    parts = {"data": matrix.data, "scale": matrix.scale, "row_scale": matrix.row_scale}
    return {name: None if part is None else readable(part.contiguous()) for name, part in parts.items()} | {
        "FORMAT": "fp8_blocks" if matrix.in_blocks else matrix.format,
        "OUTPUTS": matrix.num_outputs,
        "INPUTS": matrix.num_inputs,
        "GROUP": matrix.group,
        "RUN": math.gcd(matrix.group, tile_inputs),  # this many neighbouring inputs of a tile share a scale
        "TILE_IN": tile_inputs,
    }


def unpack(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = matrix.data.new_empty(matrix.num_outputs, matrix.num_inputs, dtype=dtype)
    grid = triton.cdiv(matrix.num_inputs, 256), triton.cdiv(matrix.num_outputs, 16)
    _unpack[grid](out, TILE_OUT=16, launch_pdl=can_overlap(), **matrix_arguments(matrix, tile_inputs=256))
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
    if dtype == tl.bfloat16:
        return tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
    else:
        return tl.interleave(words << 16, words & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def load_scales(
    scale: tl.tensor, rows: tl.tensor, step: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[rows, runs] at the `step`-th tile of inputs, and zeros past the last input."""
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    if RUN == GROUP:
        groups = step * (TILE_IN // RUN) + tl.arange(0, TILE_IN // RUN)
    else:
        groups = (step * TILE_IN + tl.arange(0, TILE_IN // RUN) * RUN) // GROUP
    scales = _load_columns(scale + rows[:, None] * GROUPS + groups[None, :], groups, GROUPS, INPUTS % TILE_IN == 0)
    return widen(scales)


@triton.jit
def load_data(data: tl.tensor, rows: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    columns = step * TILE + tl.arange(0, TILE)
    return _load_columns(data + rows[:, None] * WIDTH + columns[None, :], columns, WIDTH, WIDTH % TILE == 0)


@triton.jit
def repeat(factors: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each column `COUNT` times in a row. A single column is left to broadcasting."""
    ROWS: tl.constexpr = factors.shape[0]
    COLUMNS: tl.constexpr = factors.shape[1]
    if COLUMNS > 1:
        factors = factors[:, :, None].broadcast_to(ROWS, COLUMNS, COUNT).reshape(ROWS, COLUMNS * COUNT)
    return factors


@triton.constexpr_function
def _nf4_value(code: int) -> float:
    return NF4[code]


@triton.jit
def _look_up_nf4(codes: tl.tensor, FIRST: tl.constexpr, BIT: tl.constexpr) -> tl.tensor:
    """float32, by a tree of choices on the codes' bits from `BIT` down. Those above have led to entry `FIRST`."""
    if BIT == 1:
        return tl.where(codes & 1 != 0, _nf4_value(FIRST + 1), _nf4_value(FIRST))
    else:
        upper = _look_up_nf4(codes, FIRST + BIT, BIT // 2)
        return tl.where(codes & BIT != 0, upper, _look_up_nf4(codes, FIRST, BIT // 2))


@triton.jit
def load_weights(
    data: tl.tensor, scale: tl.tensor, rows: tl.tensor, step: tl.tensor, dtype: tl.constexpr,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The values of `rows` (int64) at the `step`-th tile of inputs, before `scale_rows`. Zeros past the last input."""
    if FORMAT == "plain":
        return load_data(data, rows, step, INPUTS, TILE_IN).to(dtype)
    else:
        first_rows = rows // GROUP * GROUP if FORMAT == "fp8_blocks" else rows
        factors = load_scales(scale, first_rows, step, INPUTS, GROUP, RUN, TILE_IN)
        if FORMAT == "fp8" or FORMAT == "fp8_blocks":
            values = widen(load_data(data, rows, step, INPUTS, TILE_IN)).to(tl.float32)
        elif FORMAT == "nf4":
            pairs = load_data(data, rows, step, INPUTS // 2, TILE_IN // 2).to(tl.int32)
            values = tl.interleave(_look_up_nf4(pairs, 0, 8), _look_up_nf4(pairs >> 4, 0, 8))
        else:
            # Converting integers is slower than memory, so a byte's codes are laid into the bits of two floats instead.
            codes = load_data(data, rows, step, INPUTS // 2, TILE_IN // 2).to(tl.int32) * 0x1001 & 0x000F000F
            if FORMAT == "int4":
                values = _halves(codes | 0x43004300, dtype) - 136  # 128 + code
            elif FORMAT == "uint4":
                values = _halves(codes | 0x43004300, dtype)
                values -= repeat(((factors & 15) + 128).to(tl.float32).to(values.dtype), RUN)
                factors = (factors & -16).to(tl.float32, bitcast=True)
            else:
                # 0x81C081C0: with the sign on top and the rest around the binary point, it reads as value / 2**126.
                values = _halves(codes * 0x1040 & -0x7E3F7E40, dtype) * 2.0**126
            if FORMAT == "mxfp4":
                factors = ((factors.to(tl.int32) & 255) << 23).to(tl.float32, bitcast=True)
            factors = factors.to(tl.float32).to(values.dtype)
        return (values * repeat(factors, RUN)).to(dtype)


@triton.jit
def scale_rows(products: tl.tensor, row_scale: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Finishes float32 [rows, any], which was computed from `load_weights`."""
    if row_scale is not None:
        products *= tl.load(row_scale + rows)[:, None]
    return products


@triton.jit
def prefetch_rows(
    data: tl.tensor, scale: tl.tensor, first: tl.tensor, count: tl.tensor,
    FORMAT: tl.constexpr, num_rows: tl.tensor, INPUTS: tl.constexpr, GROUP: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = INPUTS if FORMAT == "plain" or FORMAT == "fp8" or FORMAT == "fp8_blocks" else INPUTS // 2
    count = tl.minimum(count, num_rows - first)
    prefetch(data + first.to(tl.int64) * WIDTH, count * WIDTH)
    if scale is not None and FORMAT != "fp8_blocks":
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        prefetch(scale + first.to(tl.int64) * GROUPS, count * GROUPS)


@triton.jit
def _unpack(
    out: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    step = tl.program_id(0)
    rows = tl.minimum(tl.program_id(1) * TILE_OUT + tl.arange(0, TILE_OUT), OUTPUTS - 1).to(tl.int64)
    columns = step * TILE_IN + tl.arange(0, TILE_IN)
    values = load_weights(data, scale, rows, step, out.dtype.element_ty, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
    values = scale_rows(values.to(tl.float32), row_scale, rows)
    await_inputs()
    tl.store(out + rows[:, None] * INPUTS + columns[None, :], values, (columns < INPUTS)[None, :])
