"""A set of ranks that compute one thing together."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

    def part(self, count: int, width: int = 1) -> slice:
        """This rank's share of `count` things, each `width` wide. With fewer things than ranks, ranks hold copies."""
        first = self.rank * count // self.size
        return slice(first * width, (first + self.share(count)) * width)

    def share(self, count: int) -> int:
        return max(1, count // self.size)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def gather(self, x: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.handle)
        return torch.cat(parts, dim)

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.broadcast(x, group=self.handle, group_src=source)
        return x
