"""Gated activations."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def silu_gate(x: Tensor) -> Tensor:
    """[tokens, gate | up] to silu(gate) * up."""
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up
