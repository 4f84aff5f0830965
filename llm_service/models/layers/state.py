"""What layers keep between steps, and the batch that tells them where."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from llm_service.parallel.lanes import Lanes
from modeling.kernels.paged import Sequences
from modeling.rotary import turns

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


@dataclass
class Batch:
    """One step's tokens, packed end to end."""

    positions: Tensor
    sequences: Sequences
    tables: dict[Window, Tensor]  # [sequences, pages]
    slots: dict[Window, Tensor]  # [tokens]: where each new token is cached
    state_slots: Tensor  # [sequences]
    lanes: Lanes | None = None
    captured: list[Tensor] = field(default_factory=list)  # the residual stream at `Decoder.boundaries`
    _turns: dict[int, Tensor] = field(default_factory=dict)

    def turns(self, frequencies: Tensor) -> Tensor:
        """Computed once a step for the layers that share `frequencies`."""
        if id(frequencies) not in self._turns:
            self._turns[id(frequencies)] = turns(self.positions, frequencies)
        return self._turns[id(frequencies)]
