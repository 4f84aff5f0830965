"""Pixels to patches, in the order that every vision tower keeps: cell by cell, where a cell becomes one token."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modeling.kernels.patchify import patchify
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import Matrix
from processors.inputs import Pixels

_MAX_PINNED_BYTES = 64 << 20  # torch keeps pinned memory for good, so a rare giant is not worth it


class Patcher:
    """`depth` frames make one patch; a still image stands for all of them. Without `resize`, frames are padded."""

    def __init__(
        self, weights: Weights, settings: Config, size: int, cell: int, *, depth: int = 1, resize: bool = False
    ) -> None:
        self.size = size
        self.cell = cell
        self.depth = depth
        self.resize = resize
        self.device = weights.device
        self.dtype = weights.dtype
        self.mean_std = torch.tensor([settings["image_mean"], settings["image_std"]], device=self.device)

    def grid(self, pixels: Pixels) -> tuple[int, int, int]:
        """Patches along time, down and across."""
        return -(-len(pixels.frames) // self.depth), pixels.height // self.size, pixels.width // self.size

    def coordinates(self, num_rows: int, num_columns: int) -> np.ndarray:
        """[patches, row | column] of one frame."""
        cells = np.indices((num_rows, num_columns)).reshape(2, -1, self.cell, num_columns // self.cell, self.cell)
        return cells.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def by_cell(self, grid: Tensor) -> Tensor:
        """[rows, columns, width] to [patches, width]."""
        cells = grid.unflatten(1, (-1, self.cell)).unflatten(0, (-1, self.cell))
        return cells.transpose(1, 2).flatten(0, 3)

    def blank(self, num_patches: int, num_frames: int = 1) -> Pixels:
        side = self.size * self.cell * int(np.ceil(num_patches**0.5 / self.cell))
        return Pixels(np.zeros((num_frames, side, side, 3), np.uint8), side, side)

    def __call__(self, batch: Sequence[Pixels]) -> Tensor:
        """[patches, depth * 3 * size * size], each patch as (frame, channel, y, x)."""
        counts = [int(np.prod(self.grid(pixels))) for pixels in batch]
        patches = torch.empty(sum(counts), self.depth, 3 * self.size**2, device=self.device, dtype=self.dtype)
        for pixels, out in zip(batch, patches.split(counts), strict=True):
            frames = upload(pixels.frames, self.device)
            if self.depth == 1:
                out = out.view(len(frames), -1, out.shape[-1])
            else:
                frames = frames.expand(self.depth, -1, -1, -1)
                out = out.transpose(0, 1)
            patchify(frames, out, self.mean_std, pixels.height, pixels.width, self.size, self.cell, self.resize)
        return patches.flatten(1)


def read_projection(weights: Weights, width: int, size: int) -> Linear:
    """A convolution whose stride is its kernel, as the linear layer over patches that it amounts to."""
    matrix = Matrix("plain", weights.read("weight", [width, 3, size, size]).flatten(1))
    return Linear(matrix, weights.read("bias", [width]))


def upload(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Does not wait for the GPU, as a copy from pageable memory would."""
    if isinstance(array, Tensor):
        return array.to(device)
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type == "cpu" or tensor.nbytes > _MAX_PINNED_BYTES:
        return tensor.to(device)
    pinned = torch.empty_like(tensor, pin_memory=True)
    np.copyto(pinned.numpy(), array)  # on this thread alone, where torch would wake all of its own
    return pinned.to(device, non_blocking=True)
