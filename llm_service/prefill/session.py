"""One language service's prompts on a prefill worker."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from llm_service.front.service import Export
from llm_service.front.tally import Tally
from processors.layout import Prompt, Work
from protocol.errors import Overloaded, RequestError, Unavailable
from protocol.framing import ProtocolError, verified
from protocol.generation import Sampling
from protocol.listener import Send
from protocol.messages import (
    Cancel,
    Credit,
    Failure,
    Message,
    Need,
    Piece,
    Prefill,
    Prefilled,
    PrefillOrder,
    Source,
    Taken,
)

if TYPE_CHECKING:
    from llm_service.prefill.server import Server

logger = logging.getLogger(__name__)

CREDIT = Credit(num_jobs=1024, num_bytes=0)  # media is sent only when asked for


@dataclass
class _Job:
    name: str  # in this worker's engine, where callers' request ids may repeat
    order: PrefillOrder
    task: asyncio.Task[None] = field(init=False)
    sources: dict[bytes, asyncio.Future[memoryview]] = field(default_factory=dict)


class Session:
    def __init__(self, server: "Server", send: Send) -> None:
        self._server, self._service, self._send = server, server.service, send
        self._jobs: dict[int, _Job] = {}

    @property
    def num_tokens(self) -> int:
        return sum(len(job.order.token_ids) for job in self._jobs.values())

    def handle(self, message: Message, payload: memoryview | None) -> None:
        match message:
            case Prefill(job=number) if payload is not None:
                if number in self._jobs or len(self._jobs) >= CREDIT.num_jobs:
                    raise ProtocolError(f"job {number} came twice, or beyond the caller's credit")
                name = f"{message.request_id}/{next(self._server.numbers)}"
                job = self._jobs[number] = _Job(name, _read_order(payload, self._service.vocab_size))
                job.task = asyncio.create_task(self._run(number, job))
                job.task.add_done_callback(lambda _: self._jobs.pop(number, None))
            case Source(source=source) if payload is not None:
                for job in self._jobs.values():
                    if (future := job.sources.get(source)) and not future.done():
                        future.set_result(payload)
            case Taken(job=number):
                if number in self._jobs:
                    self._service.delivered(self._jobs[number].name, message.num_pages)
            case Cancel(job=number):
                if number in self._jobs:
                    self._jobs.pop(number).task.cancel()
            case _:
                raise ProtocolError(f"a prefill worker does not take this {type(message).__name__}")

    def beat(self) -> None:
        self._send(self._server.status(self), None)

    def close(self) -> None:
        for job in self._jobs.values():
            job.task.cancel()

    async def _run(self, number: int, job: _Job) -> None:
        order, tally = job.order, Tally()
        prompt = Prompt(order.token_ids, order.spans, {unit.key: Work(unit, b"", part) for unit, part in order.units})
        export = Export(order.first_page, partial(self._load, job, {}))
        outputs = self._service.generate(job.name, prompt, Sampling(0), tally, order.cache_salt, export)
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if output.pages:
                        self._send(Piece(number, output.pages.run), output.pages.data)
                    if output.progress:
                        self._server.measure(len(order.token_ids) - output.progress.num_cached_tokens, tally)
        except (RequestError, Overloaded, Unavailable) as error:
            logger.info("%s: %s", job.name, error)
            is_media = isinstance(error, RequestError) and error.param is not None
            self._send(Failure(number, str(error), bad_media=is_media), None)
        except Exception as error:
            logger.exception("%s: the prefill failed", job.name)
            self._send(Failure(number, f"the prefill raised {type(error).__name__}", bad_media=False), None)
        else:
            origins = [tally.origins[unit.key] for unit, _ in order.units]
            self._send(Prefilled(number, origins, tally.timings_ms["encode_wait"] / 1000), None)

    async def _load(self, job: _Job, checks: dict[bytes, asyncio.Future[bytes | None]], work: Work) -> Work:
        """Asks the caller for a unit's source, once for all the units that share it."""
        name, loop = work.unit.source, asyncio.get_running_loop()
        if name not in job.sources:
            job.sources[name] = loop.create_future()
            self._send(Need(name), None)
        payload = await job.sources[name]
        if name not in checks:
            checks[name] = loop.run_in_executor(None, verified, name, payload)
        if (data := await checks[name]) is None:
            raise Unavailable("a source does not hash to its name")
        return Work(work.unit, data, work.part)


def _read_order(payload: memoryview, vocab_size: int) -> PrefillOrder:
    """Anything out of range would reach the model as an index."""
    try:
        order = msgspec.msgpack.decode(payload, type=PrefillOrder)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"a prompt is malformed: {str(error)[:200]}") from None
    num_rows, end = {unit.key: unit.num_rows for unit, _ in order.units}, 0
    for span in order.spans:
        fits = 0 <= span.offset < span.offset + span.count <= span.num_rows == num_rows.get(span.key)
        if span.start < end or not fits:
            raise ProtocolError("a prompt's spans overlap, or do not match its units")
        end = span.start + span.count
    if not order.first_page < len(order.token_ids) >= end or max(order.token_ids) >= vocab_size:
        raise ProtocolError("a prompt's tokens, spans or pages are out of range")
    return order
