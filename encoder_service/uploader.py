"""Copies decoded media to the GPU on the decode threads, so that neither a tower's launches nor its stream wait.

The copies go through a few pinned buffers. From other memory, the driver would hold up every launch while it copied.
"""

from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from processors.inputs import Pixels, Samples

_BUFFER_BYTES = 16 << 20  # every decode thread may hold this much of the GPU beyond --decoded-media-mb
_NUM_BUFFERS = 4
_RESERVED_BYTES = 256 << 20  # taken from the driver at the start, since asking it for more holds launches up too


class Uploader:
    def __init__(self, reader: torch.cuda.Stream) -> None:
        """`reader` is the stream on which the towers work."""
        self._reader = reader
        self._device = reader.device
        self._stream = torch.cuda.Stream(self._device)
        self._buffers: SimpleQueue[Tensor] = SimpleQueue()
        for _ in range(_NUM_BUFFERS):
            self._buffers.put(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=True))
        with suppress(torch.OutOfMemoryError):
            self._room_for(_RESERVED_BYTES)

    def upload(self, media: Pixels | Samples) -> Pixels | Samples:
        """What is large, or fails, is left for the tower to upload. It tells a full GPU from a broken one."""
        try:
            if isinstance(media, Pixels):
                return replace(media, frames=self._on_device(media.frames, torch.uint8))
            return replace(media, values=self._on_device(media.values, torch.float32))
        except RuntimeError:
            return media

    def _on_device(self, array: np.ndarray | Tensor, dtype: torch.dtype) -> np.ndarray | Tensor:
        if isinstance(array, Tensor) or array.nbytes > _BUFFER_BYTES:
            return array
        buffer = self._buffers.get()
        try:
            data = self._room_for(array.nbytes)
            staged = buffer[: array.nbytes]
            np.copyto(staged.numpy().view(array.dtype).reshape(array.shape), array)
            with torch.cuda.stream(self._stream):
                data.copy_(staged, non_blocking=True)
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        finally:
            self._buffers.put(buffer)
        data.record_stream(self._reader)
        return data.view(dtype).view(array.shape)

    def _room_for(self, num_bytes: int) -> Tensor:
        with torch.cuda.stream(self._stream):
            return torch.empty(num_bytes, dtype=torch.uint8, device=self._device)
