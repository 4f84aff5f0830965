"""Long runs of kernels as CUDA graphs: Python launches them too slowly, above all while other threads decode."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from encoder_service.towers.block import Block, run_blocks
from modeling.kernels.dispatch import uses_triton
from modeling.kernels.tower_attention import Packing

_SIZES = (*range(128, 2048, 128), *range(2048, 8192, 256), *range(8192, 16384 + 1, 512))  # rows, padded to the next
_LEAST_COVERED = 4096
_MAX_UNITS = 32
_ROWS_A_WINDOW = 16  # a graph has room for windows of this many rows on average

PoolSource = Callable[[], Any]  # graphs that never run at once may take their working memory from one pool


def can_capture(x: Tensor) -> bool:
    return x.is_cuda and uses_triton(x)


class Graphed:
    """`update(x, *others)`, which changes `x` in place and reads as many rows of the others. For one thread at a time.

    A graph adds rows of stale values at the end, which must not reach the real ones. The first call on a GPU captures
    the graphs, up to its own size; anything larger runs without.
    """

    def __init__(self, update: Callable[..., object], pool: PoolSource = torch.cuda.graph_pool_handle) -> None:
        self._update = update
        self._pool = pool
        self._buffers: list[Tensor | None] = []
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    @torch.inference_mode()
    def __call__(self, x: Tensor, *others: Tensor | None) -> Tensor:
        self.capture(x, *others)
        size = _padded(len(x))
        if size < len(x) or size not in self._graphs or not can_capture(x):
            self._update(x, *others)
            return x
        pairs = zip(self._buffers, (x, *others), strict=True)
        rows = [buffer[: len(x)].copy_(given) for buffer, given in pairs if buffer is not None and given is not None]
        self._graphs[size].replay()
        return x.copy_(rows[0])

    @torch.inference_mode()
    def capture(self, x: Tensor, *others: Tensor | None) -> None:
        """Only once. It runs `update` on zeros."""
        if self._graphs or not can_capture(x):
            return
        most = _padded(max(len(x), _LEAST_COVERED))
        self._buffers = [None if like is None else like.new_zeros(most, *like.shape[1:]) for like in (x, *others)]
        self._update(*self._buffers)  # compiles
        gc.collect()  # a dead graph that was collected during a capture would end it
        graphs = {}
        pool = self._pool()
        stream = _capture_stream(torch.cuda.current_stream(x.device))
        for size in _SIZES[_SIZES.index(most) :: -1]:  # the largest first, so that the others fit in its memory
            graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graphs[size], pool, stream, capture_error_mode="thread_local"):
                self._update(*(None if buffer is None else buffer[:size] for buffer in self._buffers))
        self._graphs = graphs


@cache
def _capture_stream(replaying: torch.cuda.Stream) -> torch.cuda.Stream:
    """torch's default is one stream for the whole process, on the first GPU that captured.

    Graphs captured on one stream share cuBLAS's workspace, so two encoders that replayed them at once would hang.
    """
    return torch.cuda.Stream(replaying.device)


def _padded(num_rows: int) -> int:
    return _SIZES[min(bisect_left(_SIZES, num_rows), len(_SIZES) - 1)]


class Stack:
    """`run_blocks` from graphs. Padding rows belong to no unit, so attention never reads them."""

    def __init__(
        self, blocks: Sequence[Block], device: torch.device, pool: PoolSource = torch.cuda.graph_pool_handle
    ) -> None:
        self.blocks = blocks
        self._starts = starts = torch.zeros(_MAX_UNITS + 1, dtype=torch.int32, device=device)
        self._window_starts = window_starts = starts.new_zeros(_max_windows(_SIZES[-1]) + 1)

        def update(x: Tensor, order: Tensor | None, turns: Tensor | None) -> None:
            windows = Packing((), window_starts[: _max_windows(len(x)) + 1])
            run_blocks(blocks, x, Packing((), starts, order, windows), turns)

        self._run = Graphed(update, pool)

    def __call__(self, x: Tensor, packing: Packing, turns: Tensor | None = None) -> Tensor:
        windows = packing.windows
        fits = len(packing.lengths) <= _MAX_UNITS and not (windows and len(windows.lengths) > _max_windows(len(x)))
        if not (self.blocks and can_capture(x) and fits):
            return run_blocks(self.blocks, x, packing, turns)
        self._run.capture(x, packing.order, turns)  # while `_starts` names no row, for the buffers may have fewer
        with torch.inference_mode():
            self._starts.fill_(len(x))[: len(packing.starts)] = packing.starts
            if windows:
                self._window_starts.fill_(len(x))[: len(windows.starts)] = windows.starts
        return self._run(x, packing.order, turns)


def _max_windows(num_rows: int) -> int:
    return min(num_rows, _SIZES[-1]) // _ROWS_A_WINDOW
