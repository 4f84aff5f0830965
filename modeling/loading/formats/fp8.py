"""e4m3 weights, with a scale for each block, for each row or for the whole matrix."""

from dataclasses import dataclass

import torch

from modeling.loading.formats.base import FP8, Packing, Shape, Tensors, has_typed, regroup
from modeling.matrix import Matrix


@dataclass(frozen=True)
class BlockFp8(Packing):
    block_rows: int
    group: int
    scale_name: str = "weight_scale_inv"

    format = "fp8"
    title = "block FP8"

    @property
    def column_step(self) -> int:
        return min(16, self.group)

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        has_scale = weights.has(self.scale_name, published=published)
        return has_scale and has_typed(weights, "weight", FP8, published=published)

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        blocks = -(-num_rows // self.block_rows), -(-width // self.group)
        grid = weights.read(self.scale_name, blocks, dtype=torch.float32)
        by_row = grid[torch.arange(rows.start, rows.stop, device=weights.device) // self.block_rows]
        scale, group = regroup(by_row, self.group, columns, width)
        return Matrix("fp8", weights.read("weight", shape, rows, columns, stored=FP8), scale, group=group)


@dataclass(frozen=True)
class RowFp8(BlockFp8):
    """Each row's scale is repeated for its groups, so that the kernels for blocks serve it too."""

    block_rows: int = 1
    group: int = 128
    scale_name: str = "weight_scale"

    title = "FP8"

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        found = weights.shape(self.scale_name, published=(num_rows, 1))
        expected = found if found in ((), (1,), (1, 1), (num_rows,)) else (num_rows, 1)
        scales = weights.read(self.scale_name, expected, dtype=torch.float32).reshape(-1, 1)
        by_row = scales.expand(num_rows, -(-width // self.group))[rows]
        scale, group = regroup(by_row, self.group, columns, width)
        return Matrix("fp8", weights.read("weight", shape, rows, columns, stored=FP8), scale, group=group)
