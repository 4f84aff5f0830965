"""Flash attention over packed sequences. A program takes a few places of one sequence, for the heads of one key.

Only `packing.starts` tells the kernel of the lengths, so one compilation and one CUDA graph serve any of them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.tower_attention import Packing

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _find_sequence(starts: tl.tensor, num_sequences: tl.tensor, block: tl.tensor, PLACES: tl.constexpr) -> tl.tensor:
    """Sequence i has the blocks from starts[i] // PLACES + i on, which is enough of them wherever it starts."""
    low, high = 0, num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // PLACES + middle <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def _rows(order: tl.tensor, start: tl.tensor, places: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The rows at these places, counted from the sequence's first."""
    if order is not None:
        return tl.load(order + start + places, places < length, other=start) - start
    else:
        return places


@triton.jit
def _load(
    heads: tl.tensor, valid: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if MASKED:
        return tl.load(heads[:, None] + channels, valid[:, None] & (channels < SIZE), other=0.0)
    else:
        return tl.load(heads[:, None] + channels, channels < SIZE, other=0.0)


@triton.jit(do_not_specialize=["num_sequences"])
def _attend(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, starts: tl.tensor, order: tl.tensor, sinks: tl.tensor,
    num_sequences: tl.tensor, Q_ROW: tl.constexpr, Q_HEAD: tl.constexpr, K_ROW: tl.constexpr, K_HEAD: tl.constexpr,
    V_ROW: tl.constexpr, V_HEAD: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    MAIN: tl.constexpr, REST: tl.constexpr, SCALE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    PLACES: tl.constexpr, SHARING: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # under a causal mask the last ones take longest
    sequence = _find_sequence(starts, num_sequences, block, PLACES)
    start = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - start
    first = (block - start // PLACES - sequence) * PLACES
    if first >= length:
        return
    QUERIES: tl.constexpr = PLACES * SHARING
    places = first + tl.arange(0, QUERIES) // SHARING
    heads = tl.program_id(1) * SHARING + tl.arange(0, QUERIES) % SHARING
    kv_head = tl.program_id(1) * SHARING // GROUP
    rows = start.to(tl.int64) + _rows(order, start, places, length)
    valid = places < length
    q += rows * Q_ROW + heads * Q_HEAD
    k += start.to(tl.int64) * K_ROW + kv_head * K_HEAD
    v += start.to(tl.int64) * V_ROW + kv_head * V_HEAD

    q_main = _load(q, valid, 0, MAIN, SIZE, True)
    main = tl.zeros([QUERIES, MAIN], tl.float32)
    if REST > 0:
        q_rest = _load(q, valid, MAIN, REST, SIZE, True)
        rest = tl.zeros([QUERIES, REST], tl.float32)
    # Scores are in base 2. The peak starts finite, because a block of keys may lie wholly outside a row's band.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        peak = tl.load(sinks + heads).to(tl.float32) * _LOG2_E
        total += 1.0

    # Every query sees the keys below `low`, if it has no limit behind it. Only those from there on need a mask.
    low, high = length // KEYS * KEYS, length
    if AFTER is not None:
        low, high = tl.minimum(length, first + AFTER + 1) // KEYS * KEYS, tl.minimum(length, first + PLACES + AFTER)
    if BEFORE is not None:
        low = tl.maximum(0, first - BEFORE)
    for MASKED in tl.static_range(0 if BEFORE is None else 1, 2):
        for offset in tl.range(
            low if MASKED else 0, high if MASKED else low, KEYS, num_stages=1 if MASKED and BEFORE is None else None
        ):
            seen = offset + tl.arange(0, KEYS)
            keys = _rows(order, start, seen, length)
            present = seen < length
            k_main = _load(k + keys * K_ROW, present, 0, MAIN, SIZE, MASKED)
            scores = tl.dot(q_main, k_main.T, input_precision="ieee")
            if REST > 0:
                k_rest = _load(k + keys * K_ROW, present, MAIN, REST, SIZE, MASKED)
                scores = tl.dot(q_rest, k_rest.T, scores, input_precision="ieee")
            if MASKED:
                visible = present[None, :]
                if AFTER is not None:
                    visible = seen[None, :] <= tl.minimum(places + AFTER, length - 1)[:, None]
                if BEFORE is not None:
                    visible = visible & (seen[None, :] >= (places - BEFORE)[:, None])
                scores = tl.where(visible, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
            shares = tl.exp2(scores * SCALE - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(shares, 1)
            shares = shares.to(q_main.dtype)
            main *= decay[:, None]
            v_main = _load(v + keys * V_ROW, present, 0, MAIN, SIZE, MASKED)
            if REST > 0:
                rest *= decay[:, None]
                v_rest = _load(v + keys * V_ROW, present, MAIN, REST, SIZE, MASKED)
            main = tl.dot(shares, v_main, main, input_precision="ieee")
            if REST > 0:
                rest = tl.dot(shares, v_rest, rest, input_precision="ieee")

    share = 1 / tl.where(valid, total, 1.0)[:, None]
    targets = (out + (rows * HEADS + heads) * SIZE)[:, None]
    channels = tl.arange(0, MAIN)
    tl.store(targets + channels, main * share, valid[:, None] & (channels < SIZE))
    if REST > 0:
        last = MAIN + tl.arange(0, REST)
        tl.store(targets + last, rest * share, valid[:, None] & (last < SIZE))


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
    registers = None
    if q.dtype == torch.float32:
        queries = 32
        keys = 32
        warps = 4
        stages = 2
    elif before is None:
        queries = 128
        keys = 64
        warps = 8
        stages = 3
        registers = 128 if size <= 80 else None  # so that two programs share a core, and hide each other's softmax
    else:
        queries, keys, warps, stages = (64, 64, 4, 2) if reordered else (64, 32, 4, 3)
    group = num_heads // k.shape[1]
    sharing = math.gcd(group, 8)
    places = queries // sharing
    num_sequences = len(packing.starts) - 1
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    _attend[len(q) // places + num_sequences, num_heads // sharing](
        q, k, v, out, packing.starts, packing.order if reordered else None, sinks, num_sequences,
        *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], num_heads, group,
        size, main, rest, size**-0.5 * _LOG2_E.value,
        before, after, places, sharing, keys, num_warps=warps, num_stages=stages, maxnreg=registers,
    )  # fmt: skip
    return out
