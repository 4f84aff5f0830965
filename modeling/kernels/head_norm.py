"""RMSNorm of each head by itself."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def norm_heads(x: Tensor, gains: Tensor, eps: float, gate: Tensor | None = None) -> None:
    """Normalises [tokens, heads, width] in place, then multiplies it by SiLU of `gate`, which has the same shape.

    `gains` is float32 [heads, width]. Tokens may be strided.
    """
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=eps) * gains
    x.copy_(normed if gate is None else normed * F.silu(gate.float()))
