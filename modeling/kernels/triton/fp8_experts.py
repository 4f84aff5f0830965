"""Experts with FP8 activations: tokens are rounded in groups, and meet block-FP8 weights on the tensor cores.

Tiles are [tokens, 128 outputs]. A block of weights has one scale and a token one for each group, so each product joins
its sum in one multiply-add.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from modeling.kernels.experts import FP8_BLOCK
from modeling.kernels.triton.card import INTERPRETED, this_card
from modeling.kernels.triton.fp8 import narrow
from modeling.kernels.triton.matmul import add_parts
from modeling.kernels.triton.overlap import await_inputs, can_overlap, finish_beside
from modeling.kernels.triton.sorting import SortedPairs, find_tile, num_programs, sort_pairs
from modeling.matrix import Matrix
from modeling.streams import Pending

BLOCK = tl.constexpr(FP8_BLOCK)
TAIL = tl.constexpr(64)  # a smaller tile of tokens, for an expert's last few


class Rounded(NamedTuple):
    values: Tensor  # FP8 [rows, width]
    scales: Tensor  # float32 [rows, groups]


class Fp8Tiling(NamedTuple):
    tokens: int
    warps: int
    stages: int
    columns: int = 1  # blocks of outputs that a program takes in turn
    band: int = 1


def choose_fp8_tilings(tokens_each: int, down: Matrix) -> tuple[Fp8Tiling, Fp8Tiling]:
    if not this_card().is_hopper:
        return Fp8Tiling(64, 8, 2), Fp8Tiling(64, 4, 2, columns=8)
    if tokens_each <= 48:
        return Fp8Tiling(64, 8, 4), Fp8Tiling(64, 4, 2, columns=8)
    return Fp8Tiling(128, 8, 4), Fp8Tiling(128, 8, 3, columns=32 if down.num_inputs <= 2 * FP8_BLOCK else 1)


def run_fp8_experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    shares: Tensor,
    first: int,
    base: Pending | None,
    tokens_each: int,
) -> Tensor:
    top_k = chosen.shape[1]
    x = x.contiguous()
    up_tiling, down_tiling = choose_fp8_tilings(tokens_each, down)
    pairs = sort_pairs(chosen, shares, first, len(down.data), up_tiling.tokens)
    rounded = round_rows(x)
    if base:
        base.start()
    inner = project_up(rounded, gate_up, pairs, up_tiling, top_k)
    parts = project_down(inner, down, pairs, down_tiling, x.dtype)
    return add_parts(parts.view(len(x), top_k, down.num_outputs), x.dtype, pairs.shares, base)


def _new_rounded(like: Tensor, num_rows: int, width: int) -> Rounded:
    values = like.new_empty(num_rows, width, dtype=torch.float8_e4m3fn)
    return Rounded(values, like.new_empty(num_rows, width // FP8_BLOCK, dtype=torch.float32))


def _blocks(matrix: Matrix) -> TensorDescriptor:
    """For the copy engine, which needs no registers for addresses."""
    return TensorDescriptor.from_tensor(matrix.data.flatten(0, 1), [FP8_BLOCK, FP8_BLOCK])


def round_rows(x: Tensor) -> Rounded:
    """Of a contiguous `x`. It runs beside the kernel before it."""
    out = _new_rounded(x, *x.shape)
    num_groups = out.scales.numel()
    _round_rows[triton.cdiv(num_groups, 32),](x, *out, num_groups, GROUPS=32, launch_pdl=can_overlap())
    return out


def project_up(x: Rounded, gate_up: Matrix, pairs: SortedPairs, tiling: Fp8Tiling, top_k: int) -> Rounded:
    """The gated activation of each pair, in the sorted order."""
    width = gate_up.num_outputs // 2
    inner = _new_rounded(x.values, len(pairs.order), width)
    _project_up[num_programs(pairs, width // FP8_BLOCK, tiling.band),](
        *x, *inner, pairs.order, pairs.tiles, len(pairs.tiles), tiling.band, _blocks(gate_up), gate_up.scale,
        WIDTH=width, INPUTS=gate_up.num_inputs, TOP_K=top_k, TOKENS=tiling.tokens, STAGES=tiling.stages,
        num_warps=tiling.warps, launch_pdl=can_overlap(),
    )  # fmt: skip
    return inner


def project_down(inner: Rounded, down: Matrix, pairs: SortedPairs, tiling: Fp8Tiling, dtype: torch.dtype) -> Tensor:
    """A row for each pair, by its number."""
    out = inner.values.new_empty(len(pairs.order), down.num_outputs, dtype=dtype)
    num_columns = triton.cdiv(down.num_outputs, FP8_BLOCK * tiling.columns)
    _project_down[num_programs(pairs, num_columns, tiling.band),](
        *inner, out, pairs.order, pairs.tiles, len(pairs.tiles), tiling.band, _blocks(down), down.scale,
        OUTPUTS=down.num_outputs, INPUTS=down.num_inputs, COLUMNS=tiling.columns, TOKENS=tiling.tokens,
        STAGES=tiling.stages, num_warps=tiling.warps, launch_pdl=can_overlap(),
    )  # fmt: skip
    return out


@triton.jit
def _store_rounded(values: tl.tensor, scales: tl.tensor, groups: tl.tensor, live: tl.tensor, x: tl.tensor) -> None:
    """Each row of float32 `x` is one of the `groups`."""
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448
    rounded = narrow(x * (1 / scale)[:, None], tl.float8e4nv)
    tl.store(values + groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], rounded, live[:, None])
    tl.store(scales + groups, scale, live)


@triton.jit(do_not_specialize=["num_groups"])
def _round_rows(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, num_groups: tl.tensor, GROUPS: tl.constexpr
) -> None:
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    live = groups < num_groups
    places = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    rows = tl.load(x + places, live[:, None], 0.0, cache_modifier=".cg")
    _store_rounded(values, scales, groups, live, rows.to(tl.float32))
    finish_beside()


@triton.jit
def _load_group(
    values: tl.tensor, scales: tl.tensor, rows: tl.tensor, live: tl.tensor, group: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.load(values + rows[:, None] * INPUTS + group * BLOCK + tl.arange(0, BLOCK)[None, :], live[:, None], 0.0)
    return tokens, tl.load(scales + rows * (INPUTS // BLOCK) + group, live, 0.0)


@triton.jit
def _add_block(
    total: tl.tensor, tokens: tl.tensor, token_scales: tl.tensor, data: tl.tensor_descriptor, scale: tl.tensor,
    first_row: tl.tensor, group: tl.tensor, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    weights = data.load([first_row.to(tl.int32), group * BLOCK])
    factors = token_scales * tl.load(scale + first_row * (INPUTS // BLOCK) + group)
    products = tl.dot(tokens, weights.T)
    if total is None:
        return products * factors[:, None]
    elif INTERPRETED:
        return total + products * factors[:, None]
    else:
        # As assembly it stays in its place. The compiler would put it after the next product, and run out of registers.
        return tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [products, factors[:, None], total], tl.float32,
            is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["num_tiles", "band"])
def _project_up(
    x: tl.tensor, x_scales: tl.tensor, inner: tl.tensor, inner_scales: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor, band: tl.tensor, data: tl.tensor_descriptor, scale: tl.tensor,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, TOP_K: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    expert, begin, count, column = find_tile(tiles, num_tiles, band, WIDTH // BLOCK)
    if count <= 0:
        return
    if TOKENS > TAIL and count <= TAIL:
        _project_up_tile(
            x, x_scales, inner, inner_scales, order, expert, begin, count, column, data, scale,
            WIDTH, INPUTS, TOP_K, TAIL, STAGES,
        )  # fmt: skip
    else:
        _project_up_tile(
            x, x_scales, inner, inner_scales, order, expert, begin, count, column, data, scale,
            WIDTH, INPUTS, TOP_K, TOKENS, STAGES,
        )  # fmt: skip


@triton.jit
def _project_up_tile(
    x: tl.tensor, x_scales: tl.tensor, inner: tl.tensor, inner_scales: tl.tensor, order: tl.tensor, expert: tl.tensor,
    begin: tl.tensor, count: tl.tensor, column: tl.tensor, data: tl.tensor_descriptor, scale: tl.tensor,
    WIDTH: tl.constexpr, INPUTS: tl.constexpr, TOP_K: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    places = begin + tl.arange(0, TOKENS).to(tl.int64)
    live = tl.arange(0, TOKENS) < count
    rows = (tl.load(order + places, live, 0) // TOP_K).to(tl.int64)
    gate_row = expert * 2 * WIDTH + column * BLOCK
    gate = tl.zeros((TOKENS, BLOCK), tl.float32)
    up = tl.zeros((TOKENS, BLOCK), tl.float32)
    for group in tl.range(INPUTS // BLOCK, num_stages=STAGES):
        tokens, token_scales = _load_group(x, x_scales, rows, live, group, INPUTS)
        gate = _add_block(gate, tokens, token_scales, data, scale, gate_row, group, INPUTS)
        up = _add_block(up, tokens, token_scales, data, scale, gate_row + WIDTH, group, INPUTS)
    _store_rounded(inner, inner_scales, places * (WIDTH // BLOCK) + column, live, gate * tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["num_tiles", "band"])
def _project_down(
    inner: tl.tensor, inner_scales: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor, band: tl.tensor, data: tl.tensor_descriptor, scale: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    expert, begin, count, column = find_tile(tiles, num_tiles, band, (OUTPUTS // BLOCK + COLUMNS - 1) // COLUMNS)
    if count <= 0:
        return
    places = begin + tl.arange(0, TOKENS).to(tl.int64)
    live = tl.arange(0, TOKENS) < count
    targets = out + tl.load(order + places, live, 0).to(tl.int64)[:, None] * OUTPUTS + tl.arange(0, BLOCK)[None, :]
    first = column * COLUMNS
    last = tl.minimum(first + COLUMNS, OUTPUTS // BLOCK)
    if INPUTS == 2 * BLOCK:  # a narrow expert's tokens stay in shared memory, and its weights stream past them
        front, front_scales = _load_group(inner, inner_scales, places, live, 0, INPUTS)
        back, back_scales = _load_group(inner, inner_scales, places, live, 1, INPUTS)
        for block in tl.range(first, last, num_stages=STAGES):
            row = expert * OUTPUTS + block * BLOCK
            total = _add_block(None, front, front_scales, data, scale, row, 0, INPUTS)
            total = _add_block(total, back, back_scales, data, scale, row, 1, INPUTS)
            tl.store(targets + block * BLOCK, total.to(out.dtype.element_ty), live[:, None])
    else:
        for block in range(first, last):
            row = expert * OUTPUTS + block * BLOCK
            total = tl.zeros((TOKENS, BLOCK), tl.float32)
            for group in tl.range(INPUTS // BLOCK, num_stages=STAGES):
                tokens, token_scales = _load_group(inner, inner_scales, places, live, group, INPUTS)
                total = _add_block(total, tokens, token_scales, data, scale, row, group, INPUTS)
            tl.store(targets + block * BLOCK, total.to(out.dtype.element_ty), live[:, None])
