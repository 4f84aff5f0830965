"""The product of a tile of weights and a tile of tokens, which dense layers and experts share.

Tiles are [outputs, tokens], with the weights on the left: the tensor cores take their left operand from registers,
where it is unpacked, and accept as few as 8 columns on the right.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from modeling.kernels.triton.card import INTERPRETED, this_card
from modeling.kernels.triton.int4_phases import UNPACKED_FACTOR, load_phases, takes_phases
from modeling.kernels.triton.overlap import can_overlap
from modeling.kernels.triton.unpacking import load_weights, matrix_arguments, scale_rows
from modeling.matrix import Matrix


class Tile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    joins_phases: bool = False  # INT4: one product for all four, which pays where a program has a processor to itself


def choose_tile(num_tokens: int, matrix: Matrix, dtype: torch.dtype) -> Tile:
    """The tile for about `num_tokens` tokens a matrix."""
    if dtype == torch.float32:
        return Tile(16, 64, 64, 4, 2)
    tokens = min(max(triton.next_power_of_2(num_tokens), 8), 256 if this_card().is_hopper else 128)
    if matrix.format == "plain":
        tile = Tile(16, 64, 128, 4, 4) if tokens <= 16 else Tile(max(tokens, 64), 128, 64, 8, 4)
    elif takes_phases(matrix, dtype):
        tile = _phased_tile(tokens)
    else:
        tile = _unpacked_tile(tokens, matrix)
    return fitted(tile, matrix)


def _phased_tile(tokens: int) -> Tile:
    if tokens == 8:
        return Tile(8, 64, 256, 4, 4)
    if tokens <= 32:
        return Tile(tokens, 128, 256, 4, 3)
    return Tile(64, 128, 256, 4, 2) if this_card().is_hopper else Tile(64, 128, 128, 4, 4)


def _unpacked_tile(tokens: int, matrix: Matrix) -> Tile:
    is_fp8 = matrix.format == "fp8"
    # 8 tokens, or 2 warps, make Triton use the older matrix instruction, which is much the faster for few tokens.
    if tokens == 8:
        return Tile(8, 64 if is_fp8 else 128, 256, 4, 3)
    if tokens <= 32:
        return Tile(tokens, 64, 256, 2, 3)
    if is_fp8 and matrix.group < 128:
        tokens = min(tokens, 128)  # the largest tile leaves shared memory for one scale a row
    return Tile(tokens, 128, 128, 4 if tokens == 64 else 8, 3)


def fitted(tile: Tile, matrix: Matrix) -> Tile:
    """With no more stages than shared memory holds."""
    weight_bytes = matrix.data.element_size() * matrix.data.shape[-1] / matrix.num_inputs
    if matrix.format == "int4" and matrix.group % tile.inputs == 0:
        weight_bytes *= 2  # a row's single scale is staged once for each word of its weights
    stage_bytes = int(tile.inputs * (2 * tile.tokens + weight_bytes * tile.outputs))
    return tile._replace(stages=min(tile.stages, max(1, this_card().shared_bytes // stage_bytes)))


def tile_arguments(matrix: Matrix, tile: Tile, dtype: torch.dtype) -> dict[str, Any]:
    """`PHASES` is the number of products that a tile of INT4 phases takes, and 0 for inputs in their own order."""
    return matrix_arguments(matrix, tile.inputs) | {
        "PHASES": 0 if not takes_phases(matrix, dtype) else 1 if tile.joins_phases else 4,
        "TILE_OUT": tile.outputs,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "launch_pdl": can_overlap(),
    }


@triton.jit
def _await_products(x_rows: tl.tensor, FORMAT: tl.constexpr) -> None:
    """Triton 3.6 lets a loop unpack into registers that Hopper's tensor cores are still reading."""
    UNPACKS: tl.constexpr = FORMAT != "plain" and x_rows.dtype.element_ty != tl.float32 and x_rows.shape[0] > 8
    if UNPACKS and not INTERPRETED and _has_wgmma() and tl.extra.cuda.num_warps() >= 4:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.constexpr_function
def _has_wgmma() -> bool:
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


