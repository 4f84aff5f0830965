"""Copies cached state: between recurrent slots, and to and from the bytes that engines exchange.

In those bytes a page holds every layer in order, each with all its heads. So they do not depend on how either engine is
cut: every rank writes its part into zeros and the ranks sum them, or every rank gets them all and takes its part.
"""

from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.step import PageCopy, StateCopy
from llm_service.models.layers.state import PagedState, State
from llm_service.parallel.ranks import Ranks
from modeling.host_bus import HostBus

_PIECE_BYTES = 8 << 20  # small enough that the hops between two engines overlap
_MAX_MERGED_BYTES = 128 << 20
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PageStore:
    def __init__(self, states: Sequence[State], shape: CacheShape, ranks: Ranks) -> None:
        self.bus = HostBus(ranks.device)
        self._ranks = ranks
        pools = list(shape.num_pages)
        # For each pool, and then the recurrent slots: (state, its tensor as bytes, the axis of its heads).
        self._parts: list[list[tuple[State, Tensor, int]]] = [[] for _ in range(len(pools) + 1)]
        for state in states:
            pool, axis = (pools.index(state.window), 2) if isinstance(state, PagedState) else (len(pools), 1)
            self._parts[pool] += [(state, tensor.view(torch.uint8), axis) for tensor in state.tensors]
        own = [sum(prod(_whole_page(*part)) for part in parts) for parts in self._parts]
        stages = ranks.collect(own, list[int])[:: ranks.tp.size]
        self.page_bytes = tuple(map(sum, zip(*stages, strict=True)))
        self._offsets = [sum(stage[pool] for stage in stages[: ranks.stage.rank]) for pool in range(len(own))]

    def copy_states(self, copies: Sequence[StateCopy]) -> None:
        for copy in copies:
            for _, slots, _ in self._parts[-1] if copy.lane == self._ranks.lane else ():
                slots[copy.target] = slots[copy.source]

    def write(self, copies: Sequence[PageCopy], data: Sequence[memoryview]) -> None:
        """Only rank 0 has the `data`."""
        for copy, places in self._merged(copies):
            if data:
                whole = self.bus.upload(data[places]).view(len(copy.pages), self.page_bytes[copy.pool])
            else:
                whole = self._blank(copy)
            if self._ranks.world.rank == 0:
                self._ranks.world.post(whole)
            else:
                self._ranks.world.broadcast(whole)
            pages = upload(copy.pages, np.int64, whole.device)
            for _, cache, own in self._own_parts(copy, whole):
                cache[pages] = own

    def read(self, copy: PageCopy) -> tuple[Tensor, Callable[[], object]]:
        """The bytes, and what to call before using them."""
        ranks = self._ranks
        whole = self._blank(copy)
        pages = upload(copy.pages, np.int64, whole.device)
        for state, cache, own in self._own_parts(copy, whole):
            if ranks.dp_attention or ranks.tp.is_first_holder(state.num_heads):
                own.copy_(cache[pages])
        return whole, ranks.world.sum_later(whole)

    def download(self, whole: Tensor) -> Callable[[], list[memoryview]]:
        """Of what `read` gave. The function that it returns waits for the bytes, in pieces of whole pages."""
        return self.bus.download(whole.split(max(1, _PIECE_BYTES // max(1, whole.shape[1]))))

    def _blank(self, copy: PageCopy) -> Tensor:
        return torch.zeros(len(copy.pages), self.page_bytes[copy.pool], dtype=torch.uint8, device=self._ranks.device)

    def _merged(self, copies: Sequence[PageCopy]) -> Iterator[tuple[PageCopy, slice]]:
        """Neighbouring copies as one, with their places, since each copy costs a kernel for every layer."""
        start = 0
        while start < len(copies):
            merged = replace(copies[start], pages=list(copies[start].pages))
            stop = start + 1
            while stop < len(copies) and self._can_merge(merged, copies[stop]):
                merged.pages += copies[stop].pages
                stop += 1
            yield merged, slice(start, stop)
            start = stop

    def _can_merge(self, first: PageCopy, second: PageCopy) -> bool:
        """A retry brings the same pages again, and must overwrite them whole."""
        if first.pool != second.pool or first.lane != second.lane:
            return False
        num_bytes = (len(first.pages) + len(second.pages)) * self.page_bytes[first.pool]
        return num_bytes <= _MAX_MERGED_BYTES and set(second.pages).isdisjoint(first.pages)

    def _own_parts(self, copy: PageCopy, whole: Tensor) -> Iterator[tuple[State, Tensor, Tensor]]:
        """Each cache tensor of this rank, with its place in `whole`."""
        offset = self._offsets[copy.pool]
        for state, cache, axis in self._parts[copy.pool] if copy.lane == self._ranks.lane else ():
            shape = _whole_page(state, cache, axis)
            layer = whole[:, offset : offset + prod(shape)].unflatten(1, shape)
            own = layer.narrow(axis, state.heads.start, cache.shape[axis])
            word = _widest_word(cache, own)
            yield state, cache.view(word), own.view(word)
            offset += prod(shape)


def _widest_word(*tensors: Tensor) -> torch.dtype:
    """That all these bytes can be seen as. Indexing moves one element at a time."""
    counts = [
        count for tensor in tensors for count in (tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
    ]
    return _WORDS[gcd(max(_WORDS), *counts)]


def _whole_page(state: State, cache: Tensor, axis: int) -> tuple[int, ...]:
    return (*cache.shape[1:axis], state.num_heads, *cache.shape[axis + 1 :])
