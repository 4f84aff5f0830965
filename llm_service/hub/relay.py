"""The hub's work: routes the engine's reports to the fronts, encodes for them, and gathers their metrics."""

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from llm_service.hub import exposition
from llm_service.hub.exposition import Family
from llm_service.hub.messages import (
    Cancel,
    Encode,
    Failure,
    Hold,
    Line,
    Loaded,
    PoolStatus,
    Release,
    Result,
    Scrape,
    Scraped,
    ToHub,
)
from llm_service.stage import Backend
from processors.layout import Work
from protocol.errors import Unavailable
from protocol.framing import copied
from protocol.generation import Abort, Report, Submit
from protocol.units import MediaError

log = logging.getLogger(__name__)

_LOAD_SECONDS = 0.1  # between reports to a front that has no part in them
_SCRAPE_SECONDS = 2.0  # then a front's last metrics stand for its new ones


@dataclass(eq=False)
class Front:
    """The hub's record of one front."""

    line: Line
    is_loaded: bool = False
    has_gone: bool = False
    num_silent_beats: int = 0
    reported_at: float = 0.0
    sources: dict[bytes, asyncio.Future[bytes]] = field(default_factory=dict)
    jobs: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    metrics: list[Family] = field(default_factory=list)
    last_scrape: int = -1  # that it has answered


class Relay:
    def __init__(self, backend: Backend, fronts: list[Front]) -> None:
        self._backend = backend
        self._fronts = fronts
        self._owners: dict[str, Front] = {}  # by request id
        self._scrapes = itertools.count()
        self._scraped = asyncio.Event()

    async def serve(self, front: Front) -> None:
        """Returns when the front has gone."""
        try:
            while (message := await front.line.receive()) is not None:
                self._handle(front, message)
        finally:
            front.has_gone = True
            for job in list(front.jobs.values()):
                job.cancel()
            for request_id in [request_id for request_id, owner in self._owners.items() if owner is front]:
                self._handle(front, Abort(request_id))

    def beat(self) -> None:
        pool = self._backend.pool
        for front in self._fronts:
            if front.is_loaded and not front.has_gone:
                front.num_silent_beats += 1
                front.line.send(PoolStatus(pool.num_encoders, pool.can_encode))

    def on_report(self, report: Report) -> None:
        self._backend.pool.num_running = report.load.num_running
        shares = {front: replace(report, outputs=[], needs=[], reservations=[]) for front in self._fronts}
        for need in report.needs:
            if owner := self._owners.get(need.request_id):
                shares[owner].needs.append(need)
        for reserved in report.reservations:
            if owner := self._owners.get(reserved.request_id):
                shares[owner].reservations.append(reserved)
        for output in report.outputs:
            if owner := self._owners.get(output.request_id):
                shares[owner].outputs.append(output)
                if output.finish_reason:
                    del self._owners[output.request_id]
        now = time.monotonic()
        is_idle = not report.load.num_running  # the last report for a while must reach all
        for front, share in shares.items():
            has_news = share.outputs or share.needs or share.reservations or share.expert_tokens
            if front.is_loaded and (has_news or is_idle or now - front.reported_at > _LOAD_SECONDS):
                front.reported_at = now
                front.line.send(share)

    def _handle(self, front: Front, message: ToHub) -> None:
        match message:
            case Submit():
                self._owners[message.request_id] = front
                self._backend.ranks.send(message)
            case Abort():
                self._owners.pop(message.request_id, None)
                self._backend.ranks.send(message)
            case Hold():
                front.sources[message.source] = asyncio.get_running_loop().run_in_executor(None, copied, message.data)
            case Release():
                del front.sources[message.source]
            case Encode():
                self._start(front, message.job, self._encode(front, message, front.sources[message.unit.source]))
            case Cancel():
                if job := front.jobs.get(message.job):
                    job.cancel()
            case Scrape():
                self._start(front, message.job, self._scrape(front, message.job))
            case Scraped():
                front.metrics = message.families
                front.last_scrape = message.job
                self._scraped.set()
            case PoolStatus():
                front.num_silent_beats = 0
            case Loaded():
                front.is_loaded = True
                self._start_when_all_are_loaded()
            case _:
                self._backend.ranks.send(message)

    def _start_when_all_are_loaded(self) -> None:
        """Or the first clients would all connect to one."""
        if all(front.is_loaded for front in self._fronts):
            self.beat()
            for front in self._fronts:
                front.line.send(self._backend.ready)

    def _start(self, front: Front, job: int, work: Coroutine[None, None, None]) -> None:
        front.jobs[job] = asyncio.create_task(work)
        front.jobs[job].add_done_callback(lambda _: front.jobs.pop(job))

    async def _encode(self, front: Front, order: Encode, source: asyncio.Future[bytes]) -> None:
        try:
            work = Work(order.unit, await asyncio.shield(source), order.part)
            answer = await self._backend.pool.encode(work, order.request_id)
        except (MediaError, Unavailable) as error:
            front.line.send(Failure(order.job, str(error), bad_media=isinstance(error, MediaError)))
        except Exception as error:
            log.exception("%s: encoding failed", order.request_id)
            front.line.send(Failure(order.job, f"Encoding raised {type(error).__name__}.", bad_media=False))
        else:
            front.line.send(Result(order.job, answer.origin, answer.data))

    async def _scrape(self, asker: Front, job: int) -> None:
        number = next(self._scrapes)
        for front in self._fronts:
            front.line.send(Scrape(number))
        with suppress(TimeoutError):
            async with asyncio.timeout(_SCRAPE_SECONDS):
                while any(front.last_scrape < number and not front.has_gone for front in self._fronts):
                    self._scraped.clear()
                    await self._scraped.wait()
        families = exposition.collect(self._backend.registry)
        for front in self._fronts:
            families += front.metrics
        asker.line.send(Scraped(job, exposition.merge(families)))
