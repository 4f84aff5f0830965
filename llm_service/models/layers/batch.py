"""The batch that layers take: one step's tokens, and where each layer's cache holds them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Concatenate, NamedTuple, cast

from torch import Tensor

from llm_service.models.layers.state import Window
from llm_service.parallel.lanes import AnyLanes
from modeling.kernels.paged import PaddedSequences, Sequences
from modeling.rotary import turns

TokenMixing = Callable[Concatenate["Batch", ...], Tensor]  # takes the batch, then tensors with a row for each token


class PaddedStep(NamedTuple):
    """What a piecewise graph can read of each step's sequences."""

    sequences: PaddedSequences
    tables: dict[Window, Tensor]  # [request slots, pages]


@dataclass
class Batch:
    """One step's tokens, packed end to end."""

    positions: Tensor
    sequences: Sequences
    tables: dict[Window, Tensor]  # [sequences, pages]
    slots: dict[Window, Tensor]  # [tokens]: where each new token is cached
    state_slots: Tensor  # [sequences]
    lanes: AnyLanes | None = None
    captured: list[Tensor] = field(default_factory=list)  # the residual stream at `Decoder.boundaries`
    _turns: dict[int, Tensor] = field(default_factory=dict)
    rotary_positions: Tensor | None = None  # [tokens, axes], for a decoder with `num_rotary_axes` above 1
    # [tokens, levels, hidden], zero at text: level k joins the stream after layer k. May be None if all is text.
    deepstack: Tensor | None = None
    run_gap: Callable[[TokenMixing, tuple[Tensor, ...]], Tensor] | None = None  # set while graphs are captured
    gap_output: Tensor | None = None  # while they are replayed: a gap's result that lies here need not be copied
    padded: PaddedStep | None = None  # set while they are captured, for a layer that can do without a gap

    def turns(self, frequencies: Tensor) -> Tensor:
        """Computed once a step for the layers that share `frequencies`, which under M-RoPE has a row for each axis."""
        if id(frequencies) not in self._turns:
            positions = self.positions
            if frequencies.dim() == 2 and self.rotary_positions is not None:
                positions = self.rotary_positions
            self._turns[id(frequencies)] = turns(positions, frequencies)
        return self._turns[id(frequencies)]

    def across_tokens(self, function: TokenMixing, *inputs: Tensor) -> Tensor:
        """`function(batch, *inputs)`. Only there may a layer read `sequences`, `tables` and `state_slots`.

        Piecewise graphs leave a gap here, in which the function runs on each step's own batch.
        """
        if self.run_gap is None:
            return function(self, *inputs)
        run_gap, self.run_gap = self.run_gap, None  # no gap within a gap
        output = run_gap(function, inputs)
        self.run_gap = run_gap
        return output

    def row_tensors(self) -> dict[object, Tensor]:
        """Those with a row for each token."""
        named = {"positions": self.positions, "rotary": self.rotary_positions, "deepstack": self.deepstack}
        return {name: tensor for name, tensor in (*named.items(), *self.slots.items()) if tensor is not None}

    def first_rows(self, count: int) -> "Batch":
        """Views of the row tensors. It has no sequences, so reading them outside `across_tokens` fails at once."""
        rows = {name: tensor[:count] for name, tensor in self.row_tensors().items()}
        return Batch(
            rows["positions"],
            sequences=cast(Sequences, None),
            tables={},
            slots={window: rows[window] for window in self.slots},
            state_slots=cast(Tensor, None),
            rotary_positions=rows.get("rotary"),
            deepstack=rows.get("deepstack"),
        )
