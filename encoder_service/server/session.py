"""One language service's jobs on an encoder."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from encoder_service.server.metrics import Metrics
from protocol.errors import Unavailable
from protocol.framing import ProtocolError
from protocol.listener import Send
from protocol.messages import Credit, Encode, Failure, Message, Result
from protocol.session import Ending, Host, JobSession
from protocol.units import Encoded, Unit

if TYPE_CHECKING:  # it imports torch
    from encoder_service.encoder import Encoder

logger = logging.getLogger(__name__)

CREDIT = Credit(num_jobs=1024, num_bytes=256 << 20)
MIN_DEADLINE = 300.0  # seconds; for one unit that hangs while others finish


class EncoderHost(Host, Protocol):
    encoder: "Encoder"
    metrics: Metrics

    def submit(self, unit: Unit, source: bytes, request_id: str) -> asyncio.Future[Encoded]: ...

    def release(self, future: asyncio.Future[Encoded]) -> None: ...


@dataclass(slots=True)
class Job:
    order: Encode
    future: asyncio.Future[Encoded] | None = None  # None until its source has come
    age: float = 0.0
    deadline: float = MIN_DEADLINE


class Session(JobSession[Job]):
    def __init__(self, server: EncoderHost, send: Send) -> None:
        super().__init__(server, send, CREDIT)
        self.costs: Counter[str] = Counter()  # of the jobs, by tower
        self._server = server
        self._metrics = server.metrics

    def handle(self, message: Message, payload: memoryview | None) -> None:
        if isinstance(message, Encode):
            self._accept(message, payload)
        else:
            super().handle(message, payload)

    def expire(self, seconds: float, backlog: float) -> None:
        for number, job in list(self.jobs.items()):
            job.age += seconds
            job.deadline = max(job.deadline, MIN_DEADLINE + 4 * backlog)
            if job.age > job.deadline:
                logger.warning("%s: a unit had no result after %.0f s", job.order.request_id, job.age)
                self._end(number, Ending("expired", Failure(number, "the unit passed its deadline", bad_media=False)))

    def _accept(self, order: Encode, payload: memoryview | None) -> None:
        unit = order.unit
        if (hit := self._server.encoder.lookup(unit.key)) is not None:
            self._metrics.units.labels("cached").inc()
            self._send(Result(order.job, cached=True), hit.data)
            return
        self._start(order.job, Job(order), order.request_id)
        self.costs[unit.tower] += unit.cost
        self.sources.hold(unit.source, order.job, order.num_source_bytes)
        self._check_byte_credit()
        if payload is not None:
            self.sources.supply(unit.source, payload)

    def _check_byte_credit(self) -> None:
        """One source may overshoot. It need not be our newest: the caller still counts those that we have answered."""
        excess = self.sources.num_bytes - self._credit.num_bytes
        if excess >= 0 and excess >= max(self.sources.sizes()):
            raise ProtocolError("the caller went beyond its credit of bytes")

    async def _run(self, number: int, job: Job) -> Ending:
        order = job.order
        source = await self.sources.load(order.unit.source)
        job.future = self._server.submit(order.unit, source, order.request_id)
        await asyncio.wait([job.future])  # which leaves cancelling it to `release`
        if job.future.cancelled():
            raise Unavailable("the encoder gave the unit up")
        encoded = job.future.result()
        outcome = "cached" if encoded.cached else "encoded"
        return Ending(outcome, Result(number, encoded.cached), encoded.data)

    def _on_end(self, job: Job, outcome: str) -> None:
        if job.future is not None:
            self._server.release(job.future)
        self.costs[job.order.unit.tower] -= job.order.unit.cost
        self._metrics.units.labels(outcome).inc()
