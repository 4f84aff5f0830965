"""Base class of the stored formats, and the arithmetic of codes and groups that they share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from modeling.matrix import Format, Matrix

ALL = slice(None)
FP8 = torch.float8_e4m3fn
Shape = tuple[int, ...]


class Tensors(Protocol):
    """What formats need of `Weights`: the tensors under one matrix's prefix."""

    @property
    def prefix(self) -> str: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def int8(self) -> bool: ...

    def has(self, name: str, *, published: bool) -> bool: ...

    def shape(self, name: str, *, published: Shape) -> Shape: ...

    def stored_dtype(self, name: str, *, published: torch.dtype) -> torch.dtype: ...

    def read(
        self,
        name: str,
        shape: Sequence[int],
        *index: int | slice,
        dtype: torch.dtype | None = None,
        stored: torch.dtype | None = None,
    ) -> Tensor: ...

    def scalar(self, name: str) -> Tensor: ...

    def note_packed(self, shape: Shape) -> None: ...


class Packing(ABC):
    """One way to store a matrix. A checkpoint may mix several."""

    format: ClassVar[Format]  # in memory
    group: int  # inputs that share a scale

    @property
    @abstractmethod
    def title(self) -> str: ...

    @property
    def column_step(self) -> int:
        """Slices of a matrix's inputs must start and end on a multiple of this."""
        return math.gcd(self.group, 32)

    @abstractmethod
    def holds(self, weights: Tensors, *, published: bool) -> bool:
        """Whether this matrix is stored so. Random weights follow `published`."""

    @abstractmethod
    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        """`matrix[rows, columns]`, exactly. The slices have explicit bounds within the shape."""


def has_typed(weights: Tensors, name: str, *dtypes: torch.dtype, published: bool) -> bool:
    return weights.has(name, published=published) and weights.stored_dtype(name, published=dtypes[0]) in dtypes


def pass_over(weights: Tensors, name: str) -> None:
    """Accounts for a tensor that some quantisers save and that says nothing new. None of it is read."""
    if weights.has(name, published=False):
        stored = weights.stored_dtype(name, published=torch.int32)
        weights.read(name, weights.shape(name, published=()), slice(0), stored=stored)


def covering(part: slice, per: int) -> slice:
    """The units of `per` elements that hold a slice."""
    return slice(part.start // per, -(-part.stop // per))


def regroup(grid: Tensor, group: int, columns: slice, width: int) -> tuple[Tensor, int]:
    """The part of [rows, groups] for `columns`, and its group. A slice that cuts a group gets a finer grid."""
    count = columns.stop - columns.start
    finer = group if count == width else math.gcd(group, count, columns.start)
    return grid[:, torch.arange(columns.start, columns.stop, finer, device=grid.device) // group], finer
