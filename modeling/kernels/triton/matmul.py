"""Products of a few tokens with a matrix, which stays packed in memory."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.int4_phases import split_phases, takes_phases
from modeling.kernels.triton.matvec import matvec
from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.overlap import await_inputs, can_overlap
from modeling.kernels.triton.thin_matmul import is_thin, thin_matmul
from modeling.kernels.triton.tiles import Tile, choose_tile, fitted, multiply, tile_arguments
from modeling.kernels.triton.unpacking import prefetch_rows, unpack
from modeling.matrix import Matrix
from modeling.streams import Pending

MAX_PLAIN_TOKENS = 32  # beyond this, cuBLAS is faster
MAX_NARROW_TOKENS = 64  # the same for few inputs, where it pays to fetch weights during the kernel before
_NARROW = 1024  # inputs
MAX_PACKED_TOKENS = 256  # beyond this, unpacking once for cuBLAS is faster
MAX_SPLITS = 8
_WARPS_A_PROCESSOR = 8  # enough loads in flight to fill the memory bus
_PREFETCHED_BYTES = 32 << 20  # a larger matrix would push itself out of the L2 cache


def choose_dense_tile(num_tokens: int, matrix: Matrix, dtype: torch.dtype) -> tuple[Tile, int]:
    """And into how many programs a row's inputs are split."""
    tile = choose_tile(num_tokens, matrix, dtype)
    num_processors = this_card().num_processors
    is_small = matrix.num_outputs < 32 * num_processors and num_tokens > 8
    if dtype != torch.float32 and (is_small or matrix.format == "plain"):
        tile = fitted(Tile(min(max(triton.next_power_of_2(num_tokens) // 2, 32), 128), 64, 128, 4, 4), matrix)
    if matrix.num_inputs <= _NARROW:
        if dtype != torch.float32 and matrix.format == "plain" and matrix.num_outputs > 32 * num_processors:
            tile = fitted(tile._replace(outputs=32, stages=6), matrix)
        return tile, 1
    num_warps = triton.cdiv(num_tokens, tile.tokens) * triton.cdiv(matrix.num_outputs, tile.outputs) * tile.warps
    wanted = _WARPS_A_PROCESSOR * num_processors // num_warps
    return tile, max(1, min(wanted, matrix.num_inputs // (4 * tile.inputs), MAX_SPLITS))


def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    most_plain = MAX_NARROW_TOKENS if matrix.num_inputs <= _NARROW else MAX_PLAIN_TOKENS
    if matrix.format == "plain" and not 0 < x.numel() <= most_plain * matrix.num_inputs:
        return F.linear(x, matrix.data)
    rows = as_rows(x)
    if len(rows) == 1:
        return matvec(rows, matrix, x.dtype).view(*x.shape[:-1], matrix.num_outputs)
    if len(rows) > MAX_PACKED_TOKENS:
        return F.linear(x, unpack(matrix, x.dtype))
    is_small = matrix.nbytes <= _PREFETCHED_BYTES
    if is_small and is_thin(rows, matrix):
        return thin_matmul(rows, matrix).view(*x.shape[:-1], matrix.num_outputs)
    if takes_phases(matrix, x.dtype):
        rows = split_phases(rows)
    tile, splits = choose_dense_tile(len(rows), matrix, x.dtype)
    parts = x.new_empty(len(rows), splits, matrix.num_outputs, dtype=x.dtype if splits == 1 else torch.float32)
    _matmul[triton.cdiv(len(rows), tile.tokens), triton.cdiv(matrix.num_outputs, tile.outputs), splits](
        rows, rows.stride(0), parts, len(rows), TILE_TOKENS=tile.tokens, PREFETCH=is_small,
        **tile_arguments(matrix, tile, x.dtype),
    )  # fmt: skip
    return (parts if splits == 1 else add_parts(parts, x.dtype)).view(*x.shape[:-1], matrix.num_outputs)


def add_parts(parts: Tensor, dtype: torch.dtype, shares: Tensor | None = None, base: Pending | None = None) -> Tensor:
    """`base` plus the sum of [tokens, parts, width] over its parts, in a fixed order. A share of 0 is not read."""
    num_tokens, num_parts, width = parts.shape
    out = parts.new_empty(num_tokens, width, dtype=dtype)
    _add_parts[num_tokens * triton.cdiv(width, 512),](
        parts, shares, base and base.result().contiguous(), out, num_parts,
        WIDTH=width, PARTS=max(MAX_SPLITS, triton.next_power_of_2(num_parts)), BLOCK=512,
        num_warps=2, launch_pdl=can_overlap(),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul(
    x: tl.tensor, x_stride: tl.tensor, parts: tl.tensor, num_tokens: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, PREFETCH: tl.constexpr,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, PHASES: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    first = tl.program_id(1) * TILE_OUT
    if PREFETCH and tl.program_id(0) == 0:
        count = tl.cdiv(TILE_OUT, splits)
        prefetch_rows(data, scale, first + split * count, count, FORMAT, OUTPUTS, INPUTS, GROUP)
    await_inputs()
    tokens = tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)
    outputs = first + tl.arange(0, TILE_OUT)
    STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
    (total,) = multiply(
        (x + tokens * x_stride,), (tokens < num_tokens,), data, scale, row_scale,
        tl.minimum(outputs, OUTPUTS - 1).to(tl.int64),
        split * STEPS // splits, (split + 1) * STEPS // splits, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASES,
    )  # fmt: skip
    targets = parts + (tokens[None, :] * splits + split) * OUTPUTS + outputs[:, None]
    tl.store(targets, total, (tokens < num_tokens)[None, :] & (outputs < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["num_parts"])
def _add_parts(
    parts: tl.tensor, shares: tl.tensor, base: tl.tensor, out: tl.tensor, num_parts: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    channels = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    rows = token * num_parts + tl.arange(0, PARTS)[:, None]
    exists = tl.arange(0, PARTS)[:, None] < num_parts
    factors = exists.to(tl.float32) if shares is None else tl.load(shares + rows, exists, 0.0)
    values = tl.load(parts + rows * WIDTH + channels[None, :], (factors != 0) & (channels < WIDTH)[None, :], 0.0)
    total = tl.sum(values.to(tl.float32) * factors, 0)
    if base is not None:
        total += tl.load(base + token * WIDTH + channels, channels < WIDTH)
    tl.store(out + token * WIDTH + channels, total, channels < WIDTH)
