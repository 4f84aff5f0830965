"""What layers keep between steps, and the batch that tells them where."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from modeling.kernels.paged import Sequences
from modeling.rotary import turns

Window = int | None  # None is full attention


@dataclass
class PagedState:
    """A layer declares this, and the runner fills in `tensors`: one [pages, page size, heads, width] for each width."""

    window: Window
    num_heads: int
    widths: tuple[int, ...]  # K and V, or one latent
    tensors: tuple[Tensor, ...] = ()

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return self.num_heads * sum(self.widths) * dtype.itemsize


@dataclass
class Batch:
    """One step's tokens, packed end to end."""

    positions: Tensor
    sequences: Sequences
    tables: dict[Window, Tensor]  # [sequences, pages]
    slots: dict[Window, Tensor]  # [tokens]: where each new token is cached
    _turns: dict[int, Tensor] = field(default_factory=dict)

    def turns(self, frequencies: Tensor) -> Tensor:
        """Computed once a step for the layers that share `frequencies`."""
        if id(frequencies) not in self._turns:
            self._turns[id(frequencies)] = turns(self.positions, frequencies)
        return self._turns[id(frequencies)]
