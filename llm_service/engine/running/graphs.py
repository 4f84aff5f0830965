"""CUDA graphs: the recorder that captures them, and whole decode steps at each of a few batch sizes."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Replay = Callable[[], None]


class Recorder:
    """Captures graphs that share one memory pool, so no two of them may run at once."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graph: torch.cuda.CUDAGraph

    @contextmanager
    def session(self) -> Iterator[None]:
        """Captures and their warm-up runs go inside. `torch.cuda.graph` would collect all garbage before each."""
        gc.collect()
        gc.disable()  # collecting an old graph would spoil a capture
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
                yield
            torch.cuda.synchronize()
        finally:
            gc.enable()
        torch.cuda.empty_cache()  # what the warm-up runs freed would serve that stream alone

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> Replay:
        self._graph.capture_end()
        return self._graph.replay

    def borrow(self, x: Tensor) -> Tensor:
        """A view of a captured tensor that lets the pool use its memory again. It holds until the next graph runs."""
        storage = x.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), x.device, storage.nbytes())
        return x.new_empty(0).set_(unowned, x.storage_offset(), x.shape, x.stride())


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Captured(NamedTuple, Generic[T]):
    replay: Replay
    packed: Tensor
    output: T


class DecodeGraphs(Generic[T]):
    def __init__(self, most: int, padding: Callable[[int], Tensor], forward: Callable[[Tensor, int], T]) -> None:
        """`padding(size)` is the input of a step that holds no request; `forward(input, size)` runs one."""
        sizes = (1, 2, 4, 8, 16, 24, *range(32, 128, 16), *range(128, 256, 32), *range(256, most, 64))
        self._sizes = [size for size in sizes if size < most] + [most]
        self._captured: dict[int, _Captured[T]] = {}
        recorder = Recorder()
        with recorder.session():
            for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
                packed = padding(size)
                forward(packed, size)  # compiles
                recorder.begin()
                output = forward(packed, size)
                self._captured[size] = _Captured(recorder.end(), packed, output)

    def fit(self, count: int) -> int:
        return self._sizes[bisect_left(self._sizes, count)]

    def replay(self, size: int, packed: Tensor) -> T:
        """Valid until the next replay."""
        captured = self._captured[size]
        captured.packed.copy_(packed, non_blocking=True)
        captured.replay()
        return captured.output
