"""Reads a slice of a weight matrix from any of the published on-disk formats, exactly."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from modeling.loading.checkpoint import Config
from modeling.loading.formats.base import ALL, FP8, Packing, Shape, Tensors
from modeling.loading.formats.configs import find_packings
from modeling.loading.formats.fp4 import Nvfp4
from modeling.loading.formats.fp8 import BlockFp8
from modeling.loading.formats.int4 import PackQuantized
from modeling.matrix import Format, Matrix, as_int8

__all__ = ["FP8", "Scheme", "usable"]

_UNPACKED_ROWS = 8192  # at a time: unpacking goes through float32, and a head has a quarter of a million rows


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's packed matrices are stored. Which matrices are packed is told from the tensors themselves.

    Where a checkpoint mixes formats, the first three fields describe the last of `announced`.
    """

    format: Format = "plain"
    group: int = 1  # inputs that share a scale
    block_rows: int = 1  # fp8: outputs that share it
    announced: tuple[Packing, ...] = ()

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        packings = find_packings(config)
        if not packings:
            return cls()
        main = packings[-1]
        return cls(main.format, main.group, getattr(main, "block_rows", 1), packings)

    @cached_property
    def packings(self) -> tuple[Packing, ...]:
        """Without a config, each format is taken in its commonest layout."""
        usual: dict[Format, tuple[Packing, ...]] = {
            "fp8": (BlockFp8(self.block_rows, self.group),),
            "int4": (PackQuantized(self.group, symmetric=True),),
            "nvfp4": (Nvfp4(),),
        }
        return self.announced or usual.get(self.format, ())

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(packing.title for packing in self.packings)) or "unquantised"

    @property
    def column_step(self) -> int:
        """Slices of a matrix's inputs must start and end on a multiple of this."""
        return max((packing.column_step for packing in self.packings), default=1)

    def is_packed(self, weights: Tensors, *, published: bool) -> bool:
        return self._find(weights, published) is not None

    def read(
        self, weights: Tensors, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL, *, published: bool
    ) -> Matrix:
        """`matrix[rows, columns]`. `published` says whether the publisher packs it, for random weights to follow."""
        matrix = self._read_packed(weights, shape, rows, columns, published)
        return usable(matrix or Matrix("plain", weights.read("weight", shape, rows, columns)), weights)

    def unpack(
        self, weights: Tensors, shape: Shape, dtype: torch.dtype, rows: slice = ALL, columns: slice = ALL
    ) -> Tensor | None:
        """For the layers that have no packed form: towers, routers and the vocabulary. None if it is stored plain."""
        matrix = self._read_packed(weights, shape, rows, columns, published=False)
        if matrix is None:
            return None
        starts = range(0, matrix.num_outputs, _UNPACKED_ROWS)
        return torch.cat([matrix[start : start + _UNPACKED_ROWS].dense(dtype) for start in starts])

    def read_grid(self, weights: Tensors, num_blocks: int, width: int) -> Tensor:
        """The block scales of an FP8 matrix."""
        return weights.read("weight_scale_inv", [num_blocks, -(-width // self.group)], dtype=torch.float32)

    def _find(self, weights: Tensors, published: bool) -> Packing | None:
        return next((packing for packing in self.packings if packing.holds(weights, published=published)), None)

    def _read_packed(
        self, weights: Tensors, shape: Shape, rows: slice, columns: slice, published: bool
    ) -> Matrix | None:
        packing = self._find(weights, published)
        if packing is None:
            return None
        weights.note_packed(shape)
        rows, columns = (slice(*part.indices(size)[:2]) for part, size in zip((rows, columns), shape, strict=True))
        return packing.read(weights, shape, rows, columns)


def usable(matrix: Matrix, weights: Tensors) -> Matrix:
    """Unpacks it for float32, which is exact, and for a CPU, which has no kernel that reads it packed."""
    if weights.int8:
        return as_int8(matrix)
    if weights.dtype == torch.float32 or weights.device.type == "cpu":
        return Matrix("plain", matrix.dense(weights.dtype))
    return matrix
