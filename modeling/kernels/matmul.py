"""Products with a packed matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel
from modeling.matrix import Matrix

_WIDENED_VALUES = 1 << 21


@kernel
def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, in] to [tokens, out]."""
    if matrix.format == "int8" and matrix.row_scale is not None:  # scaling the outputs is the less work
        return F.linear(x, matrix.data.to(x.dtype)).mul_(matrix.row_scale[:, 0])
    if matrix.format == "plain" and matrix.data.dtype != x.dtype:  # a large one is never widened whole
        parts = [F.linear(x, rows.to(x.dtype)) for rows in matrix.data.split(_WIDENED_VALUES // matrix.num_inputs + 1)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return F.linear(x, matrix.dense(x.dtype))
