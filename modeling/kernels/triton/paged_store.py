"""Rotary embedding fused with the write into a paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.fp8 import narrow, readable
from modeling.kernels.triton.overlap import await_inputs_briefly, can_overlap

HEADS = 16  # query heads a program; each KV head of a token has a program of its own


def find_slots(tables: Tensor, table_rows: Tensor, positions: Tensor, page_size: int) -> Tensor:
    assert tables.stride(2) == 1
    slots = tables.new_empty(len(tables), len(positions))
    _find_slots[triton.cdiv(len(positions), 128), len(tables)](
        tables, *tables.stride()[:2], table_rows.contiguous(), positions.contiguous(), slots, len(positions),
        PAGE=page_size, BLOCK=128,
    )  # fmt: skip
    return slots


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    turns: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_factor: float = 1.0,
    v_factor: float = 1.0,
) -> None:
    assert q.stride(2) == k.stride(2) == v.stride(2) == turns.stride(1) == 1
    assert k_cache.is_contiguous() and v_cache.is_contiguous()
    _rotate_and_store[len(q), triton.cdiv(q.shape[1], HEADS) + k.shape[1]](
        q, *q.stride()[:2], k, *k.stride()[:2], v, *v.stride()[:2], turns, turns.stride(0),
        readable(k_cache), readable(v_cache), slots.contiguous(), float(k_factor), float(v_factor),
        Q_HEADS=q.shape[1], KV_HEADS=k.shape[1], K_WIDTH=k.shape[2], V_WIDTH=v.shape[2], HALF=turns.shape[1] // 2,
        HEADS=HEADS, PAIRS=triton.next_power_of_2(turns.shape[1] // 2),
        BLOCK=triton.next_power_of_2(max(k.shape[2], v.shape[2])), num_warps=1, launch_pdl=can_overlap(),
    )  # fmt: skip


def rotate_and_store_latent(
    q_rotary: Tensor,
    latent: Tensor,
    norm_weight: Tensor,
    eps: float,
    turns: Tensor,
    cache: Tensor,
    slots: Tensor,
    factor: float = 1.0,
) -> None:
    assert q_rotary.stride(2) == latent.stride(1) == turns.stride(1) == 1 and cache.is_contiguous()
    _rotate_and_store_latent[len(latent), triton.cdiv(q_rotary.shape[1], HEADS) + 1](
        q_rotary, *q_rotary.stride()[:2], latent, latent.stride(0), norm_weight, eps, turns, turns.stride(0),
        readable(cache), slots.contiguous(), float(factor),
        Q_HEADS=q_rotary.shape[1], WIDTH=len(norm_weight), HALF=turns.shape[1] // 2, HEADS=HEADS,
        PAIRS=triton.next_power_of_2(turns.shape[1] // 2), BLOCK=triton.next_power_of_2(len(norm_weight)), num_warps=1,
        launch_pdl=can_overlap(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["pool_stride", "row_stride", "table_rows", "positions", "num_tokens"])
def _find_slots(
    tables: tl.tensor, pool_stride: tl.tensor, row_stride: tl.tensor, table_rows: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, num_tokens: tl.tensor, PAGE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pool = tl.program_id(1).to(tl.int64)
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = tokens < num_tokens
    position = tl.load(positions + tokens, live)
    row = tables + pool * pool_stride + tl.load(table_rows + tokens, live).to(tl.int64) * row_stride
    page = tl.load(row + position // PAGE, live)
    tl.store(slots + pool * num_tokens + tokens, page * PAGE + position % PAGE, live)


@triton.jit
def _put(targets: tl.tensor, values: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(targets, narrow(values, targets.dtype.element_ty), wanted)


@triton.jit
def _rotate(
    source: tl.tensor, target: tl.tensor, live: tl.tensor, turns: tl.tensor, factor: tl.tensor,
    HALF: tl.constexpr, PAIRS: tl.constexpr, NEIGHBOURS: tl.constexpr,
) -> None:  # fmt: skip
    """Turns the heads at `source` (one pointer, or a column of them) into `target`, which may be the same."""
    pairs = tl.arange(0, PAIRS)[None, :]
    cos, sin = tl.load(turns + pairs, pairs < HALF) * factor, tl.load(turns + HALF + pairs, pairs < HALF) * factor
    if NEIGHBOURS:
        channels = tl.arange(0, 2 * PAIRS)[None, :]
        wanted = live & (channels < 2 * HALF)
        a, b = tl.load(source + channels, wanted).to(tl.float32).reshape(wanted.shape[0], PAIRS, 2).split()
        tl.debug_barrier()  # several threads may read an element that one of them overwrites
        _put(target + channels, tl.interleave(a * cos - b * sin, b * cos + a * sin), wanted)
    else:
        wanted = live & (pairs < HALF)
        a, b = tl.load(source + pairs, wanted).to(tl.float32), tl.load(source + HALF + pairs, wanted).to(tl.float32)
        tl.debug_barrier()
        _put(target + pairs, a * cos - b * sin, wanted)
        _put(target + HALF + pairs, b * cos + a * sin, wanted)


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, k: tl.tensor, k_token: tl.tensor, k_head: tl.tensor,
    v: tl.tensor, v_token: tl.tensor, v_head: tl.tensor, turns: tl.tensor, turns_token: tl.tensor,
    k_cache: tl.tensor, v_cache: tl.tensor, slots: tl.tensor, k_factor: tl.tensor, v_factor: tl.tensor,
    Q_HEADS: tl.constexpr, KV_HEADS: tl.constexpr, K_WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs_briefly()
    token = tl.program_id(0).to(tl.int64)
    job = tl.program_id(1)
    turns += token * turns_token
    if job < KV_HEADS:
        row = tl.load(slots + token).to(tl.int64) * KV_HEADS + job
        key = k + token * k_token + job * k_head
        channels = tl.arange(0, BLOCK)
        unturned = (channels >= 2 * HALF) & (channels < K_WIDTH)
        in_value = channels < V_WIDTH
        rest = tl.load(key + channels, unturned).to(tl.float32)
        value = tl.load(v + token * v_token + job * v_head + channels, in_value).to(tl.float32)
        _rotate(key, k_cache + row * K_WIDTH, True, turns, k_factor, HALF, PAIRS, False)
        _put(k_cache + row * K_WIDTH + channels, rest * k_factor, unturned)
        _put(v_cache + row * V_WIDTH + channels, value * v_factor, in_value)
    else:
        heads = (job - KV_HEADS) * HEADS + tl.arange(0, HEADS)[:, None]
        queries = q + token * q_token + heads * q_head
        _rotate(queries, queries, heads < Q_HEADS, turns, 1.0, HALF, PAIRS, False)


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store_latent(
    q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, latent: tl.tensor, latent_token: tl.tensor,
    weight: tl.tensor, eps: tl.tensor, turns: tl.tensor, turns_token: tl.tensor,
    cache: tl.tensor, slots: tl.tensor, factor: tl.tensor,
    Q_HEADS: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, PAIRS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs_briefly()
    token = tl.program_id(0).to(tl.int64)
    job = tl.program_id(1)
    turns += token * turns_token
    if job == 0:
        source = latent + token * latent_token
        target = cache + tl.load(slots + token).to(tl.int64) * (WIDTH + 2 * HALF)
        channels = tl.arange(0, BLOCK)
        c = tl.load(source + channels, channels < WIDTH, 0.0).to(tl.float32)
        c *= tl.rsqrt(tl.sum(c * c) / WIDTH + eps) * tl.load(weight + channels, channels < WIDTH).to(tl.float32)
        _put(target + channels, c * factor, channels < WIDTH)
        _rotate(source + WIDTH, target + WIDTH, True, turns, factor, HALF, PAIRS, True)
    else:
        heads = (job - 1) * HEADS + tl.arange(0, HEADS)[:, None]
        queries = q + token * q_token + heads.to(tl.int64) * q_head
        _rotate(queries, queries, heads < Q_HEADS, turns, 1.0, HALF, PAIRS, True)
