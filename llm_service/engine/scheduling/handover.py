"""The scheduler's side of split prefill: pages that it waits for, and pages that it sends. Holds no tensors.

A hand-over is whole pages up to `last_reusable`, so to the decoder it is a prefix hit that arrives late.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from llm_service.engine.scheduling.cache import CacheManager
from llm_service.engine.scheduling.plan import Exported, Plan
from llm_service.engine.scheduling.request import Request
from protocol.generation import Fill, Filled, Output, PageRun, Pages, Reserved


class Imports:
    def __init__(self, caches: list[CacheManager]) -> None:
        self._caches = caches
        self._tickets = count(1)
        self._waiting: dict[int, Request] = {}
        self._arrived: list[Fill | Filled] = []
        self.reservations: list[Reserved] = []  # for the front to fill

    def start_of(self, request: Request) -> int | None:
        """Where it would go on from after a hand-over, if it is to have one."""
        start = self._caches[0].last_reusable(len(request.token_ids))
        has_sampled = request.num_tokens > request.num_prompt_tokens  # a worker is only ever sent the prompt
        if request.min_remote_tokens is None or has_sampled or start <= request.num_computed:
            return None
        return start if len(request.token_ids) - request.num_computed >= request.min_remote_tokens else None

    def has_twin(self, request: Request, start: int) -> bool:
        """Whether the same pages are already on their way, and will be a prefix hit."""
        if not self._caches[0].reuse:
            return False
        size = self._caches[0].page_size
        last = start // size - 1
        twins = (other for other in self._waiting.values() if other.num_computed == start)
        return any(other.page_hash(last, size) == request.page_hash(last, size) for other in twins)

    def reserve(self, request: Request, start: int) -> None:
        cache = self._caches[request.lane]
        request.ticket = next(self._tickets)
        runs = cache.runs(request.num_computed // cache.page_size, start)
        self.reservations.append(Reserved(request.id, request.ticket, runs))
        self._waiting[request.ticket] = request
        request.num_computed = start
        request.enter("prefill")

    def receive(self, message: Fill | Filled) -> None:
        self._arrived.append(message)

    def apply(self, plan: Plan, start_over: Callable[[Request], None]) -> None:
        """A request's pages are neither read nor offered for reuse until all have come."""
        arrived = self._arrived
        self._arrived = []
        for message in arrived:
            if (request := self._waiting.get(message.ticket)) is None:
                continue
            cache = self._caches[request.lane]
            if isinstance(message, Fill):
                plan.step.imports.append(cache.locate(request, message.pages.run))
                plan.imported.append(message.pages.data)
                continue
            request.min_remote_tokens = None  # after a preemption, it computes for itself
            if message.complete:
                self.release(request)
                cache.settle(request, plan.step.restores)
            else:
                start_over(request)

    def release(self, request: Request) -> None:
        self._waiting.pop(request.ticket, None)
        request.ticket = 0


@dataclass
class _Export:
    first: int  # the decoder has the pages before this
    next: int  # of the full pages
    num_undelivered: int = 0


class Exports:
    def __init__(self, caches: list[CacheManager], max_step_tokens: int) -> None:
        self._caches = caches
        self._step_pages = math.ceil(max_step_tokens / caches[0].page_size)
        self._exports: dict[Request, _Export] = {}

    def add(self, request: Request, first: int) -> None:
        goal = self._caches[0].last_reusable(len(request.token_ids))
        request.goal = goal
        request.spans = [span for span in request.spans if span.start < goal]
        self._exports[request] = _Export(first, next=first)

    def delivered(self, request: Request, num_pages: int) -> None:
        if export := self._exports.get(request):
            export.num_undelivered -= num_pages

    def plan(self, plan: Plan) -> None:
        """Full pages leave as they are computed; windows and recurrent state only once, at the goal."""
        for request, export in self._exports.items():
            if request.seat is None or export.num_undelivered > 2 * self._step_pages:
                continue
            cache = self._caches[request.lane]
            num_unsent = max(0, request.num_computed // cache.page_size - export.next)
            stop = export.next + min(num_unsent, self._step_pages)
            runs = [PageRun(pool=0, first=export.next, count=stop - export.next)]
            if request.num_computed == request.goal and request.num_computed <= stop * cache.page_size:
                runs += cache.runs(export.first, request.num_computed)[1:]
                plan.handed_over.append(request)
            for run in runs:
                if run.count > 0:
                    plan.step.exports.append(cache.locate(request, run))
                    plan.exporters.append((request, run))
                    export.num_undelivered += run.count
            export.next = stop

    def outputs(self, plan: Plan, exported: list[Exported]) -> Iterator[Output]:
        for (request, run), data in zip(plan.exporters, exported, strict=True):
            for piece in _pieces(run, data):
                yield Output(request.id, [], pages=piece)
        for request in plan.handed_over:
            yield Output(request.id, [], finish_reason="length", progress=request.progress())

    def release(self, request: Request) -> None:
        self._exports.pop(request, None)


def _pieces(run: PageRun, exported: Exported) -> Iterator[Pages]:
    pieces = exported if isinstance(exported, list) else [exported]
    page_bytes = sum(map(len, pieces)) // run.count
    first = run.first
    for data in pieces:
        num_pages = len(data) // page_bytes if page_bytes else run.count
        yield Pages(PageRun(run.pool, first=first, count=num_pages), data)
        first += num_pages
