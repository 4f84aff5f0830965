"""A tower's linear layer with the activation after it, by the fastest way that the device has."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.activation import silu_gate
from modeling.kernels.dispatch import uses_triton
from modeling.kernels.tower_linear import Fp8Rows, fp8_linear, gated_linear, quantise_rows
from modeling.linear import Linear
from modeling.matrix import Matrix
from modeling.norms import RmsNorm

Activation = Callable[[Tensor], Tensor]
Rows = Tensor | Fp8Rows

# torch gives float32 products to MKL, which on AMD's processors is much slower than oneDNN.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
_ONEDNN_ROWS = 64  # fewer do not repay its packing of the weights


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def in_fp8(layer: Linear) -> Linear:
    """For `dense` only: each output has one scale. A layer whose sizes FP8 products cannot take stays as it is."""
    if any(size % 16 for size in layer.matrix.data.shape):
        return layer
    return Linear(Matrix("fp8", *quantise_rows.twin(layer.matrix.data)), layer.bias)


@dataclass(frozen=True)
class Fp8Norm:
    """Quantises in the same pass."""

    norm: RmsNorm

    def __call__(self, x: Tensor) -> Fp8Rows:
        return quantise_rows(x, None, self.norm.weight, self.norm.eps)

    def add(self, x: Tensor, residual: Tensor) -> Fp8Rows:
        return quantise_rows(x, residual, self.norm.weight, self.norm.eps)


def dense(x: Rows, layer: Linear, activation: Activation | None = None) -> Tensor:
    weight = layer.matrix.data
    scales = layer.matrix.scale
    bias = layer.bias
    if scales is not None:
        assert activation in (None, silu_gate)
        rows = x if isinstance(x, Fp8Rows) else quantise_rows(x)
        return fp8_linear(rows.values, rows.scales, weight, scales, bias, activation is silu_gate)
    assert isinstance(x, Tensor)
    if activation is silu_gate and uses_triton(x):
        return gated_linear(x, weight, bias)
    if activation is gelu_tanh and x.is_cuda and x.dtype == torch.bfloat16 and bias is not None:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)  # cuBLAS's GELU is this approximation
    if x.is_cpu and _HAS_ONEDNN and x.dtype == torch.float32 and len(x) >= _ONEDNN_ROWS:
        if activation is gelu_tanh:
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu", [], "tanh")
        out = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    else:
        out = layer(x)
    return out if activation is None else activation(out)
