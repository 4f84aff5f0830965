"""What layers keep between steps: KV pages, or a recurrent state."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

Window = int | None  # None is full attention


@dataclass
class PagedState:
    """A layer declares this, and the runner fills in `tensors`: one [pages, page size, heads, width] for each width."""

    window: Window
    heads: slice  # those that this rank holds
    num_heads: int  # of the whole layer
    widths: tuple[int, ...]  # K and V, or one latent
    calibrated: tuple[float, float] = (1.0, 1.0)
    tensors: tuple[Tensor, ...] = ()

    @property
    def scales(self) -> tuple[float, float]:
        """What the cached K and V must be multiplied by."""
        return self.calibrated if self.tensors[0].dtype == torch.float8_e4m3fn else (1.0, 1.0)

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return (self.heads.stop - self.heads.start) * sum(self.widths) * dtype.itemsize


class Part(NamedTuple):
    """What one head keeps in one of a recurrent state's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32


@dataclass
class RecurrentState:
    """A fixed amount for each request, whatever its length: one tensor [slots, heads, ...] for each of `parts`."""

    heads: slice
    num_heads: int
    width: int
    tensors: tuple[Tensor, ...] = ()
    num_draft_tokens: int = 0  # how many tokens the layer must be able to take back; set before the cache is sized

    can_undo: ClassVar[bool] = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part((self.width, self.width)),)

    @property
    def bytes_per_slot(self) -> int:
        head_bytes = sum(prod(part.shape) * part.dtype.itemsize for part in self.parts)
        return (self.heads.stop - self.heads.start) * head_bytes


State = PagedState | RecurrentState
