"""RMSNorm over channels that are cut between ranks: measure, sum over the ranks, then scale.

`x` is [tokens, first | second] with strided rows, and each part is normalised by itself. The second may be empty.
"""

import torch
from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def mean_squares(x: Tensor, split: int) -> Tensor:
    """float32 [tokens, 2]."""
    parts = x.float().square().tensor_split([split], 1)
    return torch.stack([part.sum(1) / max(1, part.shape[1]) for part in parts], 1)


@kernel
def scale_parts(x: Tensor, split: int, squares: Tensor, num_ranks: int, weight: Tensor, eps: float) -> None:
    """In place. `squares` is the sum of every rank's `mean_squares`, in which copied heads count equally often."""
    factors = (squares / num_ranks + eps).rsqrt()
    x.copy_(x * factors[:, (torch.arange(x.shape[1], device=x.device) >= split).long()] * weight)
