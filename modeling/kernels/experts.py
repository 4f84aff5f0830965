"""Routing tokens to experts, and the experts' gated MLPs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.activation import silu_gate
from modeling.kernels.dispatch import kernel
from modeling.matrix import Matrix


@kernel
def route(
    x: Tensor, gate: Tensor, bias: Tensor | None, top_k: int, *, softmax: bool, normalise: bool, factor: float
) -> tuple[Tensor, Tensor]:
    """Each token's experts (int32) and their shares (float32), both [tokens, top_k], in no particular order.

    `gate` [experts, hidden] and `bias` are float32. The bias steers the choice and stays out of the shares.
    """
    logits = F.linear(x.float(), gate)
    scores = logits.softmax(-1) if softmax else logits.sigmoid()
    chosen = (scores if bias is None else scores + bias).topk(top_k).indices
    shares = scores.gather(1, chosen)
    if normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    return chosen.int(), shares * factor


@kernel
def run_experts(x: Tensor, gate_up: Matrix, down: Matrix, chosen: Tensor, shares: Tensor, first: int = 0) -> Tensor:
    """The sum of each token's chosen experts, weighted by their shares.

    `gate_up` [experts, gate | up, hidden] and `down` [experts, hidden, width] hold the experts from `first` on.
    A choice outside them adds nothing: another rank owns it, or the token is padding.
    """
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if 0 <= (own := expert - first) < len(down.data):
            tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
            inner = silu_gate.twin(F.linear(x[tokens], gate_up[own].dense(x.dtype)))
            out.index_add_(0, tokens, F.linear(inner, down[own].dense(x.dtype)) * shares[tokens, ranks, None])
    return out.to(x.dtype)
