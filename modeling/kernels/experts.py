"""Routing tokens to experts, and the experts' gated MLPs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.activation import silu_gate
from modeling.kernels.dispatch import kernel
from modeling.matrix import Matrix
from modeling.streams import Pending

FP8_BLOCK = 128  # the side of a block of weights with one scale, and the channels of a rounded token that share one


@kernel
def route(
    x: Tensor, gate: Tensor, bias: Tensor | None, top_k: int, *, softmax: bool, normalise: bool, factor: float
) -> tuple[Tensor, Tensor]:
    """Each token's experts (int32) and their shares (float32), both [tokens, top_k], in no particular order.

    The logits are float32, and so are `bias` and, unless it has the dtype of `x`, `gate` [experts, hidden].
    The bias steers the choice and stays out of the shares.
    """
    logits = F.linear(x.float(), gate.float())
    scores = logits.softmax(-1) if softmax else logits.sigmoid()
    chosen = (scores if bias is None else scores + bias).topk(top_k).indices
    shares = scores.gather(1, chosen)
    if normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return chosen.int(), shares * factor


@kernel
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
    """`base` plus the sum of each token's chosen experts, weighted by their shares.

    `gate_up` [experts, gate | up, hidden] and `down` [experts, hidden, width] hold the experts from `first` on, of
    `num_experts` on all ranks. A choice outside them adds nothing: another rank owns it, or the token is padding.
    With `fp8_activations`, which needs `takes_fp8_activations`, the inputs of both products are rounded to FP8.
    """

    def project(rows: Tensor, matrix: Matrix) -> Tensor:
        if fp8_activations:
            return F.linear(_rounded_to_fp8(rows), matrix.dense(torch.float32))
        return F.linear(rows, matrix.dense(x.dtype))

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if 0 <= (own := expert - first) < len(down.data):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            inner = silu_gate.twin(project(x[tokens], gate_up[own]))
            out.index_add_(0, tokens, project(inner, down[own]) * shares[tokens, ranks, None])
    return (out if base is None else out + base.result()).to(x.dtype)


@kernel
def count_choices(counts: Tensor, chosen: Tensor, owners: Tensor, padding: int) -> None:
    """Adds `chosen` [tokens, layers, top_k] to `counts` (int64 [layers, experts]), less the tokens of padding."""
    experts = chosen.transpose(0, 1).long().clamp_(0, counts.shape[1] - 1)
    is_live = owners != padding
    counts.scatter_add_(1, experts.flatten(1), is_live.long()[:, None].expand_as(experts).flatten(1))


def takes_fp8_activations(matrix: Matrix) -> bool:
    return matrix.in_blocks and matrix.group == FP8_BLOCK and matrix.num_inputs % FP8_BLOCK == 0


def _rounded_to_fp8(x: Tensor) -> Tensor:
    groups = x.float().unflatten(1, (-1, FP8_BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return ((groups * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)
