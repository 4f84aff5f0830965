"""The batch that layers take: one step's tokens, and where each layer's cache holds them."""

from dataclasses import dataclass, field

from torch import Tensor

from llm_service.models.layers.state import Window
from llm_service.parallel.lanes import Lanes
from modeling.kernels.paged import Sequences
from modeling.rotary import turns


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
    rotary_positions: Tensor | None = None  # [tokens, axes], for a decoder with `num_rotary_axes` above 1
    # [tokens, levels, hidden], zero at text: level k joins the stream after layer k. None in a step of text alone.
    deepstack: Tensor | None = None

    def turns(self, frequencies: Tensor) -> Tensor:
        """Computed once a step for the layers that share `frequencies`."""
        if id(frequencies) not in self._turns:
            self._turns[id(frequencies)] = turns(self.positions, frequencies)
        return self._turns[id(frequencies)]
