"""A front's end of its line to the hub. To the `LanguageService` it is both the engine and the encoder pool."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry

from llm_service.front.encoders.pool import Answer
from llm_service.hub import exposition
from llm_service.hub.messages import (
    Cancel,
    Encode,
    Failure,
    Hold,
    Line,
    PoolStatus,
    Release,
    Result,
    Scrape,
    Scraped,
)
from processors.layout import Work
from protocol.errors import Unavailable
from protocol.generation import Failed, Ready, Report, ToEngine
from protocol.units import MediaError

_HUB_GONE = "The language service has stopped."


class HubLink:
    def __init__(self, line: Line, registry: CollectorRegistry, rank_pids: list[int]) -> None:
        self.pids = rank_pids
        self.num_encoders = 0
        self.can_encode = False
        self.num_running = 0  # unused: the hub tells the pool itself
        self.ready = asyncio.Future[Ready | None]()  # None if the hub goes first
        self._line = line
        self._registry = registry
        self._on_report: Callable[[Report], None] = lambda _: None
        self._failure = asyncio.Future[str]()
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._num_users: Counter[bytes] = Counter()  # jobs, by source
        self._reading = asyncio.create_task(self._read())

    def send(self, message: ToEngine) -> None:
        self._line.send(message)

    async def listen(self, on_report: Callable[[Report], None]) -> str:
        """Returns, with the reason, only when a rank or the hub has gone."""
        self._on_report = on_report
        return await asyncio.shield(self._failure)

    async def encode(self, work: Work, request_id: str) -> Answer:
        """As `EncoderPool.encode`."""
        with self._holding(work):
            result = await self._call(lambda job: Encode(job, work.unit, work.part, request_id))
        return Answer(result.data, result.origin)

    async def scrape(self) -> bytes:
        """The metrics of the hub and all its fronts."""
        return exposition.render((await self._call(Scrape)).families)

    def close(self) -> None:
        self._reading.cancel()
        self._line.close()

    @contextmanager
    def _holding(self, work: Work) -> Iterator[None]:
        """A source crosses once, for all the units that share it."""
        name = work.unit.source
        if not self._num_users[name]:
            self._line.send(Hold(name, memoryview(work.source)))
        self._num_users[name] += 1
        try:
            yield
        finally:
            self._num_users[name] -= 1
            if not self._num_users[name]:
                del self._num_users[name]
                self._line.send(Release(name))

    async def _call(self, message_for: Callable[[int], Encode | Scrape]) -> Any:
        if self._reading.done():
            raise Unavailable(_HUB_GONE)
        job = next(self._numbers)
        self._calls[job] = asyncio.Future()
        self._line.send(message_for(job))
        try:
            return await self._calls[job]
        finally:
            if self._calls.pop(job).cancelled():
                self._line.send(Cancel(job))

    async def _read(self) -> None:
        try:
            while (message := await self._line.receive()) is not None:
                self._handle(message)
        finally:
            self._fail(_HUB_GONE)
            if not self.ready.done():
                self.ready.set_result(None)
            for job in self._calls:
                self._end_call(Failure(job, _HUB_GONE, bad_media=False))

    def _handle(self, message: object) -> None:
        match message:
            case Report():
                self._on_report(message)
            case Result() | Failure() | Scraped():
                self._end_call(message)
            case PoolStatus():
                self.num_encoders = message.num_encoders
                self.can_encode = message.can_encode
                self._line.send(message)
            case Scrape():
                self._line.send(Scraped(message.job, exposition.collect(self._registry)))
            case Ready():
                self.ready.set_result(message)
            case Failed():
                self._fail(message.reason)

    def _end_call(self, reply: Result | Failure | Scraped) -> None:
        call = self._calls.get(reply.job)
        if call is None or call.done():
            return  # it was cancelled
        if not isinstance(reply, Failure):
            call.set_result(reply)
        elif reply.bad_media:
            call.set_exception(MediaError(reply.reason))
        else:
            call.set_exception(Unavailable(reply.reason))

    def _fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)
