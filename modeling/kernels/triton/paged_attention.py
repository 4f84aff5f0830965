"""Attention over a paged cache: one kernel for prefill and decode, with plain or latent keys.

A program takes rows of (token, query head) that share a KV head, so that each key is read once for all of them.
Keys come in two parts, a front and a back, because tiles have power-of-two widths: 192 is 128 + 64, and a latent
key's front is also its value. Single tokens are too few to fill a GPU, so their keys are split among programs too.
Softmax runs in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.paged import Sequences

MAX_SPLITS = 64
LOG2_E = tl.constexpr(math.log2(math.e))
NOTHING = tl.constexpr(-1e30)  # the peak score of no keys; finite, so that differences are never NaN


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    programs: int = 0  # keys are split until there are about this many programs


def choose_tile(group: int, k_width: int, dtype: torch.dtype, *, single: bool) -> Tile:
    """For `group` query heads a KV head. The page table takes half of the stages: 5 fetch keys two tiles ahead."""
    wide = k_width > 256
    if dtype == torch.float32:
        return Tile(16, 16, 8 if wide else 4, 1, 132)
    if not single:
        return Tile(64, 32, 8, 5) if wide else Tile(128, 64, 8, 5)
    rows = min(max(triton.next_power_of_2(group), 16), 64)
    return Tile(rows, 32, 8, 5, 132) if wide else Tile(rows, 64, 4, 3, 528)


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
    return _launch(q[..., :front], q[..., front:], k_cache, v_cache, table, sequences, scale, window, sinks, out_factor)


def latent_attention(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    out_factor: float = 1.0,
) -> Tensor:
    return _launch(q_latent, q_rotary, cache, None, table, sequences, scale, None, None, out_factor)


def _launch(
    front: Tensor,
    back: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    out_factor: float,
) -> Tensor:
    assert front.stride(2) == back.stride(2) == table.stride(1) == 1
    assert k_cache.is_contiguous() and (v_cache is None or v_cache.is_contiguous())
    num_heads, (page_size, num_kv_heads, k_width) = front.shape[1], k_cache.shape[1:]
    group, v_width = num_heads // num_kv_heads, front.shape[2] if v_cache is None else v_cache.shape[3]
    out = front.new_empty(len(front), num_heads, v_width)

    def attend(first: int, count: int, *, single: bool) -> None:
        tile = choose_tile(group, k_width, out.dtype, single=single)
        blocks = triton.cdiv(group * (1 if single else sequences.max_new), tile.rows)
        most = min(triton.cdiv(window, 2 * tile.keys), MAX_SPLITS) if window else MAX_SPLITS
        splits = max(1, min(tile.programs // (count * num_kv_heads * blocks), most)) if single else 1
        parts, log_sums = out, None
        if splits > 1:
            parts = out.new_empty(count, num_heads, splits, v_width, dtype=torch.float32)
            log_sums = parts.new_empty(count, num_heads, splits)
        _attend[blocks * num_kv_heads, splits, count](
            front, *front.stride()[:2], back if back.shape[2] else front, *back.stride()[:2], k_cache, v_cache,
            table, table.stride(0), None if single else sequences.starts, sequences.lengths, first, sinks,
            parts, log_sums, scale * LOG2_E.value, float(out_factor),
            KV_HEADS=num_kv_heads, GROUP=group, PAGE=page_size, WINDOW=window or 0,
            FRONT=front.shape[2], BACK=back.shape[2], VALUE=v_width,
            FRONT_TILE=_padded(front.shape[2]), BACK_TILE=_padded(back.shape[2]), VALUE_TILE=_padded(v_width),
            ROWS=tile.rows, KEYS=tile.keys, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if splits > 1:
            block = min(_padded(v_width), 128)
            _merge[count * num_heads, triton.cdiv(v_width, block)](
                parts, log_sums, out, splits, VALUE=v_width, SPLITS=8, BLOCK=block, MAX_SPLITS=MAX_SPLITS, num_warps=1
            )

    if num_single := min(sequences.num_single, len(out)):
        attend(0, num_single, single=True)
    if num_longer := len(sequences.lengths) - sequences.num_single:
        attend(sequences.num_single, num_longer, single=False)
    return out


def _padded(width: int) -> int:
    return max(triton.next_power_of_2(width), 16)


@triton.jit
def _load_rows(rows: tl.tensor, dtype: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, TILE)[None, :]
    if WIDTH == TILE:
        values = tl.load(rows[:, None] + channels)
    else:
        values = tl.load(rows[:, None] + channels, channels < WIDTH, 0.0)
    if values.dtype == tl.float8e4nv:
        values = values.to(tl.float32)  # the direct conversion to bfloat16 takes a much slower instruction
    return values.to(dtype)


@triton.jit(do_not_specialize=["table", "table_stride", "starts", "lengths", "first_sequence"])
def _attend(
    front: tl.tensor, front_token: tl.tensor, front_head: tl.tensor,
    back: tl.tensor, back_token: tl.tensor, back_head: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, starts: tl.tensor, lengths: tl.tensor, first_sequence: tl.tensor,
    sinks: tl.tensor, parts: tl.tensor, log_sums: tl.tensor, scale: tl.tensor, out_factor: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    FRONT: tl.constexpr, BACK: tl.constexpr, VALUE: tl.constexpr,
    FRONT_TILE: tl.constexpr, BACK_TILE: tl.constexpr, VALUE_TILE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Without `starts`, sequence s has the single token s. Without `log_sums`, there is one split."""
    # The last rows see the most keys, so they start first.
    block, kv_head = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits, sequence = tl.program_id(1), tl.num_programs(1), first_sequence + tl.program_id(2)
    length = tl.load(lengths + sequence)
    if starts is None:
        first_token, num_new = sequence, 1
    else:
        first_token = tl.load(starts + sequence)
        num_new = tl.load(starts + sequence + 1) - first_token
        if block * ROWS >= num_new * GROUP:
            return
    rows = block * ROWS + tl.arange(0, ROWS)
    live = rows < num_new * GROUP
    new, heads = tl.minimum(rows // GROUP, num_new - 1), (kv_head * GROUP + rows % GROUP).to(tl.int64)
    tokens, positions = (first_token + new).to(tl.int64), length - num_new + new

    begin, end = 0, tl.minimum(length - num_new + (block * ROWS + ROWS - 1) // GROUP + 1, length)
    if WINDOW:
        begin = tl.maximum(length - num_new + block * ROWS // GROUP - WINDOW + 1, 0)
    if log_sums is not None:
        share = tl.cdiv(end - begin, splits * KEYS) * KEYS
        begin += split * share
        end = tl.minimum(end, begin + share)

    dtype: tl.constexpr = front.dtype.element_ty
    q_front = _load_rows(front + tokens * front_token + heads * front_head, dtype, FRONT, FRONT_TILE)
    if BACK:
        q_back = _load_rows(back + tokens * back_token + heads * back_head, dtype, BACK, BACK_TILE)
    peak, mass = tl.full((ROWS,), NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # a sink is one more key with no value, which only the first split sees
        peak = tl.where(split == 0, tl.maximum(tl.load(sinks + heads) * LOG2_E, NOTHING), peak)
        mass = tl.where(split == 0, 1.0, mass)
    total = tl.zeros((ROWS, VALUE_TILE), tl.float32)
    pages = table + sequence.to(tl.int64) * table_stride
    for start in range(begin, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        held = tl.minimum(keys, end - 1).to(tl.uint32)  # past the end, the last key is read again and hidden below
        cells = (tl.load(pages + held // PAGE).to(tl.int64) * PAGE + held % PAGE) * KV_HEADS + kv_head
        k_front = _load_rows(k_cache + cells * (FRONT + BACK), dtype, FRONT, FRONT_TILE)
        scores = tl.dot(q_front, k_front.T, input_precision="ieee")
        if BACK:
            k_back = _load_rows(k_cache + cells * (FRONT + BACK) + FRONT, dtype, BACK, BACK_TILE)
            scores = tl.dot(q_back, k_back.T, scores, input_precision="ieee")
        visible = keys[None, :] <= positions[:, None]
        if WINDOW:
            visible &= keys[None, :] > positions[:, None] - WINDOW
        scores = tl.where(visible, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * fade + tl.sum(weights, 1)
        values = k_front if v_cache is None else _load_rows(v_cache + cells * VALUE, dtype, VALUE, VALUE_TILE)
        total = tl.dot(weights.to(dtype), values, total * fade[:, None], input_precision="ieee")

    mass = tl.maximum(mass, 1.0)  # the peak itself weighs 1, so this changes only rows that saw nothing
    targets = (tokens * (KV_HEADS * GROUP) + heads) * splits + split
    if log_sums is not None:
        tl.store(log_sums + targets, peak + tl.log2(mass), live)
        live &= peak > NOTHING
    channels = tl.arange(0, VALUE_TILE)[None, :]
    total *= (out_factor / mass)[:, None]
    tl.store(parts + targets[:, None] * VALUE + channels, total, live[:, None] & (channels < VALUE))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: tl.tensor,
    VALUE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Averages one head's splits by their softmax mass. Those that saw nothing were never written."""
    row, channels = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    every = tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_sums + row * splits + every, every < splits, NOTHING)
    peak = tl.max(logs)
    total = tl.zeros((SPLITS, BLOCK), tl.float32)
    for start in range(0, tl.max(tl.where(logs > NOTHING, every + 1, 0)), SPLITS):
        some = start + tl.arange(0, SPLITS)[:, None]
        log = tl.load(log_sums + row * splits + some, some < splits, NOTHING)
        wanted = (log > NOTHING) & (channels < VALUE)[None, :]
        total += tl.exp2(log - peak) * tl.load(parts + (row * splits + some) * VALUE + channels[None, :], wanted, 0.0)
    tl.store(out + row * VALUE + channels, tl.sum(total, 0) / tl.sum(tl.exp2(logs - peak)), channels < VALUE)
