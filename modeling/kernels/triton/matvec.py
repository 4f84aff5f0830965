"""Products of single tokens with a matrix, without the tensor cores.

A program takes a few whole rows of weights, so a small matrix still fills the GPU and no partial sums are left to add.
"""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs, can_overlap, prefetch
from modeling.kernels.triton.unpacking import (
    load_data,
    load_scales,
    load_weights,
    matrix_arguments,
    prefetch_rows,
    scale_rows,
)
from modeling.matrix import Matrix
from modeling.streams import Pending

_MOST_AHEAD = 2 << 20  # bytes of an expert's second matrix that are brought into the L2 cache during its first


class RowTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int


def choose_row_tile(matrix: Matrix, role: Literal["dense", "up", "down"]) -> RowTile:
    inputs = triton.next_power_of_2(matrix.num_inputs)
    if matrix.format == "int4":
        return RowTile(8, min(inputs, 2048), 1 if inputs <= 1024 else 2)
    if role == "down" and inputs <= 256:
        return RowTile(32, inputs, 16) if matrix.format == "fp8" else RowTile(16, inputs, 2)
    if inputs > 4096:
        return RowTile(4, 2048, 2) if role == "up" else RowTile(4, 1024, 4)
    return RowTile(max(4096 // max(inputs, 256), 2 if role == "up" else 1), inputs, 4)


def _arguments(matrix: Matrix, tile: RowTile) -> dict[str, Any]:
    launch = {"TILE_OUT": tile.outputs, "num_warps": tile.warps, "launch_pdl": can_overlap()}
    return matrix_arguments(matrix, tile.inputs) | launch


def matvec(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    tile = choose_row_tile(matrix, "dense")
    out = x.new_empty(len(x), matrix.num_outputs, dtype=dtype)
    # Only a grid's first axis may exceed 65,535, as a vocabulary does.
    _matvec[triton.cdiv(matrix.num_outputs, tile.outputs), len(x)](x, x.stride(0), out, **_arguments(matrix, tile))
    return out


def run_unsorted_experts(
    x: Tensor, gate_up: Matrix, down: Matrix, chosen: Tensor, shares: Tensor, first: int, base: Pending | None
) -> Tensor:
    """`run_experts` for so few tokens that two seldom choose one expert."""
    top_k = chosen.shape[1]
    inner = x.new_empty(chosen.numel(), down.num_inputs)
    tile = choose_row_tile(gate_up, "up")
    _gate_up[triton.cdiv(gate_up.num_outputs, tile.outputs), chosen.numel()](
        x, x.stride(0), inner, chosen, first, down.data.view(torch.uint8),
        NEXT_BYTES=min(down.data[0].nbytes, _MOST_AHEAD), NEXT_STRIDE=down.data[0].nbytes,
        EXPERTS=len(down.data), TOP_K=top_k, **_arguments(gate_up, tile),
    )  # fmt: skip
    out = x.new_empty(len(x), down.num_outputs)
    tile = choose_row_tile(down, "down")
    _down[triton.cdiv(down.num_outputs, tile.outputs), len(x)](
        inner, out, base and base.result().contiguous(), chosen, shares, first,
        EXPERTS=len(down.data), TOP_K=top_k, **_arguments(down, tile),
    )  # fmt: skip
    return out


@triton.constexpr_function
def _num_sums(format: str, num_inputs: int, run: int, tile_inputs: int) -> int:
    """That a row keeps: one for each input of a tile, or with INT4 in whole words, one for each run."""
    in_words = format == "int4" and run % 8 == 0 and num_inputs % 8 == 0
    return tile_inputs // run if in_words else tile_inputs


@triton.jit
def _products(
    x: tl.tensor, is_live: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [rows, any], whose rows sum to the products. Zeros unless `is_live`."""
    STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
    total = tl.zeros((rows.shape[0], _num_sums(FORMAT, INPUTS, RUN, TILE_IN)), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=min(STEPS, 8)):
        columns = step * TILE_IN + tl.arange(0, TILE_IN)[None, :]
        values = tl.load(x + columns, columns < tl.where(is_live, INPUTS, 0), 0.0).to(tl.float32)
        if total.shape[1] < TILE_IN:
            words = load_data(data.to(tl.pointer_type(tl.int32)), rows, step, INPUTS // 8, TILE_IN // 8)
            factors = load_scales(scale, rows, step, INPUTS, GROUP, RUN, TILE_IN)
            total += _int4_products(words, values, RUN) * factors.to(tl.float32)
        else:
            total += load_weights(data, scale, rows, step, tl.float32, FORMAT, INPUTS, GROUP, RUN, TILE_IN) * values
    return scale_rows(total, row_scale, rows)


@triton.jit
def _int4_products(words: tl.tensor, values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[rows, runs], before the scales, at two instructions a weight: a mask and a multiply-add.

    The j-th code of a half word, left alone in a float32, is the subnormal code * 16**j / 2**149.
    """
    ROWS: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = values.shape[1]
    halves = tl.interleave(words, words >> 16)
    even = tl.interleave(halves & 0x000F, halves & 0x0F00)
    odd = tl.interleave(halves & 0x00F0, halves & 0xF000)
    codes = tl.interleave(even, odd).to(tl.float32, bitcast=True)
    powers = (127 + 100 - tl.arange(0, WIDTH)[None, :] % 4 * 4) << 23  # 2**100 / 16**j
    products = codes * (values * powers.to(tl.float32, bitcast=True))
    sums = tl.sum(products.reshape(ROWS, WIDTH // RUN, RUN), 2) * 2.0**49
    return sums - 8 * tl.sum(values.reshape(1, WIDTH // RUN, RUN), 2)


@triton.jit
def _matvec(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(1)
    first = tl.program_id(0) * TILE_OUT
    prefetch_rows(data, scale, first, TILE_OUT, FORMAT, OUTPUTS, INPUTS, GROUP)
    await_inputs()
    outputs = first + tl.arange(0, TILE_OUT)
    rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    total = _products(x + token * x_stride, True, data, scale, row_scale, rows, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
    tl.store(out + token * OUTPUTS + outputs, tl.sum(total, 1), outputs < OUTPUTS)


@triton.jit(do_not_specialize=["first_expert"])
def _gate_up(
    x: tl.tensor, x_stride: tl.tensor, inner: tl.tensor, chosen: tl.tensor, first_expert: tl.tensor,
    next_data: tl.tensor, NEXT_BYTES: tl.constexpr, NEXT_STRIDE: tl.constexpr,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    pair = tl.program_id(1)
    expert = tl.load(chosen + pair).to(tl.int64) - first_expert
    if (expert < 0) | (expert >= EXPERTS):
        return
    WIDTH: tl.constexpr = OUTPUTS // 2
    rows = tl.minimum(tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT), OUTPUTS - 1)
    rows = expert * OUTPUTS + rows // 2 + rows % 2 * WIDTH  # each gate row, then its up row
    total = _products(
        x + pair // TOP_K * x_stride, True, data, scale, row_scale, rows, FORMAT, INPUTS, GROUP, RUN, TILE_IN
    )
    SHARE: tl.constexpr = NEXT_BYTES // ((OUTPUTS + TILE_OUT - 1) // TILE_OUT)
    prefetch(next_data + expert * NEXT_STRIDE + tl.program_id(0) * SHARE, SHARE)
    gate, up = tl.sum(total, 1).reshape(TILE_OUT // 2, 2).split()
    outputs = tl.program_id(0) * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)
    tl.store(inner + pair * WIDTH + outputs, gate * tl.sigmoid(gate) * up, outputs < WIDTH)


@triton.jit(do_not_specialize=["first_expert"])
def _down(
    inner: tl.tensor, out: tl.tensor, base: tl.tensor, chosen: tl.tensor, shares: tl.tensor, first_expert: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(1)
    await_inputs()
    outputs = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    total = tl.zeros((TILE_OUT, _num_sums(FORMAT, INPUTS, RUN, TILE_IN)), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=TOP_K if INPUTS <= TILE_IN else 1):
        pair = token * TOP_K + choice
        expert = tl.load(chosen + pair).to(tl.int64) - first_expert
        is_held = (expert >= 0) & (expert < EXPERTS)
        # No branch, so that all the loads are in flight at once. A choice that is not held reads one row over and over.
        rows = tl.where(is_held, expert * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1), 0)
        products = _products(
            inner + pair * INPUTS, is_held, data, scale, row_scale, rows, FORMAT, INPUTS, GROUP, RUN, TILE_IN
        )
        total += products * tl.where(is_held, tl.load(shares + pair), 0.0)
    sums = tl.sum(total, 1)
    if base is not None:
        sums += tl.load(base + token * OUTPUTS + outputs, outputs < OUTPUTS)
    tl.store(out + token * OUTPUTS + outputs, sums, outputs < OUTPUTS)
