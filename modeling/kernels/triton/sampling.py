"""The kernels of `sampling.py`. Nothing is sorted: a program searches its row for the least logit that is kept."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels import sampling

IN_PROMPT = tl.constexpr(sampling.IN_PROMPT)
IS_STOP = tl.constexpr(sampling.IS_STOP)
INFINITY = tl.constexpr(float("inf"))
_MOST_BLOCK = 8192  # logits that a program holds at once


def adjust_logits(
    logits: Tensor,
    counts: Tensor,
    biases: Tensor,
    *,
    count_rows: Tensor,
    bias_rows: Tensor,
    penalties: Tensor,
    bars_stops: Tensor,
    drafted: Tensor | None = None,
) -> Tensor:
    assert logits.stride(1) == 1
    num_rows, vocab = logits.shape
    scores = logits.new_empty(num_rows, vocab, dtype=torch.float32)
    _adjust[num_rows, triton.cdiv(vocab, 2048)](
        logits, logits.stride(0), counts, biases, count_rows.contiguous(), bias_rows.contiguous(),
        penalties.contiguous(), bars_stops.contiguous(), None if drafted is None else drafted.contiguous(), scores,
        VOCAB=vocab, DRAFTED=0 if drafted is None else drafted.shape[1], BLOCK=2048,
    )  # fmt: skip
    return scores


def draw_tokens(logits: Tensor, settings: Tensor, uniforms: Tensor) -> Tensor:
    assert logits.stride(1) == 1
    num_rows, vocab = logits.shape
    tokens = logits.new_empty(num_rows, dtype=torch.int64)
    block = min(triton.next_power_of_2(vocab), _MOST_BLOCK)
    _draw[(num_rows,)](
        logits, logits.stride(0), settings.contiguous(), uniforms.contiguous(), tokens,
        VOCAB=vocab, BLOCK=block, BLOCKS=triton.next_power_of_2(triton.cdiv(vocab, block)),
        num_warps=max(1, block // 512),
    )  # fmt: skip
    return tokens


@triton.jit
def _adjust(
    logits: tl.tensor, logits_stride: tl.tensor, counts: tl.tensor, biases: tl.tensor, count_rows: tl.tensor,
    bias_rows: tl.tensor, penalties: tl.tensor, bars_stops: tl.tensor, drafted: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr, DRAFTED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = tokens < VOCAB
    count_row = tl.load(count_rows + row).to(tl.int64)
    flags = tl.zeros((BLOCK,), tl.int32)
    if count_row >= 0:
        flags = tl.load(counts + count_row * VOCAB + tokens, inside, 0)
    num_output = flags & (IN_PROMPT - 1)
    for depth in tl.static_range(DRAFTED):
        num_output += (tokens == tl.load(drafted + row * DRAFTED + depth)).to(tl.int32)

    scores = tl.load(logits + row * logits_stride + tokens, inside, 0.0).to(tl.float32)
    repetition = tl.maximum(tl.load(penalties + 3 * row), 1e-30)
    repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
    scores = tl.where((num_output > 0) | ((flags & IN_PROMPT) != 0), repeated, scores)
    presence = tl.load(penalties + 3 * row + 1)
    frequency = tl.load(penalties + 3 * row + 2)
    scores -= tl.where(num_output > 0, presence + frequency * num_output, 0.0)
    bias_row = tl.load(bias_rows + row).to(tl.int64)
    if bias_row >= 0:
        scores += tl.load(biases + bias_row * VOCAB + tokens, inside, 0.0)
    if tl.load(bars_stops + row):
        scores = tl.where((flags & IS_STOP) != 0, -INFINITY, scores)
    tl.store(out + row * VOCAB + tokens, scores, inside)


@triton.jit
def _load_block(logits: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tokens = first + tl.arange(0, BLOCK)
    return tl.load(logits + tokens, tokens < VOCAB, -INFINITY).to(tl.float32)


@triton.jit
def _weigh(values: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, least: tl.tensor) -> tl.tensor:
    return tl.where(values >= least, tl.exp2((values - peak) * sharpness), 0.0)


@triton.jit
def _find_cut(
    logits: tl.tensor, peak: tl.tensor, low: tl.tensor, sharpness: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The greatest logit in [low, peak] such that it and those above it weigh `wanted`. `low` if there is none.

    Each pass keeps a quarter of the interval, and draws its ends in to logits that occur.
    """
    high = peak
    while low < high:
        quarter = high * 0.25 - low * 0.25
        first_cut = low + quarter
        second_cut = low + 2 * quarter
        third_cut = high - quarter
        if first_cut <= low:  # so few floats lie between the ends that they are taken one by one
            first_cut = high
            second_cut = high
            third_cut = high
        above_first = tl.zeros((BLOCK,), tl.float32)
        above_second = tl.zeros((BLOCK,), tl.float32)
        above_third = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            values = _load_block(logits, start, VOCAB, BLOCK)
            weights = _weigh(values, peak, sharpness, first_cut)
            above_first += weights
            above_second += tl.where(values >= second_cut, weights, 0.0)
            above_third += tl.where(values >= third_cut, weights, 0.0)
        floor, ceiling = low, first_cut  # the answer is at least the one, and below the other
        if tl.sum(above_third) >= wanted:
            floor = third_cut
            ceiling = INFINITY
        elif tl.sum(above_second) >= wanted:
            floor = second_cut
            ceiling = third_cut
        elif tl.sum(above_first) >= wanted:
            floor = first_cut
            ceiling = second_cut
        lows = tl.full((BLOCK,), INFINITY, tl.float32)
        highs = tl.full((BLOCK,), -INFINITY, tl.float32)
        for start in range(0, VOCAB, BLOCK):
            values = _load_block(logits, start, VOCAB, BLOCK)
            lows = tl.minimum(lows, tl.where(values >= floor, values, INFINITY))
            highs = tl.maximum(highs, tl.where(values < ceiling, values, -INFINITY))
        low = tl.min(lows)
        high = tl.minimum(high, tl.max(highs))
    return low


