"""Which expert each slot of a layer holds, and moving experts between slots.

The ranks form `--ep` sets, and set s has the s-th run of slots. There may be more slots than experts.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from llm_service.parallel.group import Group

_TURNS = 120  # a step's rows take an expert's copies in turn; most small numbers of copies divide this
_MOVED_AT_ONCE = 64 << 20  # bytes


class Placement:
    def __init__(self, num_experts: int, sets: Group, num_redundant: int | None, device: torch.device) -> None:
        """`sets` is this rank's place among them. If `num_redundant` is None, experts never move."""
        self.num_experts = num_experts
        self.sets = sets
        self.slots_per_set = (num_experts + (num_redundant or 0)) // sets.size
        experts_per_set = num_experts // sets.size
        # By slot. A spare slot starts as a copy from its own set, so that a rank reads no further tensor.
        self.experts = [
            first + slot % experts_per_set
            for first in range(0, num_experts, experts_per_set)
            for slot in range(self.slots_per_set)
        ]
        self._table = None if num_redundant is None else self._slots_in_turn().to(device)

    @property
    def first_own(self) -> int:
        return self.sets.rank * self.slots_per_set

    @property
    def own_experts(self) -> list[int]:
        return self.experts[self.first_own :][: self.slots_per_set]

    def slots(self, chosen: Tensor, first_row: int = 0) -> Tensor:
        """The slot that serves each choice, for the step's rows from `first_row` on."""
        if self._table is None:
            return chosen
        stop = first_row + len(chosen)
        turns = _turns(1 << stop.bit_length(), chosen.device)[first_row:stop]
        return self._table[chosen.clamp(0, self.num_experts - 1), turns]  # a row of padding may choose none

    def holders(self, slots: Tensor, num_ranks: int) -> Tensor:
        """[ranks, tokens]: whether that rank has a part of any of the token's slots."""
        set_of_rank = torch.arange(num_ranks, device=slots.device) // (num_ranks // self.sets.size)
        return (slots // self.slots_per_set == set_of_rank[:, None, None]).any(2)

    def move(self, experts: list[int], tensors: Sequence[Tensor], group: Group) -> None:
        """Makes `experts` the placement, on every rank of `group`. All changes are in place, so graphs stay valid."""
        assert self._table is not None
        moves = self._find_moves(experts)
        size = self.slots_per_set
        ranks_per_set = group.size // self.sets.size
        sent = [0] * group.size
        received = [0] * group.size
        outgoing = [(target, source) for source, target in moves if source // size == self.sets.rank]
        incoming = [(source // size, target) for source, target in moves if target // size == self.sets.rank]
        for target, _ in outgoing:
            sent[target // size * ranks_per_set + group.rank % ranks_per_set] += 1
        for source_set, _ in incoming:
            received[source_set * ranks_per_set + group.rank % ranks_per_set] += 1
        device = self._table.device
        sources = torch.tensor([source % size for _, source in outgoing], dtype=torch.int64, device=device)
        targets = torch.tensor([target % size for _, target in sorted(incoming)], dtype=torch.int64, device=device)

        # Each piece is read from all its slots before any is written, so experts can swap with no second copy.
        most_moved = np.bincount([slot // size for move in moves for slot in move]).max()
        for tensor in tensors:
            for piece in tensor.view(size, -1).view(torch.uint8).split(max(1, int(_MOVED_AT_ONCE // most_moved)), 1):
                (piece[targets],) = group.exchange([piece[sources]], sent, received)
        self.experts = experts
        self._table.copy_(self._slots_in_turn())

    def _find_moves(self, experts: list[int]) -> list[tuple[int, int]]:
        """(source, target), by target. A source in the target's own set is the best; others are taken in turn."""
        copies = self._copies()
        moves: list[tuple[int, int]] = []
        for target, expert in enumerate(experts):
            if expert != self.experts[target]:
                near = [slot for slot in copies[expert] if slot // self.slots_per_set == target // self.slots_per_set]
                sources = near or copies[expert]
                moves.append((sources[len(moves) % len(sources)], target))
        return moves

    def _copies(self) -> dict[int, list[int]]:
        copies = defaultdict(list)
        for slot, expert in enumerate(self.experts):
            copies[expert].append(slot)
        return copies

    def _slots_in_turn(self) -> Tensor:
        """[experts, turns]."""
        copies = self._copies()
        rows = [np.resize(copies[expert], _TURNS) for expert in range(self.num_experts)]
        return torch.from_numpy(np.array(rows, np.int32))


@cache
def _turns(num_rows: int, device: torch.device) -> Tensor:
    return (torch.arange(num_rows, device=device) % _TURNS)[:, None]
