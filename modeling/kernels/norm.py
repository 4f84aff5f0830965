"""Norms over the last dimension of [tokens, width], reduced in float32. Rows may be strided."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel


@kernel
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


@kernel
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds `x` to `residual` in place, and returns the norm of that sum."""
    return F.rms_norm(residual.add_(x), weight.shape, weight, eps)


@kernel
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@kernel
def add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Adds `x` to `residual` in place, and returns the norm of that sum."""
    return F.layer_norm(residual.add_(x), weight.shape, weight, bias, eps)
