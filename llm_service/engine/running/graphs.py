"""Decode steps as CUDA graphs, one for each of a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor


class DecodeGraphs:
    def __init__(self, most: int, padding: Callable[[int], Tensor], forward: Callable[[Tensor, int], Tensor]) -> None:
        """`padding(size)` is the input of a step that holds no request; `forward(input, size)` runs one."""
        self._sizes = [
            size for size in (1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, most, 64)) if size < most
        ] + [most]
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
            packed, graph = padding(size), torch.cuda.CUDAGraph()
            forward(packed, size)  # compiles
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._captured[size] = graph, packed, forward(packed, size)

    def fit(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def replay(self, size: int, packed: Tensor) -> Tensor:
        """Valid until the next replay."""
        graph, static_input, output = self._captured[size]
        static_input.copy_(packed)
        graph.replay()
        return output
