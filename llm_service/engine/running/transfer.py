"""Copies between host and device that never make the host wait for the step in flight."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    return stage(values, dtype, device).to(device, non_blocking=True)


def stage(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """On the host, where `device` can fetch it without the host's help."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cpu":
        return tensor
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    pinned.numpy()[...] = tensor.numpy()  # on this thread: torch's copy would wake a pool, which then spins
    return pinned


def move(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def upload_bytes(pieces: Sequence[memoryview], device: torch.device) -> Tensor:
    """Joined, in one copy on one thread: `pin_memory` would wake a pool of threads, which then spin between steps."""
    arrays = [np.frombuffer(piece, np.uint8) for piece in pieces]
    staged = torch.empty(sum(map(len, arrays)), dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=staged.numpy())
    return staged.to(device, non_blocking=True)


class Download:
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def arrays(self) -> list[np.ndarray]:
        if self._done is not None:
            self._done.synchronize()
        return [tensor.numpy() for tensor in self._tensors]

    def wait(self) -> list[list]:
        return [array.tolist() for array in self.arrays()]
