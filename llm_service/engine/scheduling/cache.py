"""The cache manager: allocation, prefix reuse and release of every kind of cached state.

It holds numbers, never tensors.
"""

from dataclasses import dataclass

from llm_service.engine.scheduling.pool import Pool
from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import PageCopy, PageWrite, StateCopy, Step
from protocol.generation import PageRun


@dataclass(frozen=True)
class CacheShape:
    page_size: int
    num_pages: dict[int | None, int]  # one pool for each window length; None, full attention, comes first
    num_slots: int = 0  # recurrent states: those of running requests, and snapshots
    lookahead: int = 0  # with a draft model: a cached position depends on this many later tokens
    margin: int = 0  # and this many positions past a chunk are written too


class CacheManager:
    """Steps run in the order they are planned, so a page may be shared or reused as soon as its step is planned."""

    def __init__(self, shape: CacheShape, *, reuse: bool = True) -> None:
        self.page_size = shape.page_size
        self.reuse = reuse
        self.lookahead = shape.lookahead
        self.margin = shape.margin
        self.windows = list(shape.num_pages)
        self.pools = [Pool(size) for size in shape.num_pages.values()]
        # A snapshot is an idle slot, published under the hash of the page that it follows.
        self.slots = Pool(shape.num_slots)

    def last_reusable(self, num_tokens: int) -> int:
        """The page boundary from which a prompt is always computed: at least its last token, for the logits."""
        return max(0, num_tokens - max(1, self.lookahead)) // self.page_size * self.page_size

    def match(self, request: Request) -> int:
        """The longest prefix, in tokens, for which every pool has what its layers look back on. Holds nothing."""
        limit = self.last_reusable(len(request.token_ids))
        # A token that still needs its logprob is computed.
        if request.sampling.prompt_logprobs is not None and request.num_scored < request.num_prompt_tokens - 1:
            limit = min(limit, request.num_scored)
        digests = []  # of the full pages that are cached
        for index in range(limit // self.page_size if self.reuse else 0):
            digest = request.page_hash(index, self.page_size)
            if not self.pools[0].find(digest):
                break
            digests.append(digest)
        if digests:
            request.num_shared = len(digests) * self.page_size
        num_pages = len(digests)
        while num_pages and not self._can_resume(digests, num_pages):
            num_pages -= 1
        return num_pages * self.page_size

    def admit(self, request: Request, step: Step, num_spare: int, start: int | None = None) -> bool:
        """Takes the hit that `match` just found, and full pages for the whole prompt, if `num_spare` then stay free.

        With `start`, it also takes what an import must fill for computing to start there.
        """
        assert request.seat is not None
        end = request.num_computed // self.page_size  # of the hit, in pages
        start = start or request.num_computed
        if self.slots.size and not self.slots.num_free:
            return False
        num_pages = self._num_pages(request.num_tokens + self.margin)
        hits = []
        for pool, window in zip(self.pools, self.windows, strict=True):
            first = self._first_seen(start, window)
            found = [pool.find(request.page_hash(index, self.page_size)) for index in range(first, end)]
            num_new = num_pages - max(first, end)
            if window:  # a pool may be too small for two windows: the hit's, and a new one
                num_new = min(num_new, self._num_pages(window + self.lookahead + self.margin), pool.size - len(found))
            if num_new + sum(map(pool.is_idle, found)) + num_spare > pool.num_free:
                return False
            hits.append((first, found))
        for index, (first, found) in enumerate(hits):
            request.pages.append([0] * first + [self.pools[index].hold(page) for page in found])
            step.page_writes.append(PageWrite(index, request.seat, first, found))
            self._extend(request, index, start, step)
        if self.slots.size:
            snapshot = end and self.slots.find(request.page_hash(end - 1, self.page_size))
            if snapshot:
                self.slots.release(self.slots.hold(snapshot))  # now the last to be evicted
            request.slot = self.slots.take()
            step.page_writes.append(PageWrite(len(self.pools), request.seat, 0, [request.slot]))
            if snapshot:
                step.restores.append(StateCopy(snapshot, request.slot, request.lane))
        request.num_published = end
        self._extend(request, 0, request.num_tokens + self.margin, step)
        return True

    def runs(self, first: int, stop: int) -> list[PageRun]:
        """What a cache that has the pages before `first` lacks, to go on from position `stop`."""
        firsts = [max(first, self._first_seen(stop, window)) for window in self.windows]
        runs = [PageRun(pool, start, stop // self.page_size - start) for pool, start in enumerate(firsts)]
        if self.slots.size:
            runs.append(PageRun(pool=len(runs), first=0, count=1))
        return runs

    def locate(self, request: Request, run: PageRun) -> PageCopy:
        pages = [*request.pages, [request.slot]][run.pool]
        return PageCopy(run.pool, pages[run.first : run.first + run.count], request.lane)

    def room(self, request: Request) -> int:
        """The position up to which the request can be computed now: by the free pages, and to its next snapshot."""
        num_pages = min(len(pages) + pool.num_free for pages, pool in zip(request.pages, self.pools, strict=True))
        stops = (stop for stop in self._snapshot_stops(request) if stop > request.num_computed)
        return min([num_pages * self.page_size - self.margin, *stops])

    def grow(self, request: Request, stop: int, step: Step) -> None:
        for index in range(len(self.pools)):
            self._extend(request, index, stop + self.margin, step)

    def settle(self, request: Request, snapshots: list[StateCopy]) -> None:
        """After a step is planned: both of the two below."""
        self.plan_snapshot(request, snapshots)
        self.share_pages(request)

    def plan_snapshot(self, request: Request, snapshots: list[StateCopy]) -> None:
        if request.num_computed in self._snapshot_stops(request):
            self._snapshot(request, snapshots)

    def share_pages(self, request: Request) -> None:
        """Offers the pages that its planned step fills for reuse, and frees those that left a window."""
        num_known = min(request.num_computed, len(request.token_ids))
        self._publish(request, num_known)
        self._slide_windows(request, num_known)

    def release(self, request: Request) -> None:
        for pool, pages in zip(self.pools, request.pages, strict=False):
            for page in filter(None, reversed(pages)):  # a prefix outlives its continuations
                pool.release(page)
        if request.slot:
            self.slots.release(request.slot)
        request.pages = []
        request.slot = 0

    def _publish(self, request: Request, num_known: int) -> None:
        size = self.page_size
        num_final = max(0, min(num_known, len(request.token_ids) - self.lookahead))
        for index in range(request.num_published, num_final // size if self.reuse else 0):
            digest = request.page_hash(index, size)
            for pool, pages in zip(self.pools, request.pages, strict=True):
                if pages[index]:
                    pool.publish(pages[index], digest)
        request.num_published = num_final // size

    def _snapshot(self, request: Request, snapshots: list[StateCopy]) -> None:
        if not self.slots.num_free:
            return
        digest = request.page_hash(request.num_computed // self.page_size - 1, self.page_size)
        if self.slots.find(digest):
            return
        snapshot = self.slots.take()
        self.slots.publish(snapshot, digest)
        self.slots.release(snapshot)
        snapshots.append(StateCopy(request.slot, snapshot, request.lane))

    def _slide_windows(self, request: Request, num_known: int) -> None:
        size = self.page_size
        for pool, window, pages in zip(self.pools, self.windows, request.pages, strict=True):
            index = self._first_seen(num_known, window) - 1
            while window and index >= 0 and pages[index]:
                # Later prompts part from this one near its end, or where it parted from an earlier one.
                near_end = index >= self._first_seen(request.num_prompt_tokens - 2 * size, window)
                near_fork = self._first_seen(request.num_shared, window) <= index < request.num_shared // size
                pool.release(pages[index], valuable=near_end or near_fork)
                pages[index] = 0
                index -= 1

    def _can_resume(self, digests: list[bytes], num_pages: int) -> bool:
        """Whether the recurrent snapshot and the windows that follow this many pages are cached."""
        if self.slots.size and not self.slots.find(digests[num_pages - 1]):
            return False
        return all(
            pool.find(digests[index])
            for pool, window in zip(self.pools[1:], self.windows[1:], strict=True)
            for index in reversed(range(self._first_seen(num_pages * self.page_size, window), num_pages))
        )

    def _snapshot_stops(self, request: Request) -> tuple[int, ...]:
        """Where a later prompt is likely to part from this one: its last whole page, and where it left an earlier."""
        if not (self.slots.size and self.reuse):
            return ()
        return self.last_reusable(request.num_prompt_tokens), request.num_shared

    def _extend(self, request: Request, index: int, stop: int, step: Step) -> None:
        pages = request.pages[index]
        if (num_new := self._num_pages(stop) - len(pages)) > 0:
            assert request.seat is not None
            new = [self.pools[index].take() for _ in range(num_new)]
            step.page_writes.append(PageWrite(index, request.seat, len(pages), new))
            pages += new

    def _num_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def _first_seen(self, position: int, window: int | None) -> int:
        """The first page that the token at `position` attends to, or the draft rows that are redone with it."""
        return max(0, position - max(0, self.lookahead - 1) - window + 1) // self.page_size if window else 0
