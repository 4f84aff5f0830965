"""Copies between a device and the shared memory in which embeddings and cache pages cross to another process.

A GPU reads and writes that memory itself, so the host copies nothing. Its copies run on a stream of their own, and
wait for no work but that which made their bytes.
"""

import ctypes
import logging
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from protocol.transport import memory

log = logging.getLogger(__name__)

_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE: for every GPU
_copying = threading.Lock()  # so that no file is unlocked under another thread's copy


class HostBus:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, pieces: Sequence[memoryview]) -> Tensor:
        """Joined, as bytes. The pieces are free again on return."""
        sizes = [len(piece) for piece in pieces]
        with self._copies_of(pieces):
            joined = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
            for part, piece in zip(joined.split(sizes), pieces, strict=True):
                part.copy_(_as_tensor(piece), non_blocking=True)
        if self._stream is not None:
            joined.record_stream(torch.cuda.current_stream(self._device))
        return joined

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[memoryview]]:
        """The function that it returns waits for the work that is queued now, and gives each tensor's bytes."""
        parts = [tensor.contiguous().flatten().view(torch.uint8) for tensor in tensors]
        written = None
        if self._stream is not None:
            written = torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True))

        def wait() -> list[memoryview]:
            pieces = [memory.allocate(len(part)) for part in parts]
            if written is not None:
                _page_locks().prepare(pieces)
                written.synchronize()
            with self._copies_of(pieces):
                for part, piece in zip(parts, pieces, strict=True):
                    _as_tensor(piece).copy_(part, non_blocking=True)
            return pieces

        return wait

    @contextmanager
    def _copies_of(self, pieces: Sequence[memoryview]) -> Iterator[None]:
        """Those that the block begins have ended with it."""
        if self._stream is None:
            yield
            return
        with _copying, torch.cuda.stream(self._stream):
            _page_locks().lock(pieces)
            try:
                yield
            finally:
                self._stream.synchronize()


class PageLocks:
    """Page-locks the shared files that are used again. For any other memory, the driver copies through its own buffer.

    It calls the driver, because a refusal from CUDA's runtime would be left behind as the error of torch's next kernel.
    """

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver = driver
        self._seen: WeakSet[mmap.mmap] = WeakSet()  # locking costs more than one copy saves
        self._locked: set[mmap.mmap] = set()  # each stays mapped while it is here
        self._is_refused = False

    def prepare(self, pieces: Sequence[memoryview]) -> None:
        """Touches every page of files that are new and about to be written. The driver would stall launches for it."""
        for piece in pieces:
            if (mapping := memory.mapping_of(piece)) is not None and mapping not in self._seen:
                np.frombuffer(mapping, np.uint8)[:: mmap.PAGESIZE].fill(0)

    def lock(self, pieces: Sequence[memoryview]) -> None:
        mappings = {mapping for piece in pieces if (mapping := memory.mapping_of(piece)) is not None} - self._locked
        again = {mapping for mapping in mappings if mapping in self._seen}
        self._seen.update(mappings)
        if not again or self._is_refused:
            return
        kept = memory.kept_mappings()
        for forgotten in self._locked - kept:
            self._driver.cuMemHostUnregister(_address(forgotten))
            self._locked.remove(forgotten)
        for mapping in again & kept:
            if error := self._driver.cuMemHostRegister_v2(_address(mapping), ctypes.c_size_t(len(mapping)), _PORTABLE):
                log.warning("Shared memory cannot be page-locked (CUDA error %d), so transfers will be slower.", error)
                self._is_refused = True
                return
            self._locked.add(mapping)


@cache
def _page_locks() -> PageLocks:
    return PageLocks(ctypes.CDLL("libcuda.so.1"))


def _as_tensor(piece: memoryview) -> Tensor:
    array = np.frombuffer(piece, np.uint8)
    return torch.from_numpy(array if array.flags.writeable else array.copy())  # torch has no read-only tensors


def _address(mapping: mmap.mmap) -> ctypes.c_void_p:
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