@triton.jit
def _weigh_blocks(
    logits: tl.tensor, peak: tl.tensor, sharpness: tl.tensor, least: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    masses = tl.zeros((BLOCKS,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        mass = tl.sum(_weigh(_load_block(logits, start, VOCAB, BLOCK), peak, sharpness, least))
        masses = tl.where(tl.arange(0, BLOCKS) == start // BLOCK, mass, masses)
    return masses


@triton.jit
def _invert(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first place with weight at which the running sum passes `target`; after rounding, perhaps the last."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > target), places, last))


# A single row's settings stay where they were in their upload, and a batch's are copied out. One variant serves both.
@triton.jit(do_not_specialize_on_alignment=["settings", "uniforms"])
def _draw(
    logits: tl.tensor, logits_stride: tl.tensor, settings: tl.tensor, uniforms: tl.tensor, tokens: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    temperature = tl.load(settings + 4 * row)
    top_k = tl.load(settings + 4 * row + 1)
    top_p = tl.load(settings + 4 * row + 2)
    min_p = tl.load(settings + 4 * row + 3)

    peaks = tl.full((BLOCK,), -INFINITY, tl.float32)
    leasts = tl.full((BLOCK,), INFINITY, tl.float32)
    firsts = tl.zeros((BLOCK,), tl.int32)  # of the block that holds each peak
    for start in range(0, VOCAB, BLOCK):
        values = _load_block(logits, start, VOCAB, BLOCK)
        firsts = tl.where(values > peaks, start, firsts)
        peaks = tl.where(values > peaks, values, peaks)
        leasts = tl.minimum(leasts, tl.where(values > -INFINITY, values, INFINITY))
    peak = tl.max(peaks)
    token = tl.min(tl.where(peaks == peak, firsts + tl.arange(0, BLOCK), VOCAB - 1))

    if (temperature > 0) & (tl.abs(peak) < INFINITY):
        sharpness = 1.4426950408889634 / temperature  # log2(e)
        least = tl.maximum(tl.min(leasts), peak - 150 / sharpness)  # below this a weight is 0
        if top_k > 0:  # with no sharpness every token weighs 1, so weighing counts them
            least = _find_cut(logits, peak, least, 0.0, top_k, VOCAB, BLOCK)
        if top_p < 1:
            mass = tl.sum(_weigh_blocks(logits, peak, sharpness, least, VOCAB, BLOCK, BLOCKS))
            least = _find_cut(logits, peak, least, sharpness, top_p * mass, VOCAB, BLOCK)
        if min_p > 0:
            least = tl.maximum(least, peak + tl.log2(min_p) / sharpness)
        masses = _weigh_blocks(logits, peak, sharpness, least, VOCAB, BLOCK, BLOCKS)
        target = tl.load(uniforms + row) * tl.sum(masses)
        block = _invert(masses, target)
        target -= tl.sum(tl.where(tl.arange(0, BLOCKS) < block, masses, 0.0))
        weights = _weigh(_load_block(logits, block * BLOCK, VOCAB, BLOCK), peak, sharpness, least)
        token = block * BLOCK + _invert(weights, target)
    tl.store(tokens + row, token)
