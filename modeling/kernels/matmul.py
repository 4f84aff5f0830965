"""Products with a packed matrix."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel
from modeling.matrix import Matrix


@kernel
def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, in] to [tokens, out]."""
    return F.linear(x, matrix.dense(x.dtype))
