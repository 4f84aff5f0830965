"""Linear layers over the many rows of a tower's batch, where what follows the product is worth fusing with it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.activation import silu_gate
from modeling.kernels.dispatch import kernel

FP8_MAX = 448.0


class Fp8Rows(NamedTuple):
    values: Tensor  # float8_e4m3fn [rows, width]
    scales: Tensor  # float32 [rows]


@kernel
def quantise_rows(x: Tensor, residual: Tensor | None = None, gains: Tensor | None = None, eps: float = 0.0) -> Fp8Rows:
    """Of contiguous rows. `x` is first added to `residual` in place, and with `gains` the sum is RMS-normalised."""
    x = (x if residual is None else residual.add_(x)).float()
    if gains is not None:
        x = F.rms_norm(x, gains.shape, gains.float(), eps)
    scales = x.abs().amax(1).clamp(min=1e-12) / FP8_MAX
    return Fp8Rows((x / scales[:, None]).to(torch.float8_e4m3fn), scales)


@kernel
def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of contiguous matrices."""
    return silu_gate.twin(F.linear(x, weight, bias))


@kernel
def fp8_linear(x: Tensor, x_scales: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gated: bool) -> Tensor:
    """bfloat16, from the parts of two `Fp8Rows`."""
    out = x.float() @ weight.float().T * x_scales[:, None] * scales
    out = out if bias is None else out + bias
    return (silu_gate.twin(out) if gated else out).bfloat16()