@triton.jit
def _load_tokens(
    x_rows: tl.tensor, live: tl.tensor, step: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr,
    RUNS: tl.constexpr = 1,
) -> tl.tensor:  # fmt: skip
    """[RUNS * TILE, tokens]: the `step`-th tile of each run of `WIDTH` inputs. Zeros past a run, and unless `live`."""
    places = tl.arange(0, RUNS * TILE)
    within = step * TILE + places % TILE
    columns = tl.max_contiguous(places // TILE * WIDTH + within, TILE)
    wanted = live[:, None] if WIDTH % TILE == 0 else live[:, None] & (within < WIDTH)[None, :]
    return tl.load(x_rows[:, None] + columns[None, :], wanted, 0.0).T


@triton.jit
def load_inputs(
    x_rows: tl.tensor, live: tl.tensor, step: tl.tensor,
    INPUTS: tl.constexpr, TILE_IN: tl.constexpr, PHASES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The `step`-th tile of the tokens that begin at `x_rows`, as an operand for each of its products."""
    PHASE: tl.constexpr = INPUTS // 4
    if PHASES == 4:
        return (
            _load_tokens(x_rows, live, step, PHASE, TILE_IN // 4),
            _load_tokens(x_rows + PHASE, live, step, PHASE, TILE_IN // 4),
            _load_tokens(x_rows + 2 * PHASE, live, step, PHASE, TILE_IN // 4),
            _load_tokens(x_rows + 3 * PHASE, live, step, PHASE, TILE_IN // 4),
        )
    elif PHASES == 1:
        return (_load_tokens(x_rows, live, step, PHASE, TILE_IN // 4, RUNS=4),)
    else:
        return (_load_tokens(x_rows, live, step, INPUTS, TILE_IN),)


@triton.jit
def load_operands(
    data: tl.tensor, scale: tl.tensor, rows: tl.tensor, step: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr, PHASES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The weights that go with `load_inputs`."""
    if PHASES == 4:
        return load_phases(data, scale, rows, step, INPUTS, GROUP, RUN, TILE_IN)
    elif PHASES == 1:
        first, second, third, fourth = load_phases(data, scale, rows, step, INPUTS, GROUP, RUN, TILE_IN)
        joined = tl.join(tl.join(first, third), tl.join(second, fourth))
        return (joined.permute(0, 2, 3, 1).reshape(rows.shape[0], TILE_IN),)
    else:
        return (load_weights(data, scale, rows, step, dtype, FORMAT, INPUTS, GROUP, RUN, TILE_IN),)


@triton.jit
def add_products(total: tl.tensor, weights: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    for phase in tl.static_range(len(weights)):
        total = tl.dot(weights[phase], inputs[phase], total, input_precision="ieee")
    return total


@triton.jit
def finish_products(total: tl.tensor, row_scale: tl.tensor, rows: tl.tensor, PHASES: tl.constexpr) -> tl.tensor:
    if PHASES:
        total *= UNPACKED_FACTOR
    return scale_rows(total, row_scale, rows)


@triton.jit
def multiply(
    x_rows: tl.tuple, live: tl.tuple, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, rows: tl.tensor,
    first_step: tl.tensor, last_step: tl.tensor, FORMAT: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, TILE_IN: tl.constexpr, PHASES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """float32 [rows, tokens]: the matrix's `rows` times the tokens at `x_rows`, over a range of input tiles.

    The tokens come in one part or two, so that a tile need not be a power of two. Both use the same unpacked weights.
    """
    dtype: tl.constexpr = x_rows[0].dtype.element_ty
    front = tl.zeros((rows.shape[0], x_rows[0].shape[0]), tl.float32)
    if len(x_rows) == 2:
        back = tl.zeros((rows.shape[0], x_rows[1].shape[0]), tl.float32)
    for step in range(first_step, last_step):
        _await_products(x_rows[0], FORMAT)
        inputs = load_inputs(x_rows[0], live[0], step, INPUTS, TILE_IN, PHASES)
        weights = load_operands(data, scale, rows, step, dtype, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASES)
        if len(x_rows) == 2:
            back = add_products(back, weights, load_inputs(x_rows[1], live[1], step, INPUTS, TILE_IN, PHASES))
        front = add_products(front, weights, inputs)
    if len(x_rows) == 2:
        return finish_products(front, row_scale, rows, PHASES), finish_products(back, row_scale, rows, PHASES)
    else:
        return (finish_products(front, row_scale, rows, PHASES),)
