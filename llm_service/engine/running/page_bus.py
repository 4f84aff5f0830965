"""Moves cache pages between a device and the shared memory in which they cross to another process.

A GPU reads and writes that memory itself, so the host copies nothing. Its copies run on a stream of their own, and
wait for no step but the one that made the pages.
"""

import ctypes
import logging
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from protocol.transport import memory

log = logging.getLogger(__name__)

PIECE_BYTES = 8 << 20  # small enough that the hops between two engines overlap


class PageBus:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._locks: PageLocks | None = None

    def upload(self, pieces: Sequence[memoryview]) -> Tensor:
        """Joined. The pieces are free again on return."""
        with self._on_own_stream():
            joined = torch.empty(sum(map(len, pieces)), dtype=torch.uint8, device=self._device)
            for part, piece in zip(joined.split([len(piece) for piece in pieces]), pieces, strict=True):
                if piece:
                    part.copy_(self._as_tensor(piece), non_blocking=True)
        if self._stream is not None:
            self._stream.synchronize()
            joined.record_stream(torch.cuda.current_stream(self._device))
        return joined

    def download(self, pages: Tensor) -> Callable[[], list[memoryview]]:
        """`pages` is [pages, bytes]. The function that it returns waits for them, in pieces of whole pages."""
        written = None if self._stream is None else torch.cuda.current_stream(self._device).record_event()
        pages_a_piece = max(1, PIECE_BYTES // max(1, pages.shape[1]))

        def wait() -> list[memoryview]:
            if self._stream is not None and written is not None:
                self._stream.wait_event(written)
            pieces = []
            with self._on_own_stream():
                for part in pages.split(pages_a_piece):
                    pieces.append(piece := memory.allocate(part.numel()))
                    if piece:
                        self._as_tensor(piece).copy_(part.flatten(), non_blocking=True)
            if self._stream is not None:
                self._stream.synchronize()
            return pieces

        return wait

    def _on_own_stream(self) -> AbstractContextManager[object]:
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _as_tensor(self, piece: memoryview) -> Tensor:
        if self._stream is not None:
            self._locks = self._locks or PageLocks(ctypes.CDLL("libcuda.so.1"))
            self._locks.lock(piece)
        return torch.frombuffer(piece, dtype=torch.uint8)


class PageLocks:
    """Keeps the shared files that are in use page-locked. Without that, the driver copies through a buffer of its own.

    It calls the driver: a refusal from CUDA's runtime would be left behind as the error of torch's next kernel.
    """

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver = driver
        self._locked: set[mmap.mmap] = set()  # each stays mapped while it is here
        self._is_refused = False

    def lock(self, piece: memoryview) -> None:
        mapping = memory.mapping_of(piece)
        if mapping is None or mapping in self._locked or self._is_refused:
            return
        forgotten = self._locked - memory.kept_mappings()
        if forgotten:
            torch.cuda.current_stream().synchronize()  # a copy may still be using one
        for old in forgotten:
            self._driver.cuMemHostUnregister(_address(old))
            self._locked.remove(old)
        if error := self._driver.cuMemHostRegister_v2(_address(mapping), ctypes.c_size_t(len(mapping)), 0):
            log.warning("Shared memory cannot be page-locked (CUDA error %d), so hand-overs will be slower.", error)
            self._is_refused = True
        else:
            self._locked.add(mapping)


def _address(mapping: mmap.mmap) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
