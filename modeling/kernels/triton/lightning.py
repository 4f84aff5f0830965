"""Lightning attention. A program owns some value channels of one head's state, and keeps them in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.paged import Sequences


def lightning_attention(qkv: Tensor, rates: Tensor, states: Tensor, slots: Tensor, sequences: Sequences) -> Tensor:
    assert qkv.stride(2) == 1 and qkv.stride(1) == qkv.shape[2] and states.is_contiguous()
    num_heads = states.shape[1]
    width = states.shape[3]
    out = qkv.new_empty(len(qkv), num_heads, width)
    keys = max(16, triton.next_power_of_2(width))
    exact = qkv.dtype == torch.float32
    values = min(keys, 32 if exact else 64)
    tensors = qkv, qkv.stride(0), rates, states, slots, sequences.starts, sequences.lengths, out
    grid = num_heads, triton.cdiv(width, values)
    if sequences.num_single:
        _decode[sequences.num_single, *grid](*tensors, num_heads, width, keys, values)
    if num_longer := len(slots) - sequences.num_single:
        block, precision = (16, "ieee") if exact else (64, "tf32")
        _prefill[num_longer, *grid](
            *tensors, sequences.num_single, num_heads, width, keys, values, block, precision, num_warps=8, num_stages=2
        )
    return out


@triton.jit
def _silu(places: tl.tensor, live: tl.tensor) -> tl.tensor:
    x = tl.load(places, live, 0.0).to(tl.float32)
    return x * tl.sigmoid(x)


@triton.jit(do_not_specialize=["slots", "starts", "lengths"])
def _decode(
    qkv: tl.tensor, stride: tl.tensor, rates: tl.tensor, states: tl.tensor, slots: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, out: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    keys, values = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    length = tl.load(lengths + sequence)
    row = qkv + sequence * stride + head * 3 * WIDTH
    places = states + ((tl.load(slots + sequence).to(tl.int64) * HEADS + head) * WIDTH + keys) * WIDTH + values
    lengths_here = tl.where((keys < WIDTH) & (values < WIDTH), length, 0)
    state = tl.load(places, lengths_here > 1, 0.0) * tl.exp(-tl.load(rates + head))
    state += _silu(row + WIDTH + keys, keys < WIDTH) * _silu(row + 2 * WIDTH + values, values < WIDTH)
    tl.store(places, state, lengths_here > 0)
    mixed = tl.sum(_silu(row + keys, keys < WIDTH) * state, 0, keep_dims=True)
    tl.store(out + (sequence * HEADS + head) * WIDTH + values, mixed.to(out.dtype.element_ty), values < WIDTH)


@triton.jit(do_not_specialize=["slots", "starts", "lengths", "num_single"])
def _prefill(
    qkv: tl.tensor, stride: tl.tensor, rates: tl.tensor, states: tl.tensor, slots: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, out: tl.tensor, num_single: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0) + num_single
    head = tl.program_id(1)
    keys, values = tl.arange(0, KEYS), tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    start = tl.load(starts + sequence)
    stop = tl.load(starts + sequence + 1)
    rate = tl.load(rates + head)
    places = states + ((tl.load(slots + sequence).to(tl.int64) * HEADS + head) * WIDTH + keys[:, None]) * WIDTH + values
    live = (keys[:, None] < WIDTH) & (values < WIDTH)
    state = tl.load(places, tl.where(live, tl.load(lengths + sequence), 0) > stop - start, 0.0)
    steps = tl.arange(0, BLOCK)[:, None]
    ages = steps - tl.arange(0, BLOCK)[None, :]
    decay = tl.where(ages >= 0, tl.exp(-rate * tl.maximum(ages, 0)), 0.0)
    for first in range(start, stop, BLOCK):
        count = tl.minimum(stop - first, BLOCK)
        tokens = (first + steps).to(tl.int64)
        rows = qkv + tokens * stride + head * 3 * WIDTH
        in_keys = (steps < count) & (keys[None, :] < WIDTH)
        in_values = (steps < count) & (values < WIDTH)
        q = _silu(rows + keys[None, :], in_keys)
        k = _silu(rows + WIDTH + keys[None, :], in_keys)
        v = _silu(rows + 2 * WIDTH + values, in_values)
        within = tl.dot(q, tl.trans(k), input_precision=PRECISION) * decay
        mixed = tl.dot(q, state, input_precision=PRECISION) * tl.exp(-rate * (steps + 1))
        mixed = tl.dot(within, v, mixed, input_precision=PRECISION)
        tl.store(out + (tokens * HEADS + head) * WIDTH + values, mixed.to(out.dtype.element_ty), in_values)
        faded = v * tl.exp(-rate * tl.maximum(count - 1 - steps, 0))
        state = tl.dot(tl.trans(k), faded, state * tl.exp(-rate * count), input_precision=PRECISION)
    tl.store(places, state, live)
