"""An RMSNorm whose channels are cut between ranks."""

import torch
from torch import Tensor

from llm_service.parallel.group import Group
from modeling.kernels.split_norm import mean_squares, scale_parts


class SplitNorm:
    """Normalises one part, or two side by side, with a single all-reduce. `weights` are this rank's slices."""

    def __init__(self, tp: Group, weights: list[Tensor], eps: float) -> None:
        self.tp = tp
        self.weight = torch.cat(weights)
        self.split = len(weights[0])
        self.eps = eps

    def __call__(self, x: Tensor) -> None:
        """In place, on the leading channels of `x`."""
        x = x[:, : len(self.weight)]
        scale_parts(x, self.split, self.tp.sum(mean_squares(x, self.split)), self.tp.size, self.weight, self.eps)
