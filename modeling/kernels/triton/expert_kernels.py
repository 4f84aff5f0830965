"""The kernels of `experts.py`. A program multiplies a tile of one expert's pairs by some of its rows of weights."""

import triton
import triton.language as tl

from modeling.kernels.triton.int4_phases import input_at
from modeling.kernels.triton.overlap import await_inputs
from modeling.kernels.triton.sorting import find_tile
from modeling.kernels.triton.tiles import add_products, finish_products, load_inputs, load_operands, multiply
from modeling.kernels.triton.unpacking import prefetch_rows


@triton.jit(do_not_specialize=["num_tiles", "band", "num_pieces"])
def project_sorted(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, order: tl.tensor, tiles: tl.tensor,
    num_tiles: tl.tensor, band: tl.tensor, num_pieces: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr, PHASES: tl.constexpr, PHASE_OUT: tl.constexpr,
    COLUMNS: tl.constexpr, SIZES: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    """`SIZES` ascend from 0, and a program takes the least that holds its pairs. The last fills a piece of a tile."""
    await_inputs()
    PROGRAMS: tl.constexpr = (OUTPUTS + TILE_OUT * COLUMNS - 1) // (TILE_OUT * COLUMNS)  # for each piece
    MOST: tl.constexpr = SIZES[len(SIZES) - 1]
    expert, begin, count, program = find_tile(tiles, num_tiles, band, PROGRAMS * num_pieces)
    begin += program // PROGRAMS * MOST
    count = tl.minimum(count - program // PROGRAMS * MOST, MOST)
    for index in tl.static_range(1, len(SIZES)):
        if (count > SIZES[index - 1]) & (count <= SIZES[index]):
            _project_tile(
                x, x_stride, out, _load_pairs(order + begin, count, SIZES[index]), expert * OUTPUTS,
                program % PROGRAMS * COLUMNS, data, scale, row_scale, FORMAT, OUTPUTS, INPUTS, GROUP, RUN,
                PAIRS_PER_ROW, GATED, PHASES, PHASE_OUT, COLUMNS, TILE_OUT, TILE_IN,
            )  # fmt: skip


@triton.constexpr_function
def _leading_power(size: int) -> int:
    return 1 << (size.bit_length() - 1)


@triton.jit
def _load_pairs(order: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tuple, ...]:
    """A tile as one part or two, each a power of two: its pairs, and which are live. The others repeat the last."""
    FRONT: tl.constexpr = _leading_power(SIZE)
    places = tl.arange(0, FRONT)
    front = tl.load(order + tl.minimum(places, count - 1)).to(tl.int64), places < count
    if SIZE == FRONT:
        return (front,)
    else:
        later = tl.arange(FRONT, SIZE)
        return front, (tl.load(order + tl.minimum(later, count - 1)).to(tl.int64), later < count)


@triton.jit(do_not_specialize=["num_tokens", "first", "num_experts"])
def project_unsorted(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, chosen: tl.tensor, shares: tl.tensor, own_shares: tl.tensor,
    num_tokens: tl.tensor, first: tl.tensor, num_experts: tl.tensor,
    data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor, TOP_K: tl.constexpr, CHOICES: tl.constexpr,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    GATED: tl.constexpr, FETCHED: tl.constexpr, PHASES: tl.constexpr, PHASE_OUT: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    """For a step whose tokens fit one tile. Every pair has programs, and those of an expert's first do all its work.

    The second product follows the first, so it may read `chosen` and fetch weights while that still runs.
    """
    if GATED:
        await_inputs()
    pair = tl.program_id(1)
    column = tl.program_id(0) * COLUMNS
    choice = tl.load(chosen + pair, cache_modifier=".cg")
    tokens = tl.arange(0, TILE_TOKENS)[:, None]
    choices = tl.arange(0, CHOICES)[None, :]
    every = tokens * TOP_K + choices
    exists = (tokens < num_tokens) & (choices < TOP_K)
    is_same = exists & (tl.load(chosen + every, exists, cache_modifier=".cg") == choice)
    pairs = tl.max(tl.where(is_same, every, -1), 1)
    expert = (choice - first).to(tl.int64)
    is_held = (expert >= 0) & (expert < num_experts)
    leads = is_held & (tl.max((is_same & (every < pair)).to(tl.int32)) == 0)
    if GATED:
        if column == 0:
            tl.store(own_shares + pair, tl.where(is_held, tl.load(shares + pair), 0.0))
    else:
        if leads:
            end = (expert + 1) * OUTPUTS
            prefetch_rows(data, scale, expert * OUTPUTS + column * TILE_OUT, FETCHED, FORMAT, end, INPUTS, GROUP)
        await_inputs()
    if leads:
        part = tl.where(pairs >= 0, pairs, pair).to(tl.int64), pairs >= 0
        _project_tile(
            x, x_stride, out, (part,), expert * OUTPUTS, column, data, scale, row_scale, FORMAT, OUTPUTS, INPUTS,
            GROUP, RUN, TOP_K if GATED else 1, GATED, PHASES, PHASE_OUT, COLUMNS, TILE_OUT, TILE_IN,
        )  # fmt: skip


@triton.jit
def _project_tile(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, parts: tl.tuple, first_row: tl.tensor,
    column: tl.tensor, data: tl.tensor, scale: tl.tensor, row_scale: tl.tensor,
    FORMAT: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr, GATED: tl.constexpr, PHASES: tl.constexpr, PHASE_OUT: tl.constexpr,
    COLUMNS: tl.constexpr, TILE_OUT: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    x_rows = [x + part[0] // PAIRS_PER_ROW * x_stride for part in parts]
    if COLUMNS > 1:
        tl.static_assert(INPUTS <= TILE_IN)
        # The last token again is faster here than a mask.
        inputs = [load_inputs(one, tl.full(one.shape, True, tl.int1), 0, INPUTS, TILE_IN, PHASES) for one in x_rows]
        dtype: tl.constexpr = x.dtype.element_ty
        for step in range(COLUMNS):
            rows = first_row + _rows_of(column + step, OUTPUTS, GATED, PHASE_OUT, TILE_OUT)
            weights = load_operands(data, scale, rows, 0, dtype, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASES)
            for index in tl.static_range(len(parts)):
                zeros = tl.zeros((TILE_OUT, x_rows[index].shape[0]), tl.float32)
                _store(
                    out, parts[index], column + step,
                    finish_products(add_products(zeros, weights, inputs[index]), row_scale, rows, PHASES),
                    OUTPUTS, GATED,
                )  # fmt: skip
    else:
        rows = first_row + _rows_of(column, OUTPUTS, GATED, PHASE_OUT, TILE_OUT)
        STEPS: tl.constexpr = (INPUTS + TILE_IN - 1) // TILE_IN
        live = [part[1] for part in parts]
        totals = multiply(
            x_rows, live, data, scale, row_scale, rows, 0, STEPS, FORMAT, INPUTS, GROUP, RUN, TILE_IN, PHASES
        )
        for index in tl.static_range(len(parts)):
            _store(out, parts[index], column, totals[index], OUTPUTS, GATED)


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
    out: tl.tensor, part: tl.tuple, column: tl.tensor, total: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    pairs, live = part
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    ROWS: tl.constexpr = total.shape[0] // 2 if GATED else total.shape[0]
    TOKENS: tl.constexpr = total.shape[1]
    if GATED:
        gate, up = total.reshape(ROWS // 8, 2, 8, TOKENS).permute(0, 2, 3, 1).split()
        total = (gate * tl.sigmoid(gate) * up).reshape(ROWS, TOKENS)
    outputs = column * ROWS + tl.arange(0, ROWS)[:, None]
    tl.store(out + pairs[None, :] * WIDTH + outputs, total.to(out.dtype.element_ty), live[None, :] & (outputs < WIDTH))
