"""Norm layers. `add` is the fused step between sublayers: add to the residual stream in place, then normalise it."""

from torch import Tensor

from modeling.kernels.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from modeling.loading.weights import Weights


class RmsNorm:
    def __init__(self, weights: Weights, width: int, eps: float) -> None:
        self.weight = weights.read("weight", [width])
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return add_rms_norm(x, residual, self.weight, self.eps)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float, *, bias: bool = True) -> None:
        self.weight = weights.read("weight", [width])
        self.bias = weights.read("bias", [width]) if bias else None
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.eps)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        return add_layer_norm(x, residual, self.weight, self.bias, self.eps)
