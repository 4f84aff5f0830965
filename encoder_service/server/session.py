"""One language service's jobs on an encoder, and the sources that they share."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from protocol.framing import Payload, ProtocolError, verified
from protocol.listener import Send
from protocol.messages import Cancel, Credit, Encode, Failure, Message, Need, Result, Source
from protocol.units import Encoded, MediaError

if TYPE_CHECKING:
    from encoder_service.server.worker import Server

logger = logging.getLogger(__name__)

CREDIT = Credit(num_jobs=1024, num_bytes=256 << 20)
MIN_DEADLINE = 300.0  # seconds; for one unit that hangs while others finish
MAX_BYTES_ON_LOOP = 1 << 20  # a larger source is hashed on a thread, so that control messages do not wait for it
MISNAMED = "a source does not hash to its name"


@dataclass(slots=True)
class Job:
    order: Encode
    future: asyncio.Future[Encoded] | None = None  # None until its source has come
    age: float = 0.0
    deadline: float = MIN_DEADLINE


@dataclass(slots=True)
class HeldSource:
    num_bytes: int
    has_come: bool = False
    data: bytes | None = None  # None until it has come and has been checked
    jobs: set[int] = field(default_factory=set)


class Session:
    def __init__(self, server: "Server", send: Send) -> None:
        self.jobs: dict[int, Job] = {}
        self.costs: Counter[str] = Counter()  # of the jobs, by tower
        self._server, self._send, self._metrics = server, send, server.metrics
        self._sources: dict[bytes, HeldSource] = {}
        self._num_bytes = 0

    def handle(self, message: Message, payload: memoryview | None) -> None:
        match message:
            case Encode():
                self._accept(message, payload)
            case Source(source=name) if payload is not None:
                self._supply(name, payload)
            case Cancel(job=number):
                self._end(number, "cancelled")
            case _:
                raise ProtocolError(f"an encoder does not take this {type(message).__name__}")

    def beat(self) -> None:
        self._send(self._server.status(self), None)

    def expire(self, seconds: float, backlog: float) -> None:
        for number, job in list(self.jobs.items()):
            job.age += seconds
            job.deadline = max(job.deadline, MIN_DEADLINE + 4 * backlog)
            if job.age > job.deadline:
                logger.warning("%s: a unit had no result after %.0f s", job.order.request_id, job.age)
                self._end(number, "expired", Failure(number, "the unit passed its deadline", bad_media=False))

    def close(self) -> None:
        for number in list(self.jobs):
            self._end(number, "cancelled")

    def _accept(self, order: Encode, payload: memoryview | None) -> None:
        unit, is_new = order.unit, order.unit.source not in self._sources
        if order.job in self.jobs:
            raise ProtocolError(f"job {order.job} came twice")
        if len(self.jobs) >= CREDIT.num_jobs or (is_new and self._num_bytes >= CREDIT.num_bytes):
            raise ProtocolError("the caller went beyond its credit")
        if (hit := self._server.encoder.lookup(unit.key)) is not None:
            self._metrics.units.labels("cached").inc()
            self._send(Result(order.job, cached=True), hit.data)
            return
        if is_new:
            self._sources[unit.source] = HeldSource(order.num_source_bytes)
            self._num_bytes += order.num_source_bytes
            self._metrics.source_bytes.inc(order.num_source_bytes)
        source = self._sources[unit.source]
        source.jobs.add(order.job)
        self.jobs[order.job] = Job(order)
        self.costs[unit.tower] += unit.cost
        self._metrics.queued_units.inc()
        if source.data is not None:
            self._submit(order.job, source.data)
        elif payload is not None:
            self._supply(unit.source, payload)
        elif is_new:
            self._send(Need(unit.source), None)

    def _supply(self, name: bytes, payload: memoryview) -> None:
        source = self._sources.get(name)
        if source is None or source.has_come:
            return  # its jobs were cancelled meanwhile
        if len(payload) != source.num_bytes:
            raise ProtocolError(f"a source has {len(payload)} bytes, and was announced with {source.num_bytes}")
        source.has_come = True
        if len(payload) <= MAX_BYTES_ON_LOOP:
            self._release_jobs(source, verified(name, payload))
        else:
            checking = asyncio.get_running_loop().run_in_executor(None, verified, name, payload)
            checking.add_done_callback(lambda done: self._release_jobs(source, done.result()))

    def _release_jobs(self, source: HeldSource, data: bytes | None) -> None:
        source.data = data
        for number in sorted(source.jobs):
            if data is not None:
                self._submit(number, data)
            else:
                logger.warning("%s: %s", self.jobs[number].order.request_id, MISNAMED)
                self._end(number, "failed", Failure(number, MISNAMED, bad_media=False))

    def _submit(self, number: int, source: bytes) -> None:
        job = self.jobs[number]
        job.future = self._server.submit(job.order.unit, source, job.order.request_id)
        job.future.add_done_callback(partial(self._reply, number))

    def _reply(self, number: int, future: asyncio.Future[Encoded]) -> None:
        if number not in self.jobs:
            return
        request_id = self.jobs[number].order.request_id
        if future.cancelled():
            self._end(number, "failed", Failure(number, "the encoder gave the unit up", bad_media=False))
        elif (error := future.exception()) is None:
            encoded = future.result()
            self._end(number, "cached" if encoded.cached else "encoded", Result(number, encoded.cached), encoded.data)
        elif isinstance(error, MediaError):
            logger.info("%s: bad media: %s", request_id, error)
            self._end(number, "bad_media", Failure(number, str(error), bad_media=True))
        else:
            logger.error("%s: encoding failed", request_id, exc_info=error)
            self._end(number, "failed", Failure(number, f"encoding raised {type(error).__name__}", bad_media=False))

    def _end(self, number: int, outcome: str, reply: Message | None = None, payload: Payload | None = None) -> None:
        """The one way out for a job. A `Cancel` that crossed the reply finds none."""
        if (job := self.jobs.pop(number, None)) is None:
            return
        if reply is not None:
            self._send(reply, payload)
        if job.future is not None:
            self._server.release(job.future)
        unit = job.order.unit
        source = self._sources[unit.source]
        source.jobs.remove(number)
        if not source.jobs:
            del self._sources[unit.source]
            self._num_bytes -= source.num_bytes
            self._metrics.source_bytes.dec(source.num_bytes)
        self.costs[unit.tower] -= unit.cost
        self._metrics.queued_units.dec()
        self._metrics.units.labels(outcome).inc()
