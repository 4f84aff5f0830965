"""e2m1 weights, two to a byte: NVFP4 and MXFP4."""

from dataclasses import dataclass

import torch

from modeling.loading.formats.base import FP8, Packing, Shape, Tensors, covering, has_typed
from modeling.matrix import Matrix


@dataclass(frozen=True)
class Nvfp4(Packing):
    """An e4m3 scale for each 16 inputs, and one more for the matrix, which compressed-tensors stores as a divisor."""

    data_name: str = "weight"
    overall_name: str = "weight_scale_2"
    divides: bool = False

    format = "nvfp4"
    title = "NVFP4"
    group = 16

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        return weights.has(self.overall_name, published=published)

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        data = weights.read(self.data_name, [num_rows, width // 2], rows, covering(columns, 2), stored=torch.uint8)
        groups = covering(columns, self.group)
        scale = weights.read("weight_scale", [num_rows, width // self.group], rows, groups, stored=FP8)
        overall = weights.scalar(self.overall_name)
        if self.divides:
            overall = 1 / overall
        return Matrix("nvfp4", data, scale, overall.expand(len(data), 1).contiguous(), self.group)


@dataclass(frozen=True)
class Mxfp4(Packing):
    """A power of two for each 32 inputs."""

    data_name: str = "weight"
    only_experts: bool = False

    format = "mxfp4"
    group = 32

    @property
    def title(self) -> str:
        return "MXFP4 experts" if self.only_experts else "MXFP4"

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        published = published and (".experts." in weights.prefix or not self.only_experts)
        return has_typed(weights, "weight_scale", torch.uint8, torch.float8_e8m0fnu, published=published)

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape

        def read_bytes(name: str, per: int, alias: torch.dtype) -> torch.Tensor:
            stored = alias if weights.stored_dtype(name, published=torch.uint8) == alias else torch.uint8
            part = weights.read(name, [num_rows, width // per], rows, covering(columns, per), stored=stored)
            return part.view(torch.uint8)

        data = read_bytes(self.data_name, 2, torch.int8)
        exponents = read_bytes("weight_scale", self.group, torch.float8_e8m0fnu)
        return Matrix("mxfp4", data, exponents.view(torch.int8), group=self.group)  # kernels take uint8 for FP8
