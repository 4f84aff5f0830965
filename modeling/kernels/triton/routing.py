"""The routing of `experts.py`: float32 logits from the tensor cores, then one warp a token to choose."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.matvec import matvec
from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.overlap import await_inputs, can_overlap, prefetch
from modeling.kernels.triton.tiles import Tile
from modeling.matrix import Matrix

_MOST_SPLIT = 256  # tokens; beyond this, cuBLAS is faster
_NUM_TERMS = 3  # a float32 weight is the sum of three bfloat16 terms, and each one's product with a token is exact


def choose_router_tile(num_tokens: int, gate: Tensor, dtype: torch.dtype) -> tuple[Tile, int]:
    """And into how many programs a row's inputs are split."""
    if dtype == torch.float32:
        return Tile(32, 16, 128, 4, 3), 8
    if num_tokens <= 8:
        return Tile(8, 32, 128, 2, 3), 16
    return Tile(32 if num_tokens <= 64 else 64, 64, 128, 4, 2), 16


def route(
    x: Tensor, gate: Tensor, bias: Tensor | None, top_k: int, *, softmax: bool, normalise: bool, factor: float
) -> tuple[Tensor, Tensor]:
    parts = router_logits(as_rows(x), gate.contiguous())
    num_tokens, splits, num_experts = parts.shape
    chosen = parts.new_empty(num_tokens, top_k, dtype=torch.int32)
    shares = parts.new_empty(num_tokens, top_k)
    _choose[(num_tokens,)](
        parts, bias, chosen, shares, float(factor), EXPERTS=num_experts, BLOCK=triton.next_power_of_2(num_experts),
        SPLITS=splits, TOP_K=top_k, SOFTMAX=softmax, NORMALISE=normalise, num_warps=1, launch_pdl=can_overlap(),
    )  # fmt: skip
    return chosen, shares


def count_choices(counts: Tensor, chosen: Tensor, owners: Tensor, padding: int) -> None:
    assert counts.is_contiguous()
    num_tokens, num_layers, top_k = chosen.shape
    _count_choices[triton.cdiv(chosen.numel(), 512),](
        counts, chosen.contiguous(), owners.contiguous(), padding, num_tokens,
        LAYERS=num_layers, EXPERTS=counts.shape[1], TOP_K=top_k, BLOCK=512,
    )  # fmt: skip


def router_logits(x: Tensor, gate: Tensor) -> Tensor:
    """float32 [tokens, parts, experts], whose parts sum to the logits."""
    if len(x) == 1:
        return matvec(x, Matrix("plain", gate), torch.float32)[:, None]
    num_experts, hidden = gate.shape
    if len(x) > _MOST_SPLIT and x.dtype != torch.float32:
        terms = gate if gate.dtype == x.dtype else _as_terms(gate, x.dtype)
        return torch.mm(x, terms.T, out_dtype=torch.float32).view(len(x), -1, num_experts)
    tile, splits = choose_router_tile(len(x), gate, x.dtype)
    parts = x.new_empty(len(x), splits, num_experts, dtype=torch.float32)
    _logits[triton.cdiv(num_experts, tile.outputs), triton.cdiv(len(x), tile.tokens), splits](
        x, x.stride(0), gate, parts, len(x), EXPERTS=num_experts, HIDDEN=hidden, SPLITS=splits,
        TERMS=1 if gate.dtype == x.dtype else _NUM_TERMS, TILE_TOKENS=tile.tokens, TILE_EXPERTS=tile.outputs,
        TILE_IN=tile.inputs, num_warps=tile.warps, num_stages=tile.stages, launch_pdl=can_overlap(),
    )  # fmt: skip
    return parts


def _as_terms(gate: Tensor, dtype: torch.dtype) -> Tensor:
    """[terms * experts, hidden]"""
    terms = gate.new_empty(_NUM_TERMS * len(gate), gate.shape[1], dtype=dtype)
    _write_terms[triton.cdiv(gate.numel(), 2048),](
        gate, terms, SIZE=gate.numel(), TERMS=_NUM_TERMS, BLOCK=2048, launch_pdl=can_overlap()
    )
    return terms


