"""Sorts a step's pairs by expert and cuts them into tiles of one expert each, with no host synchronisation.

A pair is one choice of one token, numbered token * top_k + choice. A token chooses no expert twice.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs, can_overlap


class SortedPairs(NamedTuple):
    order: Tensor  # int32: the pairs whose experts are held here, by expert
    tiles: Tensor  # int32 [tiles, expert | begin | end]: places in `order`, of which a tile takes the first it can
    shares: Tensor  # with zeros for the choices that are not held here
    tile_tokens: int


def sort_pairs(chosen: Tensor, shares: Tensor, first: int, num_experts: int, tile_tokens: int) -> SortedPairs:
    num_tokens, top_k = chosen.shape
    num_pairs = chosen.numel()
    num_tiles = min(num_pairs, num_pairs // tile_tokens + num_experts)
    outputs = chosen.new_empty(num_pairs), chosen.new_empty(num_tiles, 3), torch.empty_like(shares)
    block = 128 if num_tokens <= 256 else 512
    _sort[(num_experts,)](
        chosen, shares, *outputs, num_tokens, num_tiles, first,
        TOP_K=top_k, CHOICES=triton.next_power_of_2(top_k), TILE_TOKENS=tile_tokens, BLOCK=block,
        launch_pdl=can_overlap(),
    )  # fmt: skip
    return SortedPairs(*outputs, tile_tokens)


def num_programs(pairs: SortedPairs, num_columns: int, band: int) -> int:
    """For a kernel that calls `find_tile`. A `band` of tiles takes each column of outputs together."""
    return num_columns * triton.cdiv(len(pairs.tiles), band) * band


@triton.jit(do_not_specialize=["num_tokens", "num_tiles", "first"])
def _sort(
    chosen: tl.tensor, shares: tl.tensor, order: tl.tensor, tiles: tl.tensor, own_shares: tl.tensor,
    num_tokens: tl.tensor, num_tiles: tl.tensor, first: tl.tensor,
    TOP_K: tl.constexpr, CHOICES: tl.constexpr, TILE_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program an expert."""
    await_inputs()
    expert = tl.program_id(0)
    num_experts = tl.num_programs(0)
    lanes = tl.arange(0, BLOCK)
    choices = tl.arange(0, CHOICES)[None, :]
    earlier = tl.zeros((BLOCK, CHOICES), tl.int32)
    for start in range(0, num_tokens, BLOCK):
        pairs = (start + lanes)[:, None] * TOP_K + choices
        exists = (start + lanes < num_tokens)[:, None] & (choices < TOP_K)
        own = tl.load(chosen + pairs, exists, -1) - first
        earlier += ((own >= 0) & (own < expert)).to(tl.int32)
        if start // BLOCK % num_experts == expert:
            share = tl.load(shares + pairs, exists, 0.0)
            tl.store(own_shares + pairs, tl.where((own >= 0) & (own < num_experts), share, 0.0), exists)
    begin = tl.sum(earlier)
    end = begin
    for start in range(0, num_tokens, BLOCK):
        pairs = (start + lanes)[:, None] * TOP_K + choices
        exists = (start + lanes < num_tokens)[:, None] & (choices < TOP_K)
        pair = tl.max(tl.where(tl.load(chosen + pairs, exists, -1) - first == expert, pairs, -1), 1)
        is_mine = (pair >= 0).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_mine, 0) - 1, pair, pair >= 0)
        end += tl.sum(is_mine)
    # n pairs of e experts never need more than min(n, n // TILE_TOKENS + e) tiles. Placing each expert at that bound
    # needs no count of the others' tiles, and leaves a few empty ones.
    first_tile = tl.minimum(begin, begin // TILE_TOKENS + expert)
    last_tile = tl.where(expert == num_experts - 1, num_tiles, tl.minimum(end, end // TILE_TOKENS + expert + 1))
    for start in range(first_tile, last_tile, BLOCK):
        indices = start + lanes
        tl.store(tiles + 3 * indices, expert, indices < last_tile)
        tl.store(tiles + 3 * indices + 1, begin + (indices - first_tile) * TILE_TOKENS, indices < last_tile)
        tl.store(tiles + 3 * indices + 2, end, indices < last_tile)


@triton.jit
def find_tile(tiles: tl.tensor, num_tiles: tl.tensor, band: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's expert, its first place in `order`, the expert's pairs from there on, and its column."""
    tile = tl.program_id(0) // (band * columns) * band + tl.program_id(0) % band
    expert = tl.load(tiles + 3 * tile, tile < num_tiles, 0).to(tl.int64)
    begin = tl.load(tiles + 3 * tile + 1, tile < num_tiles, 0)
    end = tl.load(tiles + 3 * tile + 2, tile < num_tiles, 0)
    return expert, begin, end - begin, tl.program_id(0) // band % columns
