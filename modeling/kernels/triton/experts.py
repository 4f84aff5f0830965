"""The experts of `experts.py`. Pairs are sorted into tiles of one expert each, and one launch multiplies them all."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.fp8_experts import run_fp8_experts
from modeling.kernels.triton.int4_phases import input_at, split_phases, takes_phases
from modeling.kernels.triton.matmul import add_parts
from modeling.kernels.triton.matvec import run_unsorted_experts
from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.overlap import await_inputs
from modeling.kernels.triton.routing import route
from modeling.kernels.triton.sorting import SortedPairs, find_tile, num_programs, sort_pairs
from modeling.kernels.triton.tiles import (
    Tile,
    add_products,
    choose_tile,
    finish_products,
    fitted,
    load_inputs,
    multiply,
    tile_arguments,
)
from modeling.matrix import Matrix

__all__ = ["route", "run_experts"]

MAX_UNSORTED_TOKENS = 2
NARROW = 256  # inputs, as an expert has under tensor parallelism


class Tiling(NamedTuple):
    tile: Tile
    columns: int = 1  # tiles of outputs that a program takes in turn, with its tokens' whole rows in shared memory
    tail: int = 0  # a smaller tile of tokens, for an expert's last few
    band: int = 1  # tiles that run together, so that those of one expert find its weights in the L2 cache


def choose_tilings(tokens_each: int, gate_up: Matrix, down: Matrix, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    # Half as much again as the mean, so that most experts fit one tile and are read once.
    wanted = tokens_each if tokens_each <= 8 else 3 * tokens_each // 2
    tile = choose_tile(wanted, gate_up, dtype)
    has_tail = tile.tokens >= 128 or tokens_each > tile.tokens >= 64
    up = Tiling(tile, tail=32 if has_tail else 0, band=8 if tokens_each > 4 * tile.tokens else 1)
    if down.num_inputs > NARROW or dtype == torch.float32:
        return up, up
    if tokens_each == 0 and gate_up.format == "fp8":  # few programs, so each needs more loads in flight
        up = Tiling(fitted(tile._replace(inputs=512), gate_up))
    return up, _narrow_tiling(tokens_each, min(tile.tokens, 128 if this_card().is_hopper else 64), down)


def _narrow_tiling(tokens_each: int, tokens: int, down: Matrix) -> Tiling:
    tile = fitted(Tile(tokens, 64, NARROW, warps=2 if tokens == 16 else 4, stages=4 if tokens == 8 else 3), down)
    num_shares = 4 if 16 < tokens_each <= 64 else 8  # programs for each tile of pairs
    columns = 16 if tokens_each > 64 else triton.cdiv(down.num_outputs, tile.outputs * num_shares)
    return Tiling(tile, columns, tail=64 if tokens == 128 else 0)


def run_experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    shares: Tensor,
    first: int = 0,
    *,
    num_experts: int | None = None,
    base: Tensor | None = None,
    fp8_activations: bool = False,
) -> Tensor:
    x = as_rows(x)
    chosen = chosen.contiguous()
    shares = shares.contiguous()
    base = None if base is None else base.contiguous()
    tokens_each = chosen.numel() // (num_experts or len(down.data))
    if fp8_activations:
        return run_fp8_experts(x, gate_up, down, chosen, shares, first, base, tokens_each)
    if len(x) <= MAX_UNSORTED_TOKENS:
        return run_unsorted_experts(x, gate_up, down, chosen, shares, first, base)
    up_tiling, down_tiling = choose_tilings(tokens_each, gate_up, down, x.dtype)
    pairs = sort_pairs(chosen, shares, first, len(down.data), up_tiling.tile.tokens)
    if takes_phases(gate_up, x.dtype):
        x = split_phases(x, beside=True)
    top_k = chosen.shape[1]
    inner = project(
        x, gate_up, pairs, up_tiling, pairs_per_row=top_k, gated=True, phase_out=takes_phases(down, x.dtype)
    )
    if down_tiling.tile.tokens != up_tiling.tile.tokens:
        pairs = sort_pairs(chosen, shares, first, len(down.data), down_tiling.tile.tokens)
    parts = project(inner, down, pairs, down_tiling, pairs_per_row=1, gated=False, phase_out=False)
    return add_parts(parts.view(len(x), top_k, down.num_outputs), x.dtype, pairs.shares, base)


def project(
    x: Tensor, matrix: Matrix, pairs: SortedPairs, tiling: Tiling, *, pairs_per_row: int, gated: bool, phase_out: bool
) -> Tensor:
    """A row for each pair, phase by phase if `phase_out`. Those of experts that are not held here stay unwritten."""
    out = x.new_empty(len(pairs.order), matrix.num_outputs // 2 if gated else matrix.num_outputs)
    num_columns = triton.cdiv(matrix.num_outputs, tiling.tile.outputs * tiling.columns)
    _project[num_programs(pairs, num_columns, tiling.band),](
        x, x.stride(0), out, pairs.order, pairs.tiles, len(pairs.tiles), tiling.band,
        PAIRS_PER_ROW=pairs_per_row, GATED=gated, PHASE_OUT=phase_out, COLUMNS=tiling.columns, TAIL=tiling.tail,
        **tile_arguments(matrix, tiling.tile, x.dtype),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_tiles", "band"])
def _project(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor, band: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr, PHASED: tl.constexpr, PHASE_OUT: tl.constexpr,
    COLUMNS: tl.constexpr, TAIL: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    PROGRAMS: tl.constexpr = (OUTPUTS + TILE_OUT * COLUMNS - 1) // (TILE_OUT * COLUMNS)  # for each tile of pairs
    expert, begin, count, column = find_tile(tiles, num_tiles, band, PROGRAMS)
    if count <= 0:
        return
    if TAIL > 0 and count <= TAIL:
        _project_tile(
            x, x_stride, out, order + begin, count, expert * OUTPUTS, column * COLUMNS, data, scale, row_scale, FORMAT,
            OUTPUTS, INPUTS, GROUP, RUN, PAIRS_PER_ROW, GATED, PHASED, PHASE_OUT, COLUMNS, TAIL, TILE_OUT, TILE_IN,
        )  # fmt: skip
    else:
        _project_tile(
            x, x_stride, out, order + begin, count, expert * OUTPUTS, column * COLUMNS, data, scale, row_scale, FORMAT,
            OUTPUTS, INPUTS, GROUP, RUN, PAIRS_PER_ROW, GATED, PHASED, PHASE_OUT, COLUMNS, TILE_TOKENS, TILE_OUT,
            TILE_IN,
        )  # fmt: skip


@triton.jit
def _project_tile(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, order: tl.tensor, num_pairs: tl.tensor, first_row: tl.tensor,
    column: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr, PHASED: tl.constexpr, PHASE_OUT: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.arange(0, TILE_TOKENS)
    live = places < num_pairs
    pairs = tl.load(order + tl.minimum(places, num_pairs - 1)).to(tl.int64)
    x_rows = x + pairs // PAIRS_PER_ROW * x_stride
    if COLUMNS > 1:
        tl.static_assert(INPUTS <= TILE_IN)
        every = tl.full((TILE_TOKENS,), True, tl.int1)  # the last token again is faster here than a mask
        inputs = load_inputs(x_rows, every, 0, INPUTS, TILE_IN, PHASED)
        for index in range(COLUMNS):
            rows = first_row + _rows_of(column + index, OUTPUTS, GATED, PHASE_OUT, TILE_OUT)
            total = tl.zeros((TILE_OUT, TILE_TOKENS), tl.float32)
            total = add_products(total, inputs, data, scale, rows, 0, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASED)
            _store(out, pairs, live, column + index, finish_products(total, row_scale, rows, PHASED), OUTPUTS, GATED)
    else:
        rows = first_row + _rows_of(column, OUTPUTS, GATED, PHASE_OUT, TILE_OUT)
        STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
        total = multiply(
            x_rows, live, data, scale, row_scale, rows, 0, STEPS, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASED
        )
        _store(out, pairs, live, column, total, OUTPUTS, GATED)


@triton.jit
def _rows_of(
    column: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, PHASE_OUT: tl.constexpr, TILE_OUT: tl.constexpr
) -> tl.tensor:
    """If gated: eight gate rows, then their up rows. The tensor cores give one thread both of a pair."""
    places = column * TILE_OUT + tl.arange(0, TILE_OUT)
    if GATED:
        WIDTH: tl.constexpr = OUTPUTS // 2
        channels = tl.minimum(places // 16 * 8 + places % 8, WIDTH - 1)
        if PHASE_OUT:
            channels = input_at(channels, WIDTH)
        return channels + places // 8 % 2 * WIDTH
    else:
        return tl.minimum(places, OUTPUTS - 1)


@triton.jit
def _store(
    out: tl.tensor, pairs: tl.tensor, live: tl.tensor, column: tl.tensor, total: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    ROWS: tl.constexpr = total.shape[0] // 2 if GATED else total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    if GATED:
        gate, up = total.reshape(ROWS // 8, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
        total = (gate * tl.sigmoid(gate) * up).reshape(ROWS, TOKENS)
    outputs = column * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(out + pairs[None, :] * WIDTH + outputs, total.to(out.dtype.element_ty), live[None, :] & (outputs < WIDTH))
