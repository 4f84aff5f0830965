"""A set of ranks that compute one thing together."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from llm_service.parallel.symmetric import SymmetricSum

Meanwhile = Callable[[], None] | None  # called between the start of a collective and the wait for it

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# NCCL chooses its algorithm by size, and takes the buffers of each at its first use.
_WARM_UP_BYTES = (1 << 10, 1 << 19, 1 << 23)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None
    _posted: deque[tuple[dist.Work, Tensor]] = field(default_factory=deque, compare=False)
    symmetric_sum: SymmetricSum | None = None

    def part(self, count: int, width: int = 1) -> slice:
        """This rank's share of `count` things, each `width` wide. With fewer things than ranks, ranks hold copies."""
        first = self.rank * count // self.size
        return slice(first * width, (first + self.share(count)) * width)

    def share(self, count: int) -> int:
        return max(1, count // self.size)

    def is_first_holder(self, count: int) -> bool:
        """False on the ranks whose `part` of `count` things is a copy of an earlier rank's."""
        return self.rank * count % self.size == 0

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.symmetric_sum and self.symmetric_sum.takes(x):
            return self.symmetric_sum(x)
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def gather(self, x: Tensor, dim: int) -> Tensor:
        if self.size == 1:
            return x
        parts = [torch.empty_like(x) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.handle)
        return torch.cat(parts, dim)

    def gather_rows(self, x: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        """Every rank's `x`, end to end."""
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _finish([_all_gather(out, x.contiguous(), group=self.handle, async_op=bool(meanwhile))], meanwhile)
        return out

    def sum_own_rows(self, terms: Tensor, meanwhile: Meanwhile = None) -> Tensor:
        """This rank's `part` of the rows of `sum`."""
        out = terms.new_empty(len(terms) // self.size, *terms.shape[1:])
        _finish([_reduce_scatter(out, terms, group=self.handle, async_op=bool(meanwhile))], meanwhile)
        return out

    def exchange(
        self, tensors: Sequence[Tensor], sent: list[int], received: list[int], meanwhile: Meanwhile = None
    ) -> list[Tensor]:
        """Of each tensor, `sent[r]` rows go to rank r, and `received[r]` come from it."""
        outputs = [x.new_empty(sum(received), *x.shape[1:]) for x in tensors]
        works = [
            dist.all_to_all_single(out, x.contiguous(), received, sent, group=self.handle, async_op=bool(meanwhile))
            for out, x in zip(outputs, tensors, strict=True)
        ]
        _finish(works, meanwhile)
        return outputs

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.broadcast(x, group=self.handle, group_src=source)
        return x

    def post(self, x: Tensor) -> None:
        """The source's side of `broadcast`, without waiting for the others."""
        if self.size > 1:
            self._keep(dist.broadcast(x, group=self.handle, group_src=self.rank, async_op=True), x)

    def sum_later(self, x: Tensor) -> Callable[[], object]:
        """`sum`, without waiting for the others. Call the result before reading `x`."""
        if self.size == 1:
            return lambda: None
        return self._keep(dist.all_reduce(x, group=self.handle, async_op=True), x).wait

    def warm_up(self, device: torch.device, *, all_to_all: bool = False) -> None:
        """Runs each kind of collective, so that the memory that it takes is not given to the cache."""
        if self.size == 1:
            return
        for num_bytes in _WARM_UP_BYTES if device.type == "cuda" else _WARM_UP_BYTES[:1]:
            x = torch.zeros(self.size, num_bytes // self.size // 4, dtype=torch.float32, device=device)
            dist.all_reduce(x, group=self.handle)
            self.broadcast(x)
            self.gather(x[0], 0)
            if all_to_all:
                self.sum_own_rows(x)
                self.exchange([x], [1] * self.size, [1] * self.size)

    def _keep(self, work: dist.Work, x: Tensor) -> dist.Work:
        while self._posted and self._posted[0][0].is_completed():
            self._posted.popleft()
        self._posted.append((work, x))
        return work


def _finish(works: list[dist.Work | None], meanwhile: Meanwhile) -> None:
    if meanwhile:
        meanwhile()
        for work in filter(None, works):
            work.wait()
