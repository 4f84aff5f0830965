"""Flash attention over packed sequences. A program takes one block of one sequence's queries, for one head."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.tower_attention import Packing

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _rows(
    order: tl.tensor, start: tl.tensor, places: tl.tensor, length: tl.tensor, REORDERED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rows at these places, counted from the sequence's first."""
    if REORDERED:
        return tl.load(order + start + places, places < length, other=start) - start
    else:
        return places


@triton.jit
def _load(
    base: tl.tensor, rows: tl.tensor, valid: tl.tensor, STRIDE: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = FIRST + tl.arange(0, COUNT)
    return tl.load(base + rows[:, None] * STRIDE + channels, valid[:, None] & (channels < SIZE), other=0.0)


@triton.jit(do_not_specialize=["num_blocks"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, starts: tl.tensor, order: tl.tensor, sinks: tl.tensor,
    num_blocks: tl.tensor, Q_ROW: tl.constexpr, Q_HEAD: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr,
    V_ROW: tl.constexpr, V_HEAD: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, SCALE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    REORDERED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, first, head = tl.program_id(0) // num_blocks, tl.program_id(0) % num_blocks * QUERIES, tl.program_id(1)
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start
    if first >= length:
        return
    q += start.to(tl.int64) * Q_ROW + head * Q_HEAD
    k += start.to(tl.int64) * K_ROW + head // GROUP * K_HEAD
    v += start.to(tl.int64) * V_ROW + head // GROUP * V_HEAD
    out += (start.to(tl.int64) * HEADS + head) * SIZE

    places = first + tl.arange(0, QUERIES)
    rows, valid = _rows(order, start, places, length, REORDERED), places < length
    q_main, main = _load(q, rows, valid, Q_ROW, 0, MAIN, SIZE), tl.zeros([QUERIES, MAIN], tl.float32)
    if REST > 0:
        q_rest, rest = _load(q, rows, valid, Q_ROW, MAIN, REST, SIZE), tl.zeros([QUERIES, REST], tl.float32)
    # Scores are in base 2. The peak starts finite, because a block of keys may lie wholly outside a row's band.
    peak, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        peak = tl.zeros([QUERIES], tl.float32) + tl.load(sinks + head).to(tl.float32) * _LOG2_E
        total += 1.0

    low, high = 0, length
    if BEFORE is not None:
        low = tl.maximum(0, first - BEFORE)
    if AFTER is not None:
        high = tl.minimum(length, first + QUERIES + AFTER)
    for offset in range(low, high, KEYS):
        seen = offset + tl.arange(0, KEYS)
        keys, present = _rows(order, start, seen, length, REORDERED), seen < length
        scores = tl.dot(q_main, _load(k, keys, present, K_ROW, 0, MAIN, SIZE).T, input_precision="ieee")
        if REST > 0:
            scores = tl.dot(q_rest, _load(k, keys, present, K_ROW, MAIN, REST, SIZE).T, scores, input_precision="ieee")
        visible = present[None, :]
        if BEFORE is not None:
            visible = visible & (places[:, None] - seen[None, :] <= BEFORE)
        if AFTER is not None:
            visible = visible & (seen[None, :] - places[:, None] <= AFTER)
        scores = tl.where(visible, scores * SCALE, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(shares, 1)
        values = _load(v, keys, present, V_ROW, 0, MAIN, SIZE)
        shares = shares.to(values.dtype)
        main = tl.dot(shares, values, main * decay[:, None], input_precision="ieee")
        if REST > 0:
            more = _load(v, keys, present, V_ROW, MAIN, REST, SIZE)
            rest = tl.dot(shares, more, rest * decay[:, None], input_precision="ieee")

    total = tl.where(valid, total, 1.0)[:, None]
    targets, channels = out + rows[:, None] * (HEADS * SIZE), tl.arange(0, MAIN)
    tl.store(targets + channels, main / total, valid[:, None] & (channels < SIZE))
    if REST > 0:
        last = MAIN + tl.arange(0, REST)
        tl.store(targets + last, rest / total, valid[:, None] & (last < SIZE))


def tower_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    before: int | None = None,
    after: int | None = None,
    sinks: Tensor | None = None,
    reordered: bool = False,
) -> Tensor:
    _, num_heads, size = q.shape
    # A block's width is a power of two, so a head of 72 is multiplied as 64 + 16 rather than as 128.
    main = max(16, 1 << (size.bit_length() - 1))
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    # Nothing that is compiled in depends on the lengths.
    if q.dtype == torch.float32:
        queries, keys, warps, stages = 32, 32, 4, 2
    elif before is None:
        queries, keys, warps, stages = 128, 64, 8, 3
    else:
        queries, keys, warps, stages = 64, 64, 4, 2
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    order = packing.order if reordered else None
    num_blocks = triton.cdiv(max(packing.lengths), queries)
    _attend[num_blocks * len(packing.lengths), num_heads](
        q, k, v, out, packing.starts, order, sinks, num_blocks,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], num_heads, num_heads // k.shape[1],
        size, main, rest, size**-0.5 * _LOG2_E.value,
        before, after, order is not None, queries, keys, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
