"""The gated delta rule, S = exp(g) S + k'u with u = beta (v - k exp(g) S) and out = q S, and the convolution before it.

A token's channels are grouped by key head: [query | key | the values of each value head that shares them].

Both can take back draft tokens without being told to. A short sequence leaves its last tokens, which may be drafts, out
of S and in a log. The next step starts after those that were accepted, and so knows how many of the log to apply.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel
from modeling.kernels.paged import Sequences

NORM_EPS = 1e-6
_CHUNK = 64


class DeltaMemory(NamedTuple):
    """By slot and value head. Without draft tokens there is no log."""

    states: Tensor  # float32 [slots, heads, key width, value width]
    logs: Tensor | None = None  # float32 [slots, heads, draft tokens, k | u | g]
    applied: Tensor | None = None  # int32 [slots, heads]: the number of positions in the state; the log's follow


@kernel
def convolve(x: Tensor, taps: Tensor, rings: Tensor, slots: Tensor, sequences: Sequences, key_width: int) -> Tensor:
    """SiLU of a causal depthwise convolution over [tokens, key heads, channels]. Then keys get length 1, and queries
    1 / sqrt(key width).

    `taps` is float32 [taps, key heads, channels], the newest last. Position p's input is kept in
    `rings[slot, :, p % n]`, whose length n covers the earlier taps and the draft tokens.
    """
    out = torch.zeros_like(x)
    ring_length = rings.shape[2]
    num_earlier = len(taps) - 1
    for _, rows, position, slot in _each(sequences, slots):
        ring = rings[slot].transpose(0, 1)
        count = rows.stop - rows.start
        positions = torch.arange(position - num_earlier, position + count, device=x.device)
        earlier = torch.where(positions[:num_earlier, None, None] >= 0, ring[positions[:num_earlier] % ring_length], 0)
        inputs = torch.cat((earlier, x[rows]))
        mixed = F.silu(torch.stack([tap * inputs[age : age + count] for age, tap in enumerate(taps)]).sum(0))
        query_key = mixed[..., : 2 * key_width].unflatten(-1, (2, key_width))
        query_key *= (query_key.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()
        mixed[..., :key_width] *= key_width**-0.5
        out[rows] = mixed
        num_kept = min(count, ring_length)
        ring[positions[-num_kept:] % ring_length] = inputs[-num_kept:]
    return out


@kernel
def delta_rule(
    x: Tensor, gates: Tensor, decay: Tensor, memory: DeltaMemory, slots: Tensor, sequences: Sequences
) -> Tensor:
    """The output of `convolve`, to [tokens, value heads, value width].

    `gates` is [tokens, b | a] and `decay` float32 [rate | bias, value heads]: beta = sigmoid(b), and
    g = -rate * softplus(a + bias). A sequence with no earlier tokens starts from zero, whatever its slot holds.
    """
    _, num_heads, key_width, value_width = memory.states.shape
    q, k, v = x.float().split([key_width, key_width, x.shape[2] - 2 * key_width], -1)
    q, k = (part.repeat_interleave(num_heads // x.shape[1], 1) for part in (q, k))
    b, a = gates.float()[..., None].chunk(2, 1)
    g = -decay[0, :, None] * F.softplus(a + decay[1, :, None])
    by_head = [part.transpose(0, 1) for part in (q, k, v.reshape(len(x), num_heads, -1), g, b.sigmoid())]

    out = x.new_zeros(len(x), num_heads, value_width)
    for index, rows, position, slot in _each(sequences, slots):
        state = _recall(memory, slot, position)
        num_logged = 0
        if memory.logs is not None and index < sequences.num_single:
            num_logged = min(memory.logs.shape[2], rows.stop - rows.start - 1)
        certain = rows.stop - num_logged
        for first in range(rows.start, certain, _CHUNK):
            chunk = slice(first, min(certain, first + _CHUNK))
            out[chunk], updates = _run_chunk(state, *(part[:, chunk] for part in by_head))
            state = _apply(state, updates)
        memory.states[slot] = state
        if memory.logs is not None and memory.applied is not None:
            memory.applied[slot] = position + certain - rows.start
            if num_logged:
                chunk = slice(certain, rows.stop)
                out[chunk], memory.logs[slot, :, :num_logged] = _run_chunk(state, *(p[:, chunk] for p in by_head))
    return out


def _each(sequences: Sequences, slots: Tensor) -> Iterator[tuple[int, slice, int, int]]:
    """The index, rows, first position and slot of each sequence that is not padding."""
    starts = sequences.starts.tolist()
    for index, (length, slot) in enumerate(zip(sequences.lengths.tolist(), slots.tolist(), strict=True)):
        start, stop = starts[index : index + 2]
        if length:
            yield index, slice(start, stop), length - (stop - start), slot


def _recall(memory: DeltaMemory, slot: int, position: int) -> Tensor:
    """The state before `position`."""
    if position == 0:
        return torch.zeros_like(memory.states[slot])
    if memory.logs is None or memory.applied is None:
        return memory.states[slot]
    num_accepted = position - int(memory.applied[slot, 0])
    return _apply(memory.states[slot], memory.logs[slot, :, :num_accepted])


def _run_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """From [heads, tokens, ...]: the outputs [tokens, heads, width], and the updates [heads, tokens, k | u | g]."""
    total = g.cumsum(1)
    fading = (total - total.mT).tril().exp().tril()
    errors = beta * (v - total.exp() * (k @ state))
    u = torch.linalg.solve_triangular(beta * (k @ k.mT) * fading, errors, upper=False, unitriangular=True)
    out = total.exp() * (q @ state) + (q @ k.mT * fading) @ u
    return out.transpose(0, 1), torch.cat((k, u, g), -1)


def _apply(state: Tensor, updates: Tensor) -> Tensor:
    k, u, g = updates.split([*state.shape[1:], 1], -1)
    whole = g.sum(1, keepdim=True)
    return torch.baddbmm(state * whole.exp(), k.mT, u * (whole - g.cumsum(1)).exp())
