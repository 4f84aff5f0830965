"""The tiles of the experts' two products, by the tokens that an expert can expect."""

from typing import NamedTuple

import torch
import triton

from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.int4_phases import takes_phases
from modeling.kernels.triton.tiles import Tile, choose_tile, fitted
from modeling.matrix import Matrix

NARROW = 256  # inputs, as an expert has under tensor parallelism


class Tiling(NamedTuple):
    tile: Tile  # its tokens, like the tails, are a power of two or the sum of two
    columns: int = 1  # tiles of outputs that a program takes in turn, with its tokens' whole rows in shared memory
    tails: tuple[int, ...] = ()  # smaller numbers of tokens, ascending, for a tile that is not full
    band: int = 1  # tiles that run together, so that those of one expert find its weights in the L2 cache


def choose_tilings(tokens_each: int, gate_up: Matrix, down: Matrix, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """The second's tokens divide the first's."""
    is_narrow = down.num_inputs <= NARROW and dtype != torch.float32
    up = _tuned(tokens_each, gate_up, dtype, is_narrow) or _general(tokens_each, gate_up, dtype)
    return up, _narrow_down(tokens_each, up.tile.tokens, down, dtype) if is_narrow else up


def _general(tokens_each: int, gate_up: Matrix, dtype: torch.dtype) -> Tiling:
    # Half as much again as the mean, so that most experts fit one tile and are read once.
    wanted = tokens_each if tokens_each <= 8 else 3 * tokens_each // 2
    tile = choose_tile(wanted, gate_up, dtype)
    tails: tuple[int, ...] = ()
    if tile.tokens == 256:
        tails = (32, 64, 128, 192)
    elif tile.tokens == 128 or tokens_each > tile.tokens == 64:
        tails = (32,)
    return Tiling(tile, tails=tails, band=8 if tokens_each > 4 * tile.tokens else 1)


def _tuned(tokens_each: int, gate_up: Matrix, dtype: torch.dtype, is_narrow: bool) -> Tiling | None:
    """For the published formats, where a sweep on an H100 found better than the general tile."""
    if not this_card().is_hopper or dtype == torch.float32:
        return None
    if gate_up.format == "fp8" and gate_up.group == 128:
        return _narrow_fp8_up(tokens_each) if is_narrow else _wide_fp8(tokens_each)
    if is_narrow and takes_phases(gate_up, dtype) and gate_up.group == 32:
        return _narrow_int4_up(tokens_each)
    return None


def _wide_fp8(tokens_each: int) -> Tiling | None:
    if 224 < tokens_each <= 304:  # as in a whole step of 256 experts, half of which would overflow a tile of 256
        return Tiling(Tile(320, 128, 64, warps=8, stages=4), tails=(64, 256, 288))
    return None


def _narrow_int4_up(tokens_each: int) -> Tiling | None:
    if tokens_each <= 8:
        return Tiling(Tile(8, 32, 512, warps=2, stages=4))
    if tokens_each <= 21:
        return None
    if tokens_each <= 110:
        return Tiling(Tile(64, 256, 256, warps=8, stages=3, joins_phases=True), tails=(32,))
    return Tiling(Tile(256, 128, 128, warps=8, stages=3, joins_phases=True), tails=(64, 128, 160, 192))


def _narrow_fp8_up(tokens_each: int) -> Tiling | None:
    if tokens_each == 0:  # few programs, so each needs more loads in flight
        return Tiling(Tile(8, 32, 512, warps=2, stages=3))
    if tokens_each <= 39:
        return None
    if tokens_each <= 100:
        return Tiling(Tile(128, 128, 128, warps=8, stages=4), tails=(48, 64, 80, 96))
    return Tiling(Tile(256, 128, 128, warps=8, stages=3), tails=(64, 128, 160, 192))


def _narrow_down(tokens_each: int, up_tokens: int, down: Matrix, dtype: torch.dtype) -> Tiling:
    is_phased = takes_phases(down, dtype)
    tokens = min(up_tokens, 128 if this_card().is_hopper and not is_phased else 64)
    stages = 4 if is_phased and tokens == 64 else 3
    tile = fitted(Tile(tokens, 64, NARROW, warps=2 if tokens == 16 else 4, stages=stages), down)
    num_shares = 16 if tokens_each <= 8 else 8 if tokens_each <= 16 else 4  # programs for each tile of pairs
    columns = triton.cdiv(down.num_outputs, tile.outputs * num_shares)
    return Tiling(tile, columns, tails={64: (32, 48), 128: (48, 64, 80, 96)}.get(tokens, ()))
