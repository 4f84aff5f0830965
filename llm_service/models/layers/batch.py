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
    _zeros: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def turns(self, frequencies: Tensor) -> Tensor:
        """Computed once a step for the layers that share `frequencies`, which under M-RoPE has a row for each axis."""
        if id(frequencies) not in self._turns:
            positions = self.positions
            if frequencies.dim() == 2 and self.rotary_positions is not None:
                positions = self.rotary_positions
            self._turns[id(frequencies)] = turns(positions, frequencies)
        return self._turns[id(frequencies)]

    def room(self, like: Tensor, width: int) -> Tensor | None:
        """Where attention may write its [tokens, heads, width].

        Rows of no sequence must hold zeros. All layers share them, since a fill would stop their kernels' overlap.
        """
        if self.gap_output is not None or not self.sequences.has_spare_rows:
            return self.gap_output
        shape = *like.shape[:2], width
        if shape not in self._zeros:
            self._zeros[shape] = like.new_zeros(shape)
        return self._zeros[shape]

    def across_tokens(self, function: TokenMixing, *inputs: Tensor) -> Tensor:
        """`function(batch, *inputs)`. Only there may a layer read `sequences`, `tables` and `state_slots`.

        Piecewise graphs leave a gap here, in which the function runs on each step's own batch. A layer that can work
        from `padded` needs none.
        """
        if self.run_gap is None:
            return function(self, *inputs)
        run_gap, self.run_gap = self.run_gap, None  # no gap within a gap
        output = run_gap(function, inputs)
        self.run_gap = run_gap
        return output

    def first_rows(self, count: int) -> "Batch":
        """Views of the tensors with a row for each token. It has no sequences, so reading them fails at once."""
        return Batch(
            self.positions[:count],
            sequences=cast(Sequences, None),
            tables={},
            slots={window: slots[:count] for window, slots in self.slots.items()},
            state_slots=cast(Tensor, None),
            rotary_positions=None if self.rotary_positions is None else self.rotary_positions[:count],
        )
