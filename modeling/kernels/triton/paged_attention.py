"""Attention over a paged cache: one kernel for prefill and decode, with plain or latent keys.

A program takes rows of (token, query head) that share a KV head, so that each key is read once for all of them.
Keys come in two parts, a front and a back, because tiles have power-of-two widths: 192 is 128 + 64, and a latent
key's front is also its value. When the rows are too few to fill the GPU, keys are split among programs too.
Softmax runs in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.paged import Sequences
from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.fp8 import readable, widen
from modeling.kernels.triton.key_splits import NOTHING, find_split, merge, new_parts, new_tokens
from modeling.kernels.triton.overlap import await_inputs, can_overlap

LOG2_E = tl.constexpr(math.log2(math.e))


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int  # the page table takes half of them: 5 fetch keys two tiles ahead
    occupancy: int = 1  # programs that a multiprocessor runs at once
    min_keys: int = 128  # of a split


class Operands(NamedTuple):
    """Queries are [tokens, heads, width], and the others [pages, page size, KV heads, width]."""

    q_front: Tensor
    q_back: Tensor
    k_front: Tensor
    k_back: Tensor
    values: Tensor | None  # None if the keys' front is the value


def choose_tile(num_rows: int, operands: Operands, window: int | None, *, short: bool) -> Tile:
    """For sequences with up to `num_rows` pairs of a new token and a query head, for each KV head."""
    wide = operands.k_front.shape[3] > 256
    if operands.q_front.dtype == torch.float32:
        return Tile(16, 16, 8 if wide else 4, 1, min_keys=32)
    if not short:
        return Tile(64, 32, 8, 5, min_keys=1024) if wide else Tile(128, 64, 8, 5, min_keys=1024)
    rows = min(max(triton.next_power_of_2(num_rows), 16), 64)
    if wide:
        return Tile(rows, 32, 4, 5, 2, 64) if rows < 64 else Tile(rows, 32, 8, 5, 1, 64)
    return Tile(rows, 64, 4, 3, 4)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    out_factor: float = 1.0,
) -> Tensor:
    front = 1 << (q.shape[2].bit_length() - 1)
    operands = Operands(q[..., :front], q[..., front:], k_cache[..., :front], k_cache[..., front:], v_cache)
    return _launch(operands, table, sequences, scale, window, sinks, out_factor)


def latent_attention(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    out_factor: float = 1.0,
) -> Tensor:
    front = q_latent.shape[2]
    operands = Operands(q_latent, q_rotary, cache[..., :front], cache[..., front:], values=None)
    return _launch(operands, table, sequences, scale, None, None, out_factor)


def expanded_attention(
    q: Tensor, keys: Tensor, shared_keys: Tensor, values: Tensor, sequences: Sequences, scale: float, out_factor: float
) -> Tensor:
    front = keys.shape[3]
    k_back = shared_keys.expand(-1, -1, q.shape[1], -1)
    operands = Operands(q[..., :front], q[..., front:], keys, k_back, values)
    return _launch(operands, None, sequences, scale, None, None, out_factor)


def _launch(
    operands: Operands,
    table: Tensor | None,
    sequences: Sequences,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    out_factor: float,
) -> Tensor:
    """Without a `table`, page s holds the whole of sequence s."""
    q_front, q_back, k_front, k_back, values = operands
    num_tokens, num_heads, front = q_front.shape
    back = q_back.shape[2]
    page_size, num_kv_heads = k_front.shape[1:3]
    group = num_heads // num_kv_heads
    v_width = front if values is None else values.shape[3]
    has_spare_rows = sequences.max_short > 1 and not sequences.extents
    out = (q_front.new_zeros if has_spare_rows else q_front.new_empty)(num_tokens, num_heads, v_width)
    caches = [None if part is None else readable(part) for part in (k_front, k_back if back else None, values)]
    strides = [stride for part in caches for stride in (part.stride()[1:3] if part is not None else (0, 0))]

    def attend(first: int, count: int, max_new: int, *, short: bool) -> None:
        tile = choose_tile(group * max_new, operands, window, short=short)
        stages = tile.stages if table is not None else (tile.stages + 1) // 2
        row_programs = triton.cdiv(group * max_new, tile.rows) * num_kv_heads
        num_wanted = tile.occupancy * this_card().num_processors // row_programs
        most_keys = window or (page_size if table is None else table.shape[1] * page_size)
        is_split = most_keys > tile.min_keys and num_wanted > (1 if short else 2 * count)
        num_items = min(num_wanted + count, count * triton.cdiv(most_keys, tile.min_keys)) if is_split else count
        parts = new_parts(out, num_items, count, max_new) if is_split else None
        starts = None if short and max_new == 1 else sequences.starts
        _attend[row_programs, num_items](
            q_front, *q_front.stride()[:2], q_back if back else None, *q_back.stride()[:2], *caches, *strides,
            table, page_size if table is None else table.stride(0), starts, sequences.lengths, first, count, num_wanted,
            sinks, out, *(parts or (None, None, None)), max_new, scale * LOG2_E.value, float(out_factor),
            KV_HEADS=num_kv_heads, GROUP=group, PAGE=0 if table is None else page_size, WINDOW=window or 0,
            FRONT=front, BACK=back, VALUE=v_width, ROWS=tile.rows, KEYS=tile.keys, MIN_KEYS=tile.min_keys,
            SEQUENCES=max(triton.next_power_of_2(count), 256) if is_split else 0, MASK_ALL=short or bool(window),
            num_warps=tile.warps, num_stages=stages, launch_pdl=can_overlap(),
        )  # fmt: skip
        if parts:
            merge(parts, out, starts, first)

    if num_short := min(sequences.num_single, num_tokens):
        attend(0, num_short, sequences.max_short, short=True)
    if num_long := len(sequences.lengths) - sequences.num_single:
        attend(sequences.num_single, num_long, sequences.max_new, short=False)
    return out


@triton.constexpr_function
def _padded(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 16)


@triton.jit
def _load_rows(rows: tl.tensor, dtype: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, _padded(WIDTH))[None, :]
    if _padded(WIDTH) == WIDTH:
        values = tl.load(rows[:, None] + channels)
    else:
        values = tl.load(rows[:, None] + channels, channels < WIDTH, 0.0)
    return widen(values).to(dtype)


@triton.jit
def _attend_keys(
    state: tl.tuple, q_front: tl.tensor, q_back: tl.tensor, positions: tl.tensor,
    k_front: tl.tensor, k_back: tl.tensor, values: tl.tensor, strides: tl.tuple, pages: tl.tensor,
    begin: tl.tensor, end: tl.tensor, scale: tl.tensor, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Adds a range of keys to each row's peak score, softmax mass and weighted values."""
    peak, mass, total = state
    front_stride, back_stride, value_stride = strides
    dtype: tl.constexpr = q_front.dtype
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        # Past the end, the last key is read again and hidden below.
        held = (tl.minimum(keys, end - 1) if MASKED else keys).to(tl.uint32)
        if PAGE:
            cells = (tl.load(pages + held // PAGE).to(tl.uint32) * PAGE + held % PAGE).to(tl.int64)
        else:
            cells = held.to(tl.int64)
        fronts = _load_rows(k_front + cells * front_stride, dtype, FRONT)
        scores = tl.dot(q_front, fronts.T, input_precision="ieee")
        if BACK:
            backs = _load_rows(k_back + cells * back_stride, dtype, BACK)
            scores = tl.dot(q_back, backs.T, scores, input_precision="ieee")
        if MASKED:
            visible = keys[None, :] <= tl.minimum(positions, end - 1)[:, None]
            if WINDOW:
                visible &= keys[None, :] > positions[:, None] - WINDOW
            scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        peak = new_peak
        mass = mass * fade + tl.sum(weights, 1)
        found = fronts if values is None else _load_rows(values + cells * value_stride, dtype, VALUE)
        total = tl.dot(weights.to(dtype), found, total * fade[:, None], input_precision="ieee")
    return peak, mass, total


@triton.jit(
    do_not_specialize=["table", "table_stride", "starts", "lengths", "first_sequence", "count", "num_wanted", "max_new"]
)
def _attend(
    front: tl.tensor, front_token: tl.tensor, front_head: tl.tensor,
    back: tl.tensor, back_token: tl.tensor, back_head: tl.tensor,
    k_front: tl.tensor, k_back: tl.tensor, values: tl.tensor,
    FRONT_CELL: tl.constexpr, FRONT_HEAD: tl.constexpr, BACK_CELL: tl.constexpr, BACK_HEAD: tl.constexpr,
    VALUE_CELL: tl.constexpr, VALUE_HEAD: tl.constexpr,
    table: tl.tensor, table_stride: tl.tensor, starts: tl.tensor, lengths: tl.tensor,
    first_sequence: tl.tensor, count: tl.tensor, num_wanted: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    parts: tl.tensor, log_sums: tl.tensor, spans: tl.tensor, max_new: tl.tensor, scale: tl.tensor,
    out_factor: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    MIN_KEYS: tl.constexpr, SEQUENCES: tl.constexpr, MASK_ALL: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the last rows see the most keys, and start first
    kv_head = tl.program_id(0) % KV_HEADS
    item = tl.program_id(1)
    if parts is None:
        sequence, first_item, splits = item, item, 1
    else:
        sequence, first_item, splits = find_split(
            item, lengths + first_sequence, count, num_wanted, WINDOW, MIN_KEYS, SEQUENCES
        )
        if splits == 0:
            return
        if (item == first_item) & (tl.program_id(0) == 0):
            tl.store(spans + 2 * sequence, first_item)
            tl.store(spans + 2 * sequence + 1, splits)
    sequence += first_sequence
    length = tl.load(lengths + sequence)
    first_token, num_new = new_tokens(starts, sequence)
    if block * ROWS >= num_new * GROUP:
        return
    rows = block * ROWS + tl.arange(0, ROWS)
    live = rows < num_new * GROUP
    new = tl.minimum(rows // GROUP, num_new - 1)
    heads = (kv_head * GROUP + rows % GROUP).to(tl.int64)
    tokens = (first_token + new).to(tl.int64)
    positions = length - num_new + new

    first_position = length - num_new + block * ROWS // GROUP
    begin = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    end = tl.minimum(length - num_new + (block * ROWS + ROWS - 1) // GROUP + 1, length)
    if parts is not None:
        num_tiles = tl.cdiv(end - begin, KEYS)
        end = tl.minimum(end, begin + (item - first_item + 1) * num_tiles // splits * KEYS)
        begin += (item - first_item) * num_tiles // splits * KEYS

    # An FP8 cache widens to float16 in one instruction, and to bfloat16 in several.
    is_narrow: tl.constexpr = k_front.dtype.element_ty.primitive_bitwidth == 8
    dtype: tl.constexpr = tl.float16 if is_narrow and front.dtype.element_ty == tl.bfloat16 else front.dtype.element_ty
    q_front = _load_rows(front + tokens * front_token + heads * front_head, dtype, FRONT)
    q_back = _load_rows(back + tokens * back_token + heads * back_head, dtype, BACK) if BACK else None
    peak = tl.full((ROWS,), NOTHING, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a sink is one more key with no value, which only the first split sees
        peak = tl.where(item == first_item, tl.maximum(tl.load(sinks + heads) * LOG2_E, NOTHING), peak)
        mass = tl.where(item == first_item, 1.0, mass)
    state = peak, mass, tl.zeros((ROWS, _padded(VALUE)), tl.float32)

    pages = table + sequence.to(tl.int64) * table_stride if PAGE else None
    first_cell = 0 if PAGE else sequence.to(tl.int64) * table_stride
    k_front += first_cell * FRONT_CELL + kv_head * FRONT_HEAD
    if BACK:
        k_back += first_cell * BACK_CELL + kv_head * BACK_HEAD
    if values is not None:
        values += first_cell * VALUE_CELL + kv_head * VALUE_HEAD
    strides = FRONT_CELL, BACK_CELL, VALUE_CELL
    if not MASK_ALL:
        seen_by_all = tl.maximum(tl.minimum(end, first_position + 1) // KEYS * KEYS, begin)
        state = _attend_keys(
            state, q_front, q_back, positions, k_front, k_back, values, strides, pages, begin, seen_by_all, scale,
            PAGE, WINDOW, FRONT, BACK, VALUE, KEYS, MASKED=False,
        )  # fmt: skip
        begin = seen_by_all
    peak, mass, total = _attend_keys(
        state, q_front, q_back, positions, k_front, k_back, values, strides, pages, begin, end, scale,
        PAGE, WINDOW, FRONT, BACK, VALUE, KEYS, MASKED=True,
    )  # fmt: skip

    mass = tl.where(mass > 0, mass, 1.0)  # for rows that saw nothing
    total *= (out_factor / mass)[:, None]
    channels = tl.arange(0, _padded(VALUE))[None, :]
    wanted = live[:, None] & (channels < VALUE)
    HEADS: tl.constexpr = KV_HEADS * GROUP
    if parts is not None and splits > 1:
        places = (item.to(tl.int64) * max_new + new) * HEADS + heads
        tl.store(log_sums + places, peak + tl.log2(mass), live)
        tl.store(parts + places[:, None] * VALUE + channels, total, wanted)
    else:
        tl.store(out + (tokens * HEADS + heads)[:, None] * VALUE + channels, total.to(out.dtype.element_ty), wanted)
