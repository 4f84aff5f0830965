"""Products with a packed matrix."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel
from modeling.matrix import Matrix


@kernel
def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, in] to [tokens, out]."""
    if matrix.format == "int8" and matrix.row_scale is not None:  # scaling the outputs is the less work
        return F.linear(x, matrix.data.to(x.dtype)).mul_(matrix.row_scale[:, 0])
    return F.linear(x, matrix.dense(x.dtype))
