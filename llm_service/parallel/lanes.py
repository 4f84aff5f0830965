"""Data-parallel attention: each rank, or lane, attends for its own requests. These move rows between the lanes.

A step's rows are ordered by lane. Every rank knows how many each has, so no exchange here waits for the device.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from llm_service.parallel.group import Group, Meanwhile


@dataclass(frozen=True)
class Lanes:
    """A rank with no tokens in this step runs on one row of padding, which stays with it."""

    group: Group
    counts: list[int]  # tokens of each rank, in the step's order
    meanwhile: Meanwhile = None  # what runs while an exchange is under way
    chosen: list[Tensor] = field(default_factory=list)  # by each layer of experts so far: see `Dispatcher`

    @property
    def num_own(self) -> int:
        return self.counts[self.group.rank]

    @property
    def first_own(self) -> int:
        return sum(self.counts[: self.group.rank])

    def select(self, x: Tensor) -> Tensor:
        """This rank's rows of the whole step's."""
        return self.or_padding(x[self.first_own :][: self.num_own])

    def gather(self, x: Tensor) -> Tensor:
        """The whole step's rows, from each rank's."""
        copies = torch.cat([x[: self.num_own]] * self.group.size)
        return self.group.exchange([copies], [self.num_own] * self.group.size, self.counts, self.meanwhile)[0]

    def sum(self, terms: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's `terms`."""
        (received,) = self.group.exchange([terms], self.counts, [self.num_own] * self.group.size, self.meanwhile)
        return self.or_padding(received.unflatten(0, (self.group.size, self.num_own)).sum(0))

    def or_padding(self, own: Tensor) -> Tensor:
        return own if self.num_own else own.new_zeros(1, *own.shape[1:])


@dataclass(frozen=True)
class PaddedLanes:
    """For a CUDA graph: every lane has the same number of rows, and only the device knows which are real.

    A row of padding, in a lane or at the step's end, is a copy of a real one. So it brings in no further expert.
    """

    group: Group
    sources: Tensor  # [lanes * rows of each]: the row of the step that stands there
    places: Tensor  # [rows of the step]: where in `sources` each is
    meanwhile: Meanwhile = None
    chosen: list[Tensor] = field(default_factory=list)

    def select(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.sources[self.group.part(len(self.sources))])

    def gather(self, x: Tensor) -> Tensor:
        return self.group.gather_rows(x, self.meanwhile).index_select(0, self.places)

    def sum(self, terms: Tensor) -> Tensor:
        return self.group.sum_own_rows(terms.index_select(0, self.sources), self.meanwhile)


AnyLanes = Lanes | PaddedLanes
