"""Products of single tokens with a matrix, without the tensor cores.

A program takes a few whole rows of weights, so a small matrix still fills the GPU and no partial sums are left to add.
"""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs, can_overlap
from modeling.kernels.triton.unpacking import load_weights, matrix_arguments, prefetch_rows, scale_rows
from modeling.matrix import Matrix


class RowTile(NamedTuple):
    outputs: int
    inputs: int
    warps: int


def choose_row_tile(matrix: Matrix, role: Literal["dense", "up", "down"]) -> RowTile:
    inputs = triton.next_power_of_2(matrix.num_inputs)
    if role == "down" and inputs <= 256:
        return RowTile(32, inputs, 8) if matrix.format == "fp8" else RowTile(16, inputs, 2)
    if inputs > 4096:
        return RowTile(4, 2048, 2) if role == "up" else RowTile(4, 1024, 4)
    return RowTile(max(4096 // max(inputs, 256), 2 if role == "up" else 1), inputs, 4)


def _arguments(matrix: Matrix, tile: RowTile) -> dict[str, Any]:
    launch = {"TILE_OUT": tile.outputs, "num_warps": tile.warps, "launch_pdl": can_overlap()}
    return matrix_arguments(matrix, tile.inputs) | launch


def matvec(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    tile = choose_row_tile(matrix, "dense")
    out = x.new_empty(len(x), matrix.num_outputs, dtype=dtype)
    _matvec[len(x), triton.cdiv(matrix.num_outputs, tile.outputs)](x, x.stride(0), out, **_arguments(matrix, tile))
    return out


def run_unsorted_experts(
    x: Tensor, gate_up: Matrix, down: Matrix, chosen: Tensor, shares: Tensor, first: int, base: Tensor | None
) -> Tensor:
    """`run_experts` for so few tokens that two seldom choose one expert."""
    top_k = chosen.shape[1]
    inner = x.new_empty(chosen.numel(), down.num_inputs)
    tile = choose_row_tile(gate_up, "up")
    _gate_up[triton.cdiv(gate_up.num_outputs, tile.outputs), chosen.numel()](
        x, x.stride(0), inner, chosen, first, EXPERTS=len(down.data), TOP_K=top_k, **_arguments(gate_up, tile)
    )
    out = x.new_empty(len(x), down.num_outputs)
    tile = choose_row_tile(down, "down")
    _down[triton.cdiv(down.num_outputs, tile.outputs), len(x)](
        inner, out, base, chosen, shares, first, EXPERTS=len(down.data), TOP_K=top_k, **_arguments(down, tile)
    )
    return out


@triton.jit
def _products(
    x: tl.tensor, is_live: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor,
    FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [rows, TILE_IN], whose rows sum to the products. Zeros unless `is_live`."""
    STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
    total = tl.zeros((rows.shape[0], TILE_IN), tl.float32)
    for step in tl.range(STEPS, loop_unroll_factor=min(STEPS, 8)):
        columns = step * TILE_IN + tl.arange(0, TILE_IN)[None, :]
        values = tl.load(x + columns, columns < tl.where(is_live, INPUTS, 0), 0.0).to(tl.float32)
        total += load_weights(data, scale, rows, step, tl.float32, FORMAT, INPUTS, GROUP, RUN, TILE_IN) * values
    return scale_rows(total, row_scale, rows)


@triton.jit
def _matvec(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    first = tl.program_id(1) * TILE_OUT
    prefetch_rows(data, scale, first, TILE_OUT, FORMAT, OUTPUTS, INPUTS, GROUP)
    await_inputs()
    outputs = first + tl.arange(0, TILE_OUT)
    rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)
    total = _products(x + token * x_stride, True, data, scale, row_scale, rows, FORMAT, INPUTS, GROUP, RUN, TILE_IN)
    tl.store(out + token * OUTPUTS + outputs, tl.sum(total, 1), outputs < OUTPUTS)


@triton.jit(do_not_specialize=["first_expert"])
def _gate_up(
    x: tl.tensor, x_stride: tl.tensor, inner: tl.tensor, chosen: tl.tensor, first_expert: tl.tensor,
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
    # `chosen` is ready: the kernel before this one has waited for it.
    for choice in tl.static_range(TOP_K):
        early = tl.load(chosen + token * TOP_K + choice) - first_expert
        if (early >= 0) & (early < EXPERTS):
            first = early * OUTPUTS + tl.program_id(0) * TILE_OUT
            prefetch_rows(data, scale, first, TILE_OUT, FORMAT, EXPERTS * OUTPUTS, INPUTS, GROUP)
    await_inputs()
    outputs = tl.program_id(0) * TILE_OUT + tl.arange(0, TILE_OUT)
    total = tl.zeros((TILE_OUT, TILE_IN), tl.float32)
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
