"""Convolutions over time."""

import torch.nn.functional as F
from torch import Tensor

from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.matrix import Matrix


class Convolution:
    """[frames, channels], as a linear layer over windows: cuDNN would plan anew for every length of sound."""

    def __init__(
        self, weights: Weights, shape: tuple[int, int, int], stride: int, padding: int, *, bias: bool = True
    ) -> None:
        """`shape` is (outputs, inputs, kernel)."""
        matrix = Matrix("plain", weights.read("weight", shape).flatten(1))
        self.linear = Linear(matrix, weights.read("bias", shape[:1]) if bias else None)
        self.kernel = shape[2]
        self.stride = stride
        self.padding = padding

    def __call__(self, x: Tensor) -> Tensor:
        padded = F.pad(x, (0, 0, self.padding, self.padding))
        return self.linear(padded.unfold(0, self.kernel, self.stride).flatten(1))
