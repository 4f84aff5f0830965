"""A second CUDA stream, for work that need not wait in line behind the current one's."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor


class Pending(NamedTuple):
    """A tensor that a side stream may still be writing."""

    tensor: Tensor
    stream: torch.cuda.Stream | None = None

    def result(self) -> Tensor:
        """Later work on the current stream waits for it. Call it before the function's input is freed."""
        if self.stream is not None:
            torch.cuda.current_stream(self.tensor.device).wait_stream(self.stream)
        return self.tensor


def run_beside(function: Callable[[Tensor], Tensor], x: Tensor) -> Pending:
    """On a GPU, `function(x)` runs at the same time as what the current stream is given next. A graph captures both."""
    if not x.is_cuda:
        return Pending(function(x))
    current = torch.cuda.current_stream(x.device)
    side = _side_of(current)
    side.wait_stream(current)  # also so that the memory of earlier results is free to be used again
    with torch.cuda.stream(side):
        return Pending(function(x), side)


@cache
def _side_of(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)
