"""The experts of `experts.py`, with no host synchronisation.

A pair is one choice of one token, numbered token * top_k + rank. Pairs are sorted by expert and cut into tiles of one
expert each, so that a single launch multiplies them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.matmul import add_parts, choose_tile, matrix_arguments, multiply
from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.routing import route
from modeling.matrix import Matrix

__all__ = ["route", "run_experts"]


def run_experts(x: Tensor, gate_up: Matrix, down: Matrix, chosen: Tensor, shares: Tensor, first: int = 0) -> Tensor:
    x, num_experts, num_pairs, top_k = as_rows(x), len(down.data), chosen.numel(), chosen.shape[1]
    # Half as much again as the mean, so that most experts fit one tile and are read once.
    tile = choose_tile(3 * num_pairs // (2 * num_experts), gate_up, x.dtype)
    num_tiles = min(num_pairs, num_pairs // tile.tokens + num_experts)
    order, tiles = x.new_empty(num_pairs, dtype=torch.int32), x.new_empty(num_tiles, 3, dtype=torch.int32)
    own_shares = x.new_empty(num_pairs, dtype=torch.float32)
    _sort[(num_experts,)](
        chosen.contiguous(), shares.contiguous(), own_shares, order, tiles, num_pairs, num_tiles, first,
        TILE_TOKENS=tile.tokens, BLOCK=1024,
    )  # fmt: skip

    def project(rows: Tensor, matrix: Matrix, pairs_per_row: int, *, gated: bool) -> Tensor:
        out = x.new_empty(num_pairs, matrix.num_outputs // (2 if gated else 1))
        # The tiles of a band run together, so that those of one expert find its weights in the L2 cache.
        band = 8 if num_pairs > num_experts * tile.tokens else 1
        _project[triton.cdiv(matrix.num_outputs, tile.outputs) * band, triton.cdiv(num_tiles, band)](
            rows, rows.stride(0), out, order, tiles, num_tiles, band,
            PAIRS_PER_ROW=pairs_per_row, GATED=gated, TILE_TOKENS=tile.tokens, **matrix_arguments(matrix, tile),
        )  # fmt: skip
        return out

    parts = project(project(x, gate_up, top_k, gated=True), down, 1, gated=False)
    return add_parts(parts.view(len(x), top_k, down.num_outputs), x.dtype, own_shares)


@triton.jit(do_not_specialize=["num_pairs", "num_tiles", "first"])
def _sort(
    chosen: tl.tensor, shares: tl.tensor, own_shares: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_pairs: tl.tensor, num_tiles: tl.tensor, first: tl.tensor, TILE_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program an expert: lists its pairs in `order`, and its (expert, begin, end) in `tiles`.

    `own_shares` becomes `shares` with zeros for the choices that are not held here.
    """
    expert, num_experts, lanes = tl.program_id(0), tl.num_programs(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, num_pairs, BLOCK):
        pairs = start + lanes
        own = tl.load(chosen + pairs, pairs < num_pairs, -1) - first
        earlier += ((own >= 0) & (own < expert)).to(tl.int32)
        if start // BLOCK % num_experts == expert:
            share = tl.load(shares + pairs, (own >= 0) & (own < num_experts), 0.0)
            tl.store(own_shares + pairs, share, pairs < num_pairs)
    begin = tl.sum(earlier)
    end = begin
    for start in range(0, num_pairs, BLOCK):
        pairs = start + lanes
        mine = (tl.load(chosen + pairs, pairs < num_pairs, -1) - first == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pairs, mine != 0)
        end += tl.sum(mine)
    # n pairs of e experts never need more than min(n, n // TILE_TOKENS + e) tiles. Placing each expert at that bound
    # needs no count of the others' tiles, and leaves a few empty ones.
    first_tile = tl.minimum(begin, begin // TILE_TOKENS + expert)
    last_tile = tl.where(expert == num_experts - 1, num_tiles, tl.minimum(end, end // TILE_TOKENS + expert + 1))
    for start in range(first_tile, last_tile, BLOCK):
        indices = start + lanes
        tl.store(tiles + 3 * indices, expert, indices < last_tile)
        tl.store(tiles + 3 * indices + 1, begin + (indices - first_tile) * TILE_TOKENS, indices < last_tile)
        tl.store(tiles + 3 * indices + 2, end, indices < last_tile)


@triton.jit(do_not_specialize=["num_tiles", "band"])
def _project(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor, band: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    tile, column = tl.program_id(1) * band + tl.program_id(0) % band, tl.program_id(0) // band
    if tile >= num_tiles:
        return
    expert, begin, end = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1), tl.load(tiles + 3 * tile + 2)
    if begin >= end:
        return
    # An expert's last few pairs would waste most of a large tile.
    if TILE_TOKENS >= 128 and end - begin <= 32:
        _project_tile(
            x, x_stride, out, order + begin, end - begin, expert, column, data, scale, row_scale,
            FORMAT, OUTPUTS, INPUTS, GROUP, RUN, PAIRS_PER_ROW, GATED, 32, TILE_OUT, TILE_IN,
        )  # fmt: skip
    else:
        _project_tile(
            x, x_stride, out, order + begin, end - begin, expert, column, data, scale, row_scale,
            FORMAT, OUTPUTS, INPUTS, GROUP, RUN, PAIRS_PER_ROW, GATED, TILE_TOKENS, TILE_OUT, TILE_IN,
        )  # fmt: skip


@triton.jit
def _project_tile(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, order: tl.tensor, num_pairs: tl.tensor,
    expert: tl.tensor, column: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    live = tl.arange(0, TILE_TOKENS) < num_pairs
    pairs = tl.load(order + tl.arange(0, TILE_TOKENS), live, 0).to(tl.int64)
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    outputs = column * TILE_OUT + tl.arange(0, TILE_OUT)
    rows = tl.minimum(outputs, OUTPUTS - 1)
    if GATED:
        rows = rows // 2 + rows % 2 * WIDTH  # each gate row, then its up row
    total = multiply(
        x + pairs // PAIRS_PER_ROW * x_stride, live, data, scale, row_scale, expert.to(tl.int64) * OUTPUTS + rows,
        0, (INPUTS + TILE_IN - 1) // TILE_IN, FORMAT, INPUTS, GROUP, RUN, TILE_IN,
    )  # fmt: skip
    if GATED:
        gate, up = total.reshape(TILE_TOKENS, TILE_OUT // 2, 2).split()
        total = gate * tl.sigmoid(gate) * up
        outputs = column * (TILE_OUT // 2) + tl.arange(0, TILE_OUT // 2)
    tl.store(out + pairs[:, None] * WIDTH + outputs[None, :], total, live[:, None] & (outputs < WIDTH)[None, :])
