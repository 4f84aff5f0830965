"""The kernel of `paged_attention.py`, for prefill and decode, with plain or latent keys.

A program takes rows of (token, query head) that share a KV head, so that each key is read once for all of them.
Keys come in two parts, a front and a back, because tiles have power-of-two widths: 192 is 128 + 64, and a latent
key's front is also its value. An FP8 cache is read as int16, so each part is again two: its even and its odd channels.
Softmax runs in base 2.
"""

import math

import triton
import triton.language as tl

from modeling.kernels.triton.fp8 import widen_pairs
from modeling.kernels.triton.key_splits import NOTHING, find_split, new_tokens
from modeling.kernels.triton.overlap import LINE_BITS, await_inputs, prefetch_lines

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _load_rows(rows: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr = 1) -> tl.tensor:
    channels = tl.arange(0, _padded(WIDTH))[None, :]
    if _padded(WIDTH) == WIDTH:
        return tl.load(rows[:, None] + channels * STEP)
    else:
        return tl.load(rows[:, None] + channels * STEP, channels < WIDTH, 0.0)


@triton.jit
def _load_queries(rows: tl.tensor, WIDTH: tl.constexpr, IS_FP8: tl.constexpr) -> tl.tuple:
    if IS_FP8:  # it widens to float16 in one instruction, and to bfloat16 in several
        dtype: tl.constexpr = tl.float32 if rows.dtype.element_ty == tl.float32 else tl.float16
        return _load_rows(rows, WIDTH // 2, 2).to(dtype), _load_rows(rows + 1, WIDTH // 2, 2).to(dtype)
    else:
        return (_load_rows(rows, WIDTH),)


@triton.jit
def _load_cached(rows: tl.tensor, dtype: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    if rows.dtype.element_ty == tl.int16:
        even, odd = widen_pairs(_load_rows(rows, WIDTH // 2))
        return even.to(dtype), odd.to(dtype)
    else:
        return (_load_rows(rows, WIDTH),)


@triton.jit
def _cells(pages: tl.tensor, keys: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    """Where these keys lie in the cache."""
    held = keys.to(tl.uint32)
    if PAGE:
        return (tl.load(pages + held // PAGE).to(tl.uint32) * PAGE + held % PAGE).to(tl.int64)
    else:
        return held.to(tl.int64)


@triton.jit
def _prefetch_rows(rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    COUNT: tl.constexpr = WIDTH // 2 if rows.dtype.element_ty == tl.int16 else WIDTH
    for start in tl.static_range(0, COUNT, LINE_BITS // rows.dtype.element_ty.primitive_bitwidth):
        prefetch_lines(rows + start)


@triton.jit
def _add_scores(scores: tl.tensor, queries: tl.tuple, keys: tl.tuple) -> tl.tensor:
    for part in tl.static_range(len(keys)):
        scores = tl.dot(queries[part], keys[part].T, scores, input_precision="ieee")
    return scores


@triton.jit
def _add_values(totals: tl.tuple, fade: tl.tensor, weights: tl.tensor, values: tl.tuple) -> tl.tuple:
    first = tl.dot(weights, values[0], totals[0] * fade[:, None], input_precision="ieee")
    if len(values) == 2:
        return first, tl.dot(weights, values[1], totals[1] * fade[:, None], input_precision="ieee")
    else:
        return (first,)


@triton.jit
def _attend_keys(
    state: tl.tuple, q_front: tl.tuple, q_back: tl.tuple, positions: tl.tensor,
    k_front: tl.tensor, k_back: tl.tensor, values: tl.tensor, strides: tl.tuple, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, scale: tl.tensor, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
    CAUSAL: tl.constexpr = True,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Adds a range of keys to each row's peak score, softmax mass and weighted values."""
    peak, mass, totals = state
    front_stride, back_stride, value_stride = strides
    dtype: tl.constexpr = q_front[0].dtype
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Past the end, the last key is read again and hidden below.
        cells = _cells(pages, tl.minimum(keys, end - 1) if MASKED else keys, PAGE)
        fronts = _load_cached(k_front + cells * front_stride, dtype, FRONT)
        scores = _add_scores(tl.zeros((peak.shape[0], KEYS), tl.float32), q_front, fronts)
        if BACK:
            scores = _add_scores(scores, q_back, _load_cached(k_back + cells * back_stride, dtype, BACK))
        if MASKED:
            visible = keys[None, :] <= (tl.minimum(positions, end - 1)[:, None] if CAUSAL else end - 1)
            if WINDOW:
                visible &= keys[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * fade + tl.sum(weights, 1)
        found = fronts if values is None else _load_cached(values + cells * value_stride, dtype, VALUE)
        totals = _add_values(totals, fade, weights.to(dtype), found)
    return peak, mass, totals


@triton.jit
def _find_block(
    item: tl.tensor, starts: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr,
    SEQUENCES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The item's sequence, and which block of its rows. Each sequence has a spare item, for its last, partial block."""
    every = tl.arange(0, SEQUENCES)
    first_items = tl.load(starts + every, every < count, 0) * GROUP // ROWS + every
    has_begun = (every < count) & (first_items <= item)
    return tl.max(tl.where(has_begun, every, 0)), item - tl.max(tl.where(has_begun, first_items, 0))


@triton.jit(
    do_not_specialize=[
        "table", "table_stride", "table_rows", "starts", "lengths", "first_sequence", "count", "num_wanted", "max_new",
    ]
)  # fmt: skip
def attend(
    front: tl.tensor, front_token: tl.tensor, front_head: tl.tensor,
    back: tl.tensor, back_token: tl.tensor, back_head: tl.tensor,
    k_front: tl.tensor, k_back: tl.tensor, values: tl.tensor,
    FRONT_CELL: tl.constexpr, FRONT_HEAD: tl.constexpr, BACK_CELL: tl.constexpr, BACK_HEAD: tl.constexpr,
    VALUE_CELL: tl.constexpr, VALUE_HEAD: tl.constexpr,
    table: tl.tensor, table_stride: tl.tensor, table_rows: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    first_sequence: tl.tensor, count: tl.tensor, num_wanted: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    parts: tl.tensor, log_sums: tl.tensor, spans: tl.tensor, max_new: tl.tensor, scale: tl.tensor,
    out_factor: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    MIN_KEYS: tl.constexpr, SEQUENCES: tl.constexpr, MASK_ALL: tl.constexpr, CAUSAL: tl.constexpr,
    FETCHED: tl.constexpr,
) -> None:  # fmt: skip
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the last rows see the most keys, and start first
    kv_head = tl.program_id(0) % KV_HEADS
    item = tl.program_id(1)
    if parts is None:
        sequence = item
        if table_rows is not None:
            sequence, block = _find_block(item, starts, count, GROUP, ROWS, SEQUENCES)
        first_item = item
        splits = 1
    else:
        sequence, first_item, splits = find_split(
            item, lengths + first_sequence, count, num_wanted, WINDOW, MIN_KEYS, SEQUENCES
        )
        if splits == 0:
            return
    length = tl.load(lengths + first_sequence + sequence)
    first_token, num_new = new_tokens(starts, first_sequence + sequence)
    first_position = length - num_new + block * ROWS // GROUP
    begin = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    end = tl.minimum(length - num_new + (block * ROWS + ROWS - 1) // GROUP + 1, length) if CAUSAL else length
    if parts is not None:
        num_tiles = tl.cdiv(end - begin, KEYS)
        end = tl.minimum(end, begin + (item - first_item + 1) * num_tiles // splits * KEYS)
        begin += (item - first_item) * num_tiles // splits * KEYS

    table_row = first_sequence + sequence if table_rows is None else tl.load(table_rows + sequence)
    pages = table + table_row.to(tl.int64) * table_stride if PAGE else None
    first_cell = 0 if PAGE else sequence.to(tl.int64) * table_stride
    k_front += first_cell * FRONT_CELL + kv_head * FRONT_HEAD
    if BACK:
        k_back += first_cell * BACK_CELL + kv_head * BACK_HEAD
    if values is not None:
        values += first_cell * VALUE_CELL + kv_head * VALUE_HEAD
    if FETCHED:
        cells = _cells(pages, tl.maximum(tl.minimum(begin + tl.arange(0, FETCHED), end - 1), 0), PAGE)
        _prefetch_rows(k_front + cells * FRONT_CELL, FRONT + BACK)  # in a page, the back follows the front
        if values is not None:
            _prefetch_rows(values + cells * VALUE_CELL, VALUE)

    await_inputs()  # item 0 always gets here
    if parts is not None and (item == first_item) & (tl.program_id(0) == 0):
        tl.store(spans + 2 * sequence, first_item)
        tl.store(spans + 2 * sequence + 1, splits)
    if block * ROWS >= num_new * GROUP:
        return
    rows = block * ROWS + tl.arange(0, ROWS)
    live = rows < num_new * GROUP
    new = tl.minimum(rows // GROUP, num_new - 1)
    heads = (kv_head * GROUP + rows % GROUP).to(tl.int64)
    tokens = (first_token + new).to(tl.int64)
    positions = length - num_new + new

    IS_FP8: tl.constexpr = k_front.dtype.element_ty == tl.int16
    q_front = _load_queries(front + tokens * front_token + heads * front_head, FRONT, IS_FP8)
    q_back = _load_queries(back + tokens * back_token + heads * back_head, BACK, IS_FP8) if BACK else None
    peak = tl.full((ROWS,), NOTHING, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a sink is one more key with no value, which only the first split sees
        peak = tl.where(item == first_item, tl.maximum(tl.load(sinks + heads) * LOG2_E, NOTHING), peak)
        mass = tl.where(item == first_item, 1.0, mass)
    zeros = tl.zeros((ROWS, _padded(VALUE // 2 if IS_FP8 else VALUE)), tl.float32)
    state = peak, mass, (zeros, zeros) if IS_FP8 else (zeros,)

    strides = FRONT_CELL, BACK_CELL, VALUE_CELL
    if not MASK_ALL:
        seen_by_all = tl.maximum(tl.minimum(end, first_position + 1) // KEYS * KEYS, begin)
        state = _attend_keys(
            state, q_front, q_back, positions, k_front, k_back, values, strides, pages, begin, seen_by_all, scale,
            PAGE, WINDOW, FRONT, BACK, VALUE, KEYS, MASKED=False,
        )  # fmt: skip
        begin = seen_by_all
    peak, mass, totals = _attend_keys(
        state, q_front, q_back, positions, k_front, k_back, values, strides, pages, begin, end, scale,
        PAGE, WINDOW, FRONT, BACK, VALUE, KEYS, MASKED=True, CAUSAL=CAUSAL,
    )  # fmt: skip

    mass = tl.where(mass > 0, mass, 1.0)  # for rows that saw nothing
    total = tl.interleave(totals[0], totals[1]) if IS_FP8 else totals[0]
    total *= (out_factor / mass)[:, None]
    channels = tl.arange(0, total.shape[1])[None, :]
    wanted = live[:, None] & (channels < VALUE)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    if parts is not None and splits > 1:
        places = (item.to(tl.int64) * max_new + new) * HEADS + heads
        tl.store(log_sums + places, peak + tl.log2(mass), live)
        tl.store(parts + places[:, None] * VALUE + channels, total, wanted)
    else:
        tl.store(out + (tokens * HEADS + heads)[:, None] * VALUE + channels, total.to(out.dtype.element_ty), wanted)
