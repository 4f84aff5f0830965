"""The routing of `experts.py`: float32 logits from the tensor cores, then one warp a token to choose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.norm import as_rows

FEW_TOKENS = 1024  # up to here, the inputs are split among programs too


def route(
    x: Tensor, gate: Tensor, bias: Tensor | None, top_k: int, *, softmax: bool, normalise: bool, factor: float
) -> tuple[Tensor, Tensor]:
    x, (num_experts, hidden), exact = as_rows(x), gate.shape, x.dtype == torch.float32
    tokens, experts, inputs, splits = (32, 16, 128, 8) if len(x) <= FEW_TOKENS or exact else (128, 64, 64, 1)
    parts = gate.new_empty(len(x), splits, num_experts)
    _logits[triton.cdiv(len(x), tokens), triton.cdiv(num_experts, experts), splits](
        x, x.stride(0), gate.contiguous(), parts, len(x), EXPERTS=num_experts, HIDDEN=hidden, SPLITS=splits,
        TERMS=1 if exact else 3, TILE_TOKENS=tokens, TILE_EXPERTS=experts, TILE_IN=inputs, num_warps=4, num_stages=3,
    )  # fmt: skip
    chosen, shares = gate.new_empty(len(x), top_k, dtype=torch.int32), gate.new_empty(len(x), top_k)
    _choose[(len(x),)](
        parts, bias, chosen, shares, float(factor), EXPERTS=num_experts, BLOCK=triton.next_power_of_2(num_experts),
        SPLITS=splits, TOP_K=top_k, RANKS=triton.next_power_of_2(top_k), SOFTMAX=softmax, NORMALISE=normalise,
        num_warps=1,
    )  # fmt: skip
    return chosen, shares


@triton.jit(do_not_specialize=["num_tokens"])
def _logits(
    x: tl.tensor, x_stride: tl.tensor, gate: tl.tensor, parts: tl.tensor, num_tokens: tl.tensor,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr, TERMS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    """A float32 weight is the sum of three bfloat16 terms, and each one's product with `x` is exact."""
    tokens = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]).to(tl.int64)
    experts, split = tl.program_id(1) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS)[None, :], tl.program_id(2)
    STEPS: tl.constexpr = (HIDDEN + TILE_IN - 1) // TILE_IN
    total = tl.zeros((TILE_TOKENS, TILE_EXPERTS), tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        inputs = step * TILE_IN + tl.arange(0, TILE_IN)
        rows = tl.load(x + tokens * x_stride + inputs[None, :], (tokens < num_tokens) & (inputs < HIDDEN)[None, :], 0.0)
        rest = tl.load(gate + experts * HIDDEN + inputs[:, None], (experts < EXPERTS) & (inputs < HIDDEN)[:, None], 0.0)
        sums = tl.zeros_like(total)  # the tensor cores round their sums towards zero, so each is kept short
        for _ in tl.static_range(TERMS):
            term = rest if TERMS == 1 else (rest.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
            sums = tl.dot(rows, term.to(rows.dtype), sums, input_precision="ieee")
            rest -= term
        total += sums
    tl.store(parts + (tokens * SPLITS + split) * EXPERTS + experts, total, (tokens < num_tokens) & (experts < EXPERTS))


@triton.jit
def _choose(
    parts: tl.tensor, bias: tl.tensor, chosen: tl.tensor, shares: tl.tensor, factor: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    token, experts, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, RANKS)
    exists = experts < EXPERTS
    scores = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        scores += tl.load(parts + (token * SPLITS + split) * EXPERTS + experts, exists, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    merits = scores if bias is None else scores + tl.load(bias + experts, exists, 0.0)
    merits = tl.where(exists, merits, -float("inf"))
    picks, weights = tl.zeros((RANKS,), tl.int32), tl.zeros((RANKS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.min(tl.where(merits == tl.max(merits), experts, BLOCK))
        picks = tl.where(ranks == rank, best, picks)
        weights = tl.where(ranks == rank, tl.sum(tl.where(experts == best, scores, 0.0)), weights)
        merits = tl.where(experts == best, -float("inf"), merits)
    if NORMALISE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(chosen + token * TOP_K + ranks, picks, ranks < TOP_K)
    tl.store(shares + token * TOP_K + ranks, weights * factor, ranks < TOP_K)
