"""A weight matrix, plain or packed, in one form that any rank's slice fits exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from protocol.errors import SetupError

Format = Literal["plain", "fp8", "int4", "uint4", "nvfp4", "mxfp4", "nf4", "int8"]

# The NF4 values of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_CODE_VALUES = {"int4": range(-8, 8), "uint4": range(16), "nvfp4": _E2M1, "mxfp4": _E2M1, "nf4": NF4}


@dataclass(frozen=True)
class Matrix:
    """[..., out, in]; experts add the leading dimension. Every row has its own scales, one a group of inputs.

    format  data                                                        scale [..., out, in / group]
    plain   the model's dtype, or on a CPU 16 bits that hold it exactly none
    fp8     float8_e4m3fn                                               float32; the group is a power of two <= 128
    int4    uint8 [..., out, in / 2], low nibble first, offset by 8     the model's dtype
    uint4   the same, offset by each group's zero point                 int32, from `with_zero_points`
    nvfp4   the same, e2m1                                              float8_e4m3fn, times `row_scale`
    mxfp4   the same, e2m1                                              int8: the bits of a float32's exponent
    nf4     the same, indices into `NF4`                                float32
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
        return self.data.shape[-1] * (2 if self.format in _CODE_VALUES else 1)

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
            table = torch.tensor(_CODE_VALUES[self.format], dtype=torch.float32, device=self.data.device)
            values = table[unpack_codes(self.data).int()]
        scale = self.scale
        if self.format == "uint4":
            values = values - self._spread(scale & 15)
            scale = (scale & ~15).view(torch.float32)
        elif self.format == "mxfp4":
            scale = ((scale.int() & 255) << 23).view(torch.float32)
        values = values * self._spread(scale)
        return (values if self.row_scale is None else values * self.row_scale).to(dtype)

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(self.group, -1)[..., : self.num_inputs]


def unpack_codes(data: Tensor) -> Tensor:
    """uint8 [..., n / 2] to [..., n], low nibble first."""
    return torch.stack((data & 15, data >> 4), -1).flatten(-2)


def pack_codes(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def with_zero_points(scales: Tensor, zeros: Tensor) -> Tensor:
    """The bits of each float32 scale, with its zero point in the last four, which a 16-bit scale leaves free."""
    return scales.float().contiguous().view(torch.int32) & ~15 | zeros.int()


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
    """One matrix whose output is the others' side by side. Parts that are stored differently are unpacked."""
    if len({_kind(matrix) for matrix in matrices}) > 1:
        dtype = next((matrix.data.dtype for matrix in matrices if matrix.format == "plain"), torch.bfloat16)
        matrices = [Matrix("plain", matrix.dense(dtype)) for matrix in matrices]
    return matrices[0] if len(matrices) == 1 else _combine(matrices, lambda parts: torch.cat(parts, -2))


def stack_made(count: int, make: Callable[[int], Matrix]) -> Matrix:
    """`make(0)`, `make(1)`, ... along a new first dimension. It holds one of them at a time."""
    out = _combine([make(0)], lambda parts: parts[0].expand(count, -1, -1).contiguous())
    for index in range(1, 1 if out.data.is_meta else count):  # the meta device has only shapes, and they are all alike
        _combine([out[index], make(index)], lambda parts: parts[0].copy_(parts[1]))
    return out


def _kind(matrix: Matrix) -> str:
    return f"{matrix.format} in groups of {matrix.group}" if matrix.group else matrix.format


def _combine(matrices: Sequence[Matrix], how: Callable[[list[Tensor]], Tensor]) -> Matrix:
    first = matrices[0]
    if len(kinds := sorted({_kind(matrix) for matrix in matrices})) > 1:
        raise SetupError(f"The experts of one layer must be stored alike, and these are {' and '.join(kinds)}.")

    def each(parts: list[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else how([part for part in parts if part is not None])

    scale = each([m.scale for m in matrices])
    row_scale = each([m.row_scale for m in matrices])
    return Matrix(first.format, how([m.data for m in matrices]), scale, row_scale, first.group)
