"""A second CUDA stream, for work that need not wait in line behind the current one's."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class Pending:
    """`function(x)`. On a GPU it runs at the same time as what the current stream is given after `start`.

    A graph captures both.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> None:
        self._function = function
        self._x = x
        self._output = None if x.is_cuda else function(x)

    def start(self) -> None:
        """Only the first call counts."""
        if self._output is not None:
            return
        current = torch.cuda.current_stream(self._x.device)
        side = _side_of(current)
        side.wait_stream(current)  # also so that the memory of earlier results is free to be used again
        with torch.cuda.stream(side):
            self._output = self._function(self._x)

    def result(self) -> Tensor:
        """Later work on the current stream waits for it."""
        self.start()
        assert self._output is not None
        if self._x.is_cuda:
            current = torch.cuda.current_stream(self._x.device)
            current.wait_stream(_side_of(current))
        return self._output


@cache
def _side_of(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device)