@triton.jit
def _leading_term(weights: tl.tensor) -> tl.tensor:
    return (weights.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _write_terms(
    gate: tl.tensor, terms: tl.tensor, SIZE: tl.constexpr, TERMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rest = tl.load(gate + places, places < SIZE)
    await_inputs()
    for index in tl.static_range(TERMS):
        term = _leading_term(rest)
        tl.store(terms + index * SIZE + places, term, places < SIZE)
        rest -= term


@triton.jit(do_not_specialize=["num_tokens"])
def _logits(
    x: tl.tensor, x_stride: tl.tensor, gate: tl.tensor, parts: tl.tensor, num_tokens: tl.tensor,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, SPLITS: tl.constexpr, TERMS: tl.constexpr,
    TILE_TOKENS: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_IN: tl.constexpr,
) -> None:  # fmt: skip
    split = tl.program_id(2)
    if tl.program_id(1) == 0:
        SHARE: tl.constexpr = TILE_EXPERTS // SPLITS
        first = tl.program_id(0) * TILE_EXPERTS + split * SHARE
        prefetch(gate + first * HIDDEN, tl.minimum(SHARE, EXPERTS - first) * HIDDEN)
    await_inputs()
    experts = tl.program_id(0) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS)[:, None]
    tokens = (tl.program_id(1) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)).to(tl.int64)
    live = tokens < num_tokens
    STEPS: tl.constexpr = (HIDDEN + TILE_IN - 1) // TILE_IN
    total = tl.zeros((TILE_EXPERTS, TILE_TOKENS), tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        inputs = step * TILE_IN + tl.arange(0, TILE_IN)[None, :]
        rows = tl.load(x + tokens[:, None] * x_stride + inputs, live[:, None] & (inputs < HIDDEN), 0.0)
        rest = tl.load(gate + experts * HIDDEN + inputs, (experts < EXPERTS) & (inputs < HIDDEN), 0.0)
        sums = tl.zeros_like(total)  # the tensor cores round their sums towards zero, so each is kept short
        for _ in tl.static_range(TERMS):
            term = rest if TERMS == 1 else _leading_term(rest)
            sums = tl.dot(term.to(rows.dtype), rows.T, sums, input_precision="ieee")
            rest -= term
        total += sums
    tl.store(parts + (tokens[None, :] * SPLITS + split) * EXPERTS + experts, total, live[None, :] & (experts < EXPERTS))


# With scalar loads, every tensor here has the layout of the scattered stores.
@triton.jit(do_not_specialize_on_alignment=["parts", "bias"])
def _choose(
    parts: tl.tensor, bias: tl.tensor, chosen: tl.tensor, shares: tl.tensor, factor: tl.tensor,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, TOP_K: tl.constexpr,
    SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    experts = tl.arange(0, BLOCK)
    exists = experts < EXPERTS
    steer = 0.0 if bias is None else tl.load(bias + experts, exists, 0.0)
    await_inputs()
    scores = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        scores += tl.load(parts + (token * SPLITS + split) * EXPERTS + experts, exists, -float("inf"))
    if SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(scores)
    # Integers in the floats' order: a warp finds the largest in one instruction.
    bits = (scores + steer).to(tl.int32, bitcast=True)
    LEAST: tl.constexpr = -(2**31)
    merits = tl.where(exists, tl.maximum(bits ^ (bits >> 31 & 0x7FFFFFFF), LEAST + 1), LEAST)
    ranks = tl.full((BLOCK,), -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == tl.min(tl.where(merits == tl.max(merits), experts, BLOCK))
        ranks = tl.where(is_best, rank, ranks)
        merits = tl.where(is_best, LEAST, merits)
    if NORMALISE:
        factor /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    tl.store(chosen + token * TOP_K + ranks, experts, ranks >= 0)
    tl.store(shares + token * TOP_K + ranks, scores * factor, ranks >= 0)


@triton.jit(do_not_specialize=["chosen", "owners", "padding", "num_tokens"])
def _count_choices(
    counts: tl.tensor, chosen: tl.tensor, owners: tl.tensor, padding: tl.tensor, num_tokens: tl.tensor,
    LAYERS: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tokens = places // (LAYERS * TOP_K)
    is_live = tl.load(owners + tokens, tokens < num_tokens, padding) != padding
    experts = tl.minimum(tl.maximum(tl.load(chosen + places, is_live, 0), 0), EXPERTS - 1)
    tl.atomic_add(counts + places // TOP_K % LAYERS * EXPERTS + experts, 1, is_live, sem="relaxed")
