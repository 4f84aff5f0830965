"""The experts of `experts.py`. Pairs are sorted into tiles of one expert each, and one launch multiplies them all."""

import torch
import triton
from torch import Tensor

from modeling.kernels.triton.expert_kernels import project_sorted, project_unsorted
from modeling.kernels.triton.expert_tilings import Tiling, choose_tilings
from modeling.kernels.triton.fp8_experts import run_fp8_experts
from modeling.kernels.triton.int4_phases import split_phases, takes_phases
from modeling.kernels.triton.matmul import add_parts
from modeling.kernels.triton.matvec import run_unsorted_experts
from modeling.kernels.triton.norm import as_rows
from modeling.kernels.triton.routing import count_choices, route
from modeling.kernels.triton.sorting import SortedPairs, num_programs, sort_pairs
from modeling.kernels.triton.tiles import tile_arguments
from modeling.matrix import Matrix
from modeling.streams import Pending

__all__ = ["count_choices", "route", "run_experts"]

MAX_MATVEC_TOKENS = 2
MAX_UNSORTED_TOKENS = 16  # if they fit one tile
_FETCHED_BYTES = 32 << 10  # of a program's second matrix, brought into the L2 cache during the first product


def run_experts(
    x: Tensor,
    gate_up: Matrix,
    down: Matrix,
    chosen: Tensor,
    shares: Tensor,
    first: int = 0,
    *,
    num_experts: int | None = None,
    base: Pending | None = None,
    fp8_activations: bool = False,
) -> Tensor:
    x = as_rows(x)
    chosen = chosen.contiguous()
    shares = shares.contiguous()
    tokens_each = chosen.numel() // (num_experts or len(down.data))
    if fp8_activations:
        return run_fp8_experts(x, gate_up, down, chosen, shares, first, base, tokens_each)
    if len(x) <= MAX_MATVEC_TOKENS:
        return run_unsorted_experts(x, gate_up, down, chosen, shares, first, base)
    tilings = choose_tilings(tokens_each, gate_up, down, x.dtype)
    fits_one_tile = len(x) <= min(tiling.tile.tokens for tiling in tilings) <= MAX_UNSORTED_TOKENS
    if fits_one_tile:
        parts, own_shares = _run_one_tile(x, (gate_up, down), tilings, chosen, shares, first)
    else:
        parts, own_shares = _run_sorted(x, (gate_up, down), tilings, chosen, shares, first, base)
    return add_parts(parts.view(*chosen.shape, down.num_outputs), x.dtype, own_shares, base)


def _run_sorted(
    x: Tensor,
    matrices: tuple[Matrix, Matrix],
    tilings: tuple[Tiling, Tiling],
    chosen: Tensor,
    shares: Tensor,
    first: int,
    base: Pending | None,
) -> tuple[Tensor, Tensor]:
    """A row for each pair, and its share: 0 if its expert is not held here. `base` runs beside the products."""
    gate_up, down = matrices
    pairs = sort_pairs(chosen, shares, first, len(down.data), tilings[0].tile.tokens)
    if takes_phases(gate_up, x.dtype):
        x = split_phases(x, beside=True)
    if base:
        base.start()
    phase_out = takes_phases(down, x.dtype)
    inner = project(x, gate_up, pairs, tilings[0], pairs_per_row=chosen.shape[1], gated=True, phase_out=phase_out)
    return project(inner, down, pairs, tilings[1], pairs_per_row=1, gated=False, phase_out=False), pairs.shares


def project(
    x: Tensor, matrix: Matrix, pairs: SortedPairs, tiling: Tiling, *, pairs_per_row: int, gated: bool, phase_out: bool
) -> Tensor:
    """A row for each pair, phase by phase if `phase_out`. Those of experts that are not held here stay unwritten."""
    out = x.new_empty(len(pairs.order), matrix.num_outputs // 2 if gated else matrix.num_outputs)
    num_columns = triton.cdiv(matrix.num_outputs, tiling.tile.outputs * tiling.columns)
    num_pieces, rest = divmod(pairs.tile_tokens, tiling.tile.tokens)
    assert not rest
    project_sorted[num_programs(pairs, num_columns * num_pieces, tiling.band),](
        x, x.stride(0), out, pairs.order, pairs.tiles, len(pairs.tiles), tiling.band, num_pieces,
        PAIRS_PER_ROW=pairs_per_row, GATED=gated, PHASE_OUT=phase_out, COLUMNS=tiling.columns,
        SIZES=(0, *tiling.tails, tiling.tile.tokens), **tile_arguments(matrix, tiling.tile, x.dtype),
    )  # fmt: skip
    return out


def _run_one_tile(
    x: Tensor,
    matrices: tuple[Matrix, Matrix],
    tilings: tuple[Tiling, Tiling],
    chosen: Tensor,
    shares: Tensor,
    first: int,
) -> tuple[Tensor, Tensor]:
    """As `_run_sorted`."""
    gate_up, down = matrices
    num_tokens, top_k = chosen.shape
    own_shares = torch.empty_like(shares)

    def launch(rows: Tensor, matrix: Matrix, tiling: Tiling, *, gated: bool) -> Tensor:
        out = rows.new_empty(chosen.numel(), matrix.num_outputs // 2 if gated else matrix.num_outputs)
        outputs_each = tiling.tile.outputs * tiling.columns
        project_unsorted[triton.cdiv(matrix.num_outputs, outputs_each), chosen.numel()](
            rows, rows.stride(0), out, chosen, shares, own_shares, num_tokens, first, len(matrix.data),
            TOP_K=top_k, CHOICES=triton.next_power_of_2(top_k), GATED=gated,
            FETCHED=min(outputs_each, _FETCHED_BYTES // matrix.data[0, 0].nbytes),
            PHASE_OUT=gated and takes_phases(down, x.dtype), COLUMNS=tiling.columns, TILE_TOKENS=tiling.tile.tokens,
            **tile_arguments(matrix, tiling.tile, x.dtype),
        )  # fmt: skip
        return out

    inner = launch(split_phases(x) if takes_phases(gate_up, x.dtype) else x, gate_up, tilings[0], gated=True)
    return launch(inner, down, tilings[1], gated=False), own_shares
