"""Products of a handful of tokens with a small matrix.

A program takes a few whole rows of weights, and each of its warps a slice of their inputs. So the matrix fills the GPU,
and no partial sums are left for another kernel to add.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.overlap import await_inputs, can_overlap
from modeling.kernels.triton.unpacking import load_weights, matrix_arguments, prefetch_rows, scale_rows
from modeling.matrix import Matrix

_TOKENS = 8
_SLICES = 4
_TILE_INPUTS = 128  # of a slice
_LEAST_OUTPUTS = 1024  # fewer make too few programs


def is_thin(x: Tensor, matrix: Matrix) -> bool:
    has_slices = matrix.format in ("plain", "fp8") and matrix.num_inputs % (_SLICES * _TILE_INPUTS) == 0
    has_slices &= not matrix.in_blocks
    fits_card = this_card().is_hopper and x.element_size() == 2
    return fits_card and has_slices and len(x) <= _TOKENS and matrix.num_outputs >= _LEAST_OUTPUTS


def thin_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    out = x.new_empty(len(x), matrix.num_outputs)
    tile_outputs = 16 if matrix.num_outputs < 16 * this_card().num_processors else 32
    _thin_matmul[triton.cdiv(matrix.num_outputs, tile_outputs),](
        x, x.stride(0), out, len(x), TOKENS=_TOKENS, TILE_OUT=tile_outputs, SLICES=_SLICES,
        num_warps=_SLICES, launch_pdl=can_overlap(), **matrix_arguments(matrix, _TILE_INPUTS),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["num_tokens"])
def _thin_matmul(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, num_tokens: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr, SLICES: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * TILE_OUT
    prefetch_rows(data, scale, first, TILE_OUT, FORMAT, OUTPUTS, INPUTS, GROUP)
    await_inputs()
    WIDTH: tl.constexpr = INPUTS // SLICES
    outputs = first + tl.arange(0, TILE_OUT)
    tokens = tl.arange(0, TOKENS)
    # Each slice of a row is read as a row of a narrower matrix.
    places = tl.arange(0, SLICES * TILE_OUT)
    row_slices = tl.minimum(first + places % TILE_OUT, OUTPUTS - 1).to(tl.int64) * SLICES + places // TILE_OUT
    x_rows = x + tl.minimum(tokens, num_tokens - 1)[None, None, :] * x_stride
    x_slices = x_rows + tl.arange(0, SLICES)[:, None, None] * WIDTH
    sums = tl.zeros((SLICES, TILE_OUT, TOKENS), tl.float32)
    for step in tl.range(WIDTH // TILE_IN, num_stages=4):
        weights = load_weights(data, scale, row_slices, step, x.dtype.element_ty, FORMAT, WIDTH, GROUP, RUN, TILE_IN)
        inputs = tl.load(x_slices + step * TILE_IN + tl.arange(0, TILE_IN)[None, :, None])
        sums = tl.dot(weights.reshape(SLICES, TILE_OUT, TILE_IN), inputs, sums, input_precision="ieee")
    total = scale_rows(tl.sum(sums, 0), row_scale, tl.minimum(outputs, OUTPUTS - 1))
    wanted = (tokens < num_tokens)[None, :] & (outputs < OUTPUTS)[:, None]
    tl.store(out + tokens[None, :] * OUTPUTS + outputs[:, None], total, wanted)
