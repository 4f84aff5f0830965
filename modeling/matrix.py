"""A weight matrix, plain or packed, in one form that any rank's slice fits exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Format = Literal["plain", "fp8", "int4", "nvfp4", "int8"]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Matrix:
    """[..., out, in]; experts add the leading dimension. Every row has its own scales, one a group of inputs.

    format  data                                                        scale [..., out, in / group]
    plain   the model's dtype                                           none
    fp8     float8_e4m3fn                                               float32; the group is a power of two <= 128
    int4    uint8 [..., out, in / 2], low nibble first, offset by 8     the model's dtype
    nvfp4   uint8 [..., out, in / 2], low nibble first, e2m1            float8_e4m3fn, times `row_scale`
    int8    int8; made while loading, for a CPU                         none: only `row_scale`
    """

    format: Format
    data: Tensor
    scale: Tensor | None = None
    row_scale: Tensor | None = None  # float32 [..., out, 1]
    group: int = 0
    in_blocks: bool = False  # every `group` rows have the same scales, so that a kernel need read only the first's

    @property
    def num_outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def num_inputs(self) -> int:
        return self.data.shape[-1] * (2 if self.format in ("int4", "nvfp4") else 1)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.scale, self.row_scale) if part is not None)

    def __getitem__(self, index: int | slice | Tensor) -> "Matrix":
        return _combine([self], lambda parts: parts[0][index])

    def dense(self, dtype: torch.dtype) -> Tensor:
        if self.scale is None:
            return (self.data if self.row_scale is None else self.data * self.row_scale).to(dtype)
        if self.format == "fp8":
            values = self.data.float()
        else:
            codes = torch.stack((self.data & 15, self.data >> 4), -1).flatten(-2).int()
            if self.format == "int4":
                values = codes.float() - 8
            else:
                values = torch.tensor([*_E2M1, *(-v for v in _E2M1)], device=codes.device)[codes]
        values = values * self.scale.float().repeat_interleave(self.group, -1)[..., : values.shape[-1]]
        return (values if self.row_scale is None else values * self.row_scale).to(dtype)


def as_int8(matrix: Matrix) -> Matrix:
    """Each row rounded to 255 even steps, with its largest weight at one end."""
    values = matrix.dense(torch.float32)
    row_scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return Matrix("int8", (values / row_scale).round().to(torch.int8), row_scale=row_scale)


def noting_blocks(matrix: Matrix) -> Matrix:
    """The same matrix, with `in_blocks` set if its scales allow it."""
    if matrix.format != "fp8" or matrix.scale is None or matrix.num_outputs % matrix.group:
        return matrix
    blocks = matrix.scale.unflatten(-2, (-1, matrix.group))
    return replace(matrix, in_blocks=blocks.is_meta or bool((blocks == blocks[..., :1, :]).all()))


def join_rows(matrices: Sequence[Matrix]) -> Matrix:
    """One matrix whose output is the others' side by side."""
    return matrices[0] if len(matrices) == 1 else _combine(matrices, lambda parts: torch.cat(parts, -2))


def stack_made(count: int, make: Callable[[int], Matrix]) -> Matrix:
    """`make(0)`, `make(1)`, ... along a new first dimension. It holds one of them at a time."""
    out = _combine([make(0)], lambda parts: parts[0].expand(count, -1, -1).contiguous())
    for index in range(1, 1 if out.data.is_meta else count):  # the meta device has only shapes, and they are all alike
        _combine([out[index], make(index)], lambda parts: parts[0].copy_(parts[1]))
    return out


def _combine(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor]) -> Matrix:
    first = matrices[0]
    assert all((m.format, m.group) == (first.format, first.group) for m in matrices)

    def each(parts: list[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else how([part for part in parts if part is not None])

    scale, row_scale = each([m.scale for m in matrices]), each([m.row_scale for m in matrices])
    return Matrix(first.format, how([m.data for m in matrices]), scale, row_scale, first.group)
