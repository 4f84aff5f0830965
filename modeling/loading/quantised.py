"""Reads a slice of a weight matrix from any of the published on-disk formats, exactly."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from modeling.loading.checkpoint import Config
from modeling.loading.weights import ALL, Weights
from modeling.matrix import Format, Matrix, as_int8
from protocol.errors import SetupError

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint's packed matrices are stored. Which matrices are packed is told from the tensors themselves."""

    format: Format = "plain"
    group: int = 1  # inputs that share a scale
    block_rows: int = 1  # fp8: outputs that share it

    @classmethod
    def of(cls, config: Config) -> "Scheme":
        described = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
        if not described:
            return cls()
        method = described.get("quant_method")
        groups = [group.get("weights") for group in (described.get("config_groups") or {}).values()]
        match described, groups:
            case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]}, _:
                return cls("fp8", columns, rows)
            case {"quant_method": "modelopt", "quant_algo": "NVFP4"}, _:
                return cls("nvfp4", 16)  # the format fixes it
            case {"format": "pack-quantized"}, [{"num_bits": 4, "symmetric": True, "group_size": int(size)}] if (
                size > 0
            ):
                return cls("int4", size)
        raise SetupError(
            f"This checkpoint's quantisation ({method}) is not supported. "
            "Block FP8, symmetric grouped INT4 (compressed-tensors) and NVFP4 (ModelOpt) are."
        )

    @property
    def column_step(self) -> int:
        """Slices of a matrix's inputs must start and end on a multiple of this."""
        return {"plain": 1, "fp8": min(16, self.group)}.get(self.format, self.group)

    def is_packed(self, weights: Weights, *, published: bool) -> bool:
        mark = {"fp8": "weight_scale_inv", "int4": "weight_packed", "nvfp4": "weight_scale_2"}.get(self.format)
        return mark is not None and weights.has(mark, published=published)

    def read(
        self, weights: Weights, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL, *, published: bool
    ) -> Matrix:
        """`matrix[rows, columns]`. `published` says whether the publisher packs it, for random weights to follow."""
        if not self.is_packed(weights, published=published):
            return usable(Matrix("plain", weights.read("weight", shape, rows, columns)), weights)
        num_rows, width = shape
        start, stop, _ = columns.indices(width)

        def part(name: str, per: int, stored: torch.dtype | None = None, dtype: torch.dtype | None = None) -> Tensor:
            taken = slice(start // per, stop // per)
            return weights.read(name, [num_rows, width // per], rows, taken, stored=stored, dtype=dtype)

        if self.format == "int4":
            weights.read("weight_shape", [2], stored=weights.stored_dtype("weight_shape", published=torch.int32))
            data = part("weight_packed", 8, torch.int32).view(torch.uint8)
            return usable(Matrix("int4", data, part("weight_scale", self.group), group=self.group), weights)
        if self.format == "nvfp4":
            data, scale = part("weight", 2, torch.uint8), part("weight_scale", self.group, FP8)
            row_scale = weights.scalar("weight_scale_2").expand(len(data), 1).contiguous()
            return usable(Matrix("nvfp4", data, scale, row_scale, self.group), weights)
        # A slice that cuts a block gets the same scales on a finer grid.
        group = self.group if columns == ALL else math.gcd(self.group, stop - start)
        by_row = self.read_grid(weights, -(-num_rows // self.block_rows), width)
        by_row = by_row[torch.arange(num_rows, device=weights.device)[rows] // self.block_rows]
        scale = by_row[:, torch.arange(start, stop, group, device=weights.device) // self.group]
        data = weights.read("weight", shape, rows, columns, stored=FP8)
        return usable(Matrix("fp8", data, scale, group=group), weights)

    def read_grid(self, weights: Weights, num_blocks: int, width: int) -> Tensor:
        """The block scales of an FP8 matrix."""
        return weights.read("weight_scale_inv", [num_blocks, -(-width // self.group)], dtype=torch.float32)


def usable(matrix: Matrix, weights: Weights) -> Matrix:
    """Unpacks it for float32, which is exact, and for a CPU, which has no kernel that reads it packed."""
    if weights.int8:
        return as_int8(matrix)
    if weights.dtype == torch.float32 or weights.device.type == "cpu":
        return Matrix("plain", matrix.dense(weights.dtype))
    return matrix
