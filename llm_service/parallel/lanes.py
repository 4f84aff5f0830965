"""Data-parallel attention: each rank attends for its own requests, and all share the feed-forward layers.

Every token goes to every rank. With eight experts a token it would reach most of them anyway, and this way the sizes
of both exchanges are known before routing, so the host never waits for the device.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from llm_service.parallel.group import Group


@dataclass(frozen=True)
class Lanes:
    """A rank with no tokens in this step runs on one row of padding, which stays with it."""

    group: Group
    counts: list[int]  # tokens of each rank, in the step's order

    def select(self, x: Tensor) -> Tensor:
        """This rank's rows of the whole step's."""
        first, count = sum(self.counts[: self.group.rank]), self.counts[self.group.rank]
        return x[first : first + count] if count else torch.zeros_like(x[:1])

    def gather(self, x: Tensor) -> Tensor:
        """The whole step's rows, from each rank's."""
        own = self.counts[self.group.rank]
        return self._exchange(x[:own].repeat(self.group.size, 1), [own] * self.group.size, self.counts)

    def sum(self, terms: Tensor) -> Tensor:
        """This rank's rows of the sum of every rank's `terms`."""
        own = self.counts[self.group.rank]
        received = self._exchange(terms, self.counts, [own] * self.group.size)
        return received.view(self.group.size, own, -1).sum(0) if own else torch.zeros_like(terms[:1])

    def _exchange(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        out = x.new_empty(sum(received), x.shape[1])
        dist.all_to_all_single(out, x, received, sent, group=self.group.handle)
        return out
