"""The operations of `delta.py`.

Short sequences follow the recurrence, with a head's state in registers. Long ones go by chunks: what depends only on a
chunk's own tokens is solved for all chunks at once, and a scan then carries the state through them.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.delta import NORM_EPS, DeltaMemory
from modeling.kernels.paged import Sequences
from modeling.kernels.triton.overlap import await_inputs, can_overlap

_MAX_SPLITS = 32  # programs that share a long sequence's tiles or chunks
_PLACES = ["starts", "lengths"]  # views of one upload, at any alignment


def convolve(x: Tensor, taps: Tensor, rings: Tensor, slots: Tensor, sequences: Sequences, key_width: int) -> Tensor:
    assert x[0].is_contiguous() and taps.is_contiguous() and rings.is_contiguous()
    _, num_heads, width = x.shape
    out = x.new_empty(x.shape)

    def launch(first: int, count: int, tokens: int, splits: int) -> None:
        _convolve[count, num_heads * triton.cdiv(width, key_width), splits](
            x, x.stride(0), taps, rings, out, slots, sequences.starts, sequences.lengths, first,
            HEADS=num_heads, WIDTH=width, KEY_WIDTH=key_width, TAPS=len(taps), RING=rings.shape[2], EPS=NORM_EPS,
            TOKENS=tokens, KEPT=triton.next_power_of_2(rings.shape[2]), BLOCK=triton.next_power_of_2(key_width),
            num_warps=1 if tokens <= 4 else 4, launch_pdl=can_overlap(),
        )  # fmt: skip

    if num_short := sequences.num_single:
        launch(0, num_short, triton.next_power_of_2(len(taps)), splits=1)
    if num_long := len(slots) - num_short:
        launch(num_short, num_long, 16, splits=min(_MAX_SPLITS, triton.cdiv(sequences.max_new, 64)))
    return out


def delta_rule(
    x: Tensor, gates: Tensor, decay: Tensor, memory: DeltaMemory, slots: Tensor, sequences: Sequences
) -> Tensor:
    assert x.is_contiguous() and gates.stride(1) == 1 and memory.states.is_contiguous()
    _, num_heads, key_width, value_width = memory.states.shape
    out = x.new_zeros(len(x), num_heads, value_width)
    keys, values = (max(16, triton.next_power_of_2(width)) for width in (key_width, value_width))
    sizes = {"HEADS": num_heads, "SHARING": num_heads // x.shape[1], "KEY_WIDTH": key_width, "VALUE_WIDTH": value_width}
    places = sequences.starts, sequences.lengths, sequences.num_single
    num_logged = 0 if memory.logs is None else memory.logs.shape[2]

    # With a log, long sequences pass through here too, to apply what was accepted of it.
    if count := (len(slots) if num_logged else sequences.num_single):
        # One program takes all of a head that has a log, since it both reads and rewrites that.
        channels, warps = (values, 8) if num_logged else (min(values, 32), 4)
        _recur[count, num_heads, triton.cdiv(value_width, channels)](
            x, gates, gates.stride(0), decay, *memory, out, slots, *places,
            **sizes, LOGGED=num_logged, KEYS=keys, VALUES=channels, num_warps=warps, launch_pdl=can_overlap(),
        )  # fmt: skip
    if num_long := len(slots) - sequences.num_single:
        exact = x.dtype == torch.float32
        chunk, values = (16, min(values, 16)) if exact else (64, min(values, 32))
        solved = x.new_empty(len(x), num_heads, 3, chunk)
        totals = x.new_empty(len(x), num_heads, dtype=torch.float32)
        _solve[num_long, num_heads, min(_MAX_SPLITS, triton.cdiv(sequences.max_new, chunk))](
            x, gates, gates.stride(0), decay, solved, totals, *places, **sizes,
            KEYS=keys, CHUNK=chunk, LEVELS=int(math.log2(chunk)), PRECISION="ieee" if exact else "tf32", num_stages=1,
        )  # fmt: skip
        _scan[triton.cdiv(value_width, values), num_heads, num_long](
            x, solved, totals, memory.states, out, slots, *places, **sizes,
            KEYS=keys, VALUES=values, CHUNK=chunk, num_stages=2,
        )  # fmt: skip
    return out


@triton.jit
def _extent(starts: tl.tensor, lengths: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    """A sequence's first row, its number of rows (0 for padding), and its first position."""
    start = tl.load(starts + sequence)
    length = tl.load(lengths + sequence)
    count = tl.minimum(tl.load(starts + sequence + 1) - start, length)
    return start.to(tl.int64), count, length - count


