"""What layers keep between steps: KV pages, or a recurrent state."""

from dataclasses import dataclass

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


@dataclass
class RecurrentState:
    """A fixed amount for each request, whatever its length. Its one tensor is float32 [slots, heads, width, width]."""

    heads: slice
    num_heads: int
    width: int
    tensors: tuple[Tensor, ...] = ()

    @property
    def bytes_per_slot(self) -> int:
        return (self.heads.stop - self.heads.start) * self.width**2 * 4


State = PagedState | RecurrentState
