"""Linear layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import uses_triton
from modeling.kernels.matmul import packed_matmul
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, join_rows


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None = None

    @classmethod
    def read(cls, weights: Weights, num_outputs: int, num_inputs: int, *, bias: bool = False) -> "Linear":
        """A whole, unquantised layer."""
        matrix = Matrix("plain", weights.read("weight", [num_outputs, num_inputs]))
        return cls(matrix, weights.read("bias", [num_outputs]) if bias else None)

    @classmethod
    def join(cls, layers: Sequence["Linear"]) -> "Linear":
        """One layer whose output is the others' side by side."""
        matrix = join_rows([layer.matrix for layer in layers])
        if all(layer.bias is None for layer in layers):
            return cls(matrix)
        biases = [matrix.data.new_zeros(one.matrix.num_outputs) if one.bias is None else one.bias for one in layers]
        return cls(matrix, torch.cat(biases))

    def __call__(self, x: Tensor) -> Tensor:
        has_kernel = packed_matmul.is_compiled_for(x) or (uses_triton(x) and self.bias is None)
        if self.matrix.format == "plain" and self.matrix.data.dtype == x.dtype and not has_kernel:
            return F.linear(x, self.matrix.data, self.bias)
        out = packed_matmul(x, self.matrix)
        return out if self.bias is None else out + self.bias