@triton.jit(do_not_specialize=[*_PLACES, "slots", "first_sequence"])
def _convolve(
    x: tl.tensor, stride: tl.tensor, taps: tl.tensor, rings: tl.tensor, out: tl.tensor,
    slots: tl.tensor, starts: tl.tensor, lengths: tl.tensor, first_sequence: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, KEY_WIDTH: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
    EPS: tl.constexpr, TOKENS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a piece of a head, as wide as a key. Only the first tile reads the ring, so it also writes it."""
    await_inputs()
    PIECES: tl.constexpr = (WIDTH + KEY_WIDTH - 1) // KEY_WIDTH
    sequence = first_sequence + tl.program_id(0)
    head = tl.program_id(1) // PIECES
    piece = tl.program_id(1) % PIECES
    start, count, position = _extent(starts, lengths, sequence)
    channels = piece * KEY_WIDTH + tl.arange(0, BLOCK)[None, :]
    inside = (tl.arange(0, BLOCK)[None, :] < KEY_WIDTH) & (channels < WIDTH)
    inputs = x + start * stride + head * WIDTH + channels
    ring = rings + (tl.load(slots + sequence).to(tl.int64) * HEADS + head) * RING * WIDTH + channels

    for first in range(tl.program_id(2) * TOKENS, count, tl.num_programs(2) * TOKENS):
        rows = first + tl.arange(0, TOKENS)[:, None]
        live = inside & (rows < count)
        mixed = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            sources = rows + (tap + 1 - TAPS)
            values = tl.load(inputs + sources.to(tl.int64) * stride, live & (sources >= 0), 0.0).to(tl.float32)
            if tap + 1 < TAPS:
                in_ring = live & (sources < 0) & (position + sources >= 0)
                values += tl.load(ring + (position + sources + RING) % RING * WIDTH, in_ring, 0.0).to(tl.float32)
            mixed += values * tl.load(taps + (tap * HEADS + head) * WIDTH + channels, inside, 0.0)
        mixed *= tl.sigmoid(mixed)
        scale = tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + EPS) * tl.where(piece == 0, KEY_WIDTH**-0.5, 1.0)
        mixed *= tl.where(piece < 2, scale, 1.0)
        tl.store(out + ((start + rows) * HEADS + head) * WIDTH + channels, mixed, live)

    tl.debug_barrier()
    if tl.program_id(2) == 0:
        ages = tl.arange(0, KEPT)[:, None]
        latest = count - 1 - ages
        kept = inside & (ages < RING) & (latest >= 0)
        tl.store(ring + (position + latest) % RING * WIDTH, tl.load(inputs + latest.to(tl.int64) * stride, kept), kept)


@triton.jit
def _gates(gates: tl.tensor, live: tl.tensor, decay: tl.tensor, head: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Beta and g of the tokens whose rows begin at `gates`. Both are 0 for those that are not live."""
    beta = tl.sigmoid(tl.load(gates + head, live, 0.0).to(tl.float32))
    a = tl.load(gates + HEADS + head, live, 0.0).to(tl.float32) + tl.load(decay + HEADS + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
    return tl.where(live, beta, 0.0), tl.where(live, -tl.load(decay + head) * softplus, 0.0)


@triton.jit
def _queries(
    x: tl.tensor, rows: tl.tensor, head: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where a value head's query begins in each of `rows`."""
    return x + (rows * (HEADS // SHARING) + head // SHARING) * (2 * KEY_WIDTH + SHARING * VALUE_WIDTH)


@triton.jit(do_not_specialize=[*_PLACES, "slots", "num_short"])
def _recur(
    x: tl.tensor, gates: tl.tensor, gate_stride: tl.tensor, decay: tl.tensor,
    states: tl.tensor, logs: tl.tensor, applied: tl.tensor, out: tl.tensor,
    slots: tl.tensor, starts: tl.tensor, lengths: tl.tensor, num_short: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    LOGGED: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    ENTRY: tl.constexpr = KEY_WIDTH + VALUE_WIDTH + 1
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    start, count, position = _extent(starts, lengths, sequence)
    if count == 0:
        return
    keys = tl.arange(0, KEYS)[:, None]
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    in_key = keys < KEY_WIDTH
    in_value = values < VALUE_WIDTH
    own = tl.load(slots + sequence).to(tl.int64) * HEADS + head
    places = states + own * (KEY_WIDTH * VALUE_WIDTH) + (keys * VALUE_WIDTH + values)
    state = tl.load(places, tl.where(in_key & in_value, position, 0) > 0, 0.0)

    num_certain = count
    if LOGGED > 0:
        log = logs + own * (LOGGED * ENTRY)
        for accepted in range(tl.minimum(position - tl.load(applied + own), LOGGED)):
            old = log + accepted * ENTRY
            update = tl.load(old + keys, in_key, 0.0) * tl.load(old + KEY_WIDTH + values, in_value, 0.0)
            state = state * tl.exp(tl.load(old + ENTRY - 1)) + update
        tl.debug_barrier()  # the log has been read
        if sequence >= num_short:
            tl.store(applied + own, position + count)
            tl.store(places, state, in_key & in_value)
            return
        num_certain = tl.maximum(1, count - LOGGED)
        tl.store(applied + own, position + num_certain)

    for step in range(count):
        query = _queries(x, start + step, head, HEADS, SHARING, KEY_WIDTH, VALUE_WIDTH)
        q = tl.load(query + keys, in_key, 0.0).to(tl.float32)
        k = tl.load(query + KEY_WIDTH + keys, in_key, 0.0).to(tl.float32)
        v = tl.load(query + 2 * KEY_WIDTH + head % SHARING * VALUE_WIDTH + values, in_value, 0.0).to(tl.float32)
        beta, g = _gates(gates + (start + step) * gate_stride, count > 0, decay, head, HEADS)
        state *= tl.exp(g)
        u = beta * (v - tl.sum(k * state, 0, keep_dims=True))
        state += k * u
        if step == num_certain - 1:
            tl.store(places, state, in_key & in_value)
        mixed = tl.sum(q * state, 0, keep_dims=True)
        tl.store(out + ((start + step) * HEADS + head) * VALUE_WIDTH + values, mixed, in_value)
        if LOGGED > 0:  # noqa: SIM102 - settled when it is compiled
            if step >= num_certain:
                entry = log + (step - num_certain) * ENTRY
                tl.store(entry + keys, k, in_key)
                tl.store(entry + KEY_WIDTH + values, u, in_value)
                tl.store(entry + ENTRY - 1, g)


@triton.jit(do_not_specialize=[*_PLACES, "num_short"])
def _solve(
    x: tl.tensor, gates: tl.tensor, gate_stride: tl.tensor, decay: tl.tensor, solved: tl.tensor, totals: tl.tensor,
    starts: tl.tensor, lengths: tl.tensor, num_short: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """For each chunk: g summed from its start, the matrix that turns errors into u, and that which turns u into out.

    The first matrix is stored with what its rounding left over. Where a token repeats, its terms nearly cancel.
    """
    head = tl.program_id(1)
    start, count, _ = _extent(starts, lengths, num_short + tl.program_id(0))
    steps = tl.arange(0, CHUNK)
    keys = tl.arange(0, KEYS)[None, :]
    later = steps[:, None]
    earlier = steps[None, :]
    for first in range(tl.program_id(2) * CHUNK, count, tl.num_programs(2) * CHUNK):
        rows = start + first + steps
        live = first + steps < count
        query = _queries(x, rows[:, None], head, HEADS, SHARING, KEY_WIDTH, VALUE_WIDTH) + keys
        q = tl.load(query, live[:, None] & (keys < KEY_WIDTH), 0.0)
        k = tl.load(query + KEY_WIDTH, live[:, None] & (keys < KEY_WIDTH), 0.0)
        beta, g = _gates(gates + rows * gate_stride, live, decay, head, HEADS)
        total = tl.cumsum(g, 0)
        tl.store(totals + rows * HEADS + head, total, live)
        fading = tl.where(later >= earlier, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
        targets = solved + (rows[:, None] * HEADS + head) * (3 * CHUNK) + earlier
        tl.store(targets + 2 * CHUNK, tl.dot(q, k.T, input_precision="ieee") * fading, live[:, None])

        # The inverse of 1 + overlap, by blocks that double. A power series would overflow where keys are alike.
        overlap = tl.where(later > earlier, tl.dot(k, k.T, input_precision="ieee") * fading * beta[:, None], 0.0)
        inverse = tl.where(later == earlier, 1.0, 0.0) - tl.where((later ^ earlier) == 1, overlap, 0.0)
        for level in range(1, LEVELS):
            corners = tl.where((later ^ earlier) >> level == 1, overlap, 0.0)
            corners = tl.dot(inverse, corners, input_precision=PRECISION)
            inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
        inverse *= beta[None, :]
        rounded = inverse.to(solved.dtype.element_ty)
        tl.store(targets, rounded, live[:, None])
        tl.store(targets + CHUNK, inverse - rounded.to(tl.float32), live[:, None])


@triton.jit(do_not_specialize=[*_PLACES, "slots", "num_short"])
def _scan(
    x: tl.tensor, solved: tl.tensor, totals: tl.tensor, states: tl.tensor, out: tl.tensor,
    slots: tl.tensor, starts: tl.tensor, lengths: tl.tensor, num_short: tl.tensor,
    HEADS: tl.constexpr, SHARING: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, CHUNK: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries some value channels of one head's state through a long sequence."""
    dtype: tl.constexpr = x.dtype.element_ty
    sequence = num_short + tl.program_id(2)
    head = tl.program_id(1)
    start, count, position = _extent(starts, lengths, sequence)
    if count == 0:
        return
    steps = tl.arange(0, CHUNK)
    keys = tl.arange(0, KEYS)
    values = tl.program_id(0) * VALUES + tl.arange(0, VALUES)[None, :]
    own = tl.load(slots + sequence).to(tl.int64) * HEADS + head
    places = states + own * (KEY_WIDTH * VALUE_WIDTH) + (keys[:, None] * VALUE_WIDTH + values)
    held = (keys[:, None] < KEY_WIDTH) & (values < VALUE_WIDTH)
    state = tl.load(places, tl.where(held, position, 0) > 0, 0.0)
    for first in range(0, count, CHUNK):
        rows = start + first + steps[:, None]
        live = first + steps[:, None] < count
        in_key = live & (keys[None, :] < KEY_WIDTH)
        in_value = live & (values < VALUE_WIDTH)
        query = _queries(x, rows, head, HEADS, SHARING, KEY_WIDTH, VALUE_WIDTH)
        q = tl.load(query + keys[None, :], in_key, 0.0)
        k = tl.load(query + KEY_WIDTH + keys[None, :], in_key, 0.0)
        v = tl.load(query + 2 * KEY_WIDTH + head % SHARING * VALUE_WIDTH + values, in_value, 0.0)
        matrices = solved + (rows * HEADS + head) * (3 * CHUNK) + steps[None, :]
        total = tl.load(totals + rows * HEADS + head, live, 0.0)
        whole = tl.load(totals + (start + tl.minimum(first + CHUNK, count) - 1) * HEADS + head)

        rounded = state.to(dtype)
        errors = (v.to(tl.float32) - tl.exp(total) * tl.dot(k, rounded, input_precision="ieee")).to(dtype)
        u = tl.dot(tl.load(matrices + CHUNK, live, 0.0), errors, input_precision="ieee")
        u = tl.dot(tl.load(matrices, live, 0.0), errors, u, input_precision="ieee")
        mixed = tl.exp(total) * tl.dot(q, rounded, input_precision="ieee")
        mixed = tl.dot(tl.load(matrices + 2 * CHUNK, live, 0.0), u.to(dtype), mixed, input_precision="ieee")
        tl.store(out + (rows * HEADS + head) * VALUE_WIDTH + values, mixed, in_value)
        faded = u * tl.exp(whole - total)
        state = tl.dot(k.T, faded.to(dtype), state * tl.exp(whole), input_precision="ieee")
    tl.store(places, state, held)
