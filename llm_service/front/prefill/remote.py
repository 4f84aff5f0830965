"""One connected prefill worker: the prompts that it owes us, and the check of every page that it sends."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from processors.layout import Prompt
from protocol.errors import RequestError
from protocol.fleet import Worker
from protocol.framing import ProtocolError
from protocol.generation import PageRun, Pages
from protocol.link import Link, Lost
from protocol.messages import Cancel, Failure, Message, Need, Piece, Prefill, Prefilled, PrefillOrder, Source, Taken

KIND = "prefill"  # of work, whose cost is in tokens


@dataclass
class _Job:
    prompt: Prompt
    missing: list[PageRun]  # by pool
    deliver: Callable[[Pages], None]
    future: asyncio.Future[Prefilled] = field(default_factory=asyncio.Future)


class RemotePrefiller(Worker):
    def __init__(self, link: Link, page_bytes: tuple[int, ...]) -> None:
        super().__init__(link)
        self._page_bytes, self._numbers = page_bytes, itertools.count()
        self._jobs: dict[int, _Job] = {}

    @property
    def has_credit(self) -> bool:
        return len(self._jobs) < self.link.credit.num_jobs

    async def prefill(
        self, request_id: str, prompt: Prompt, salt: str, runs: list[PageRun], deliver: Callable[[Pages], None]
    ) -> Prefilled:
        """Returns only once every page of `runs` has been delivered. Raises `Lost`, or `RequestError` for bad media."""
        units = [(work.unit, work.part) for work in prompt.work.values()]
        order = PrefillOrder(prompt.token_ids, prompt.spans, units, salt, runs[0].first)
        number, job = next(self._numbers), _Job(prompt, list(runs), deliver)
        self._jobs[number] = job
        self.owed[KIND] += len(prompt.token_ids)
        try:
            self.link.send(Prefill(number, request_id[:256]), msgspec.msgpack.encode(order))
            return await job.future
        finally:
            if job.future.cancelled():
                self.link.send(Cancel(number))
            del self._jobs[number]
            self.owed[KIND] -= len(prompt.token_ids)

    def handle(self, message: Message, payload: memoryview | None) -> None:
        if isinstance(message, Need):
            works = (work for job in self._jobs.values() for work in job.prompt.work.values())
            if work := next((work for work in works if work.unit.source == message.source), None):
                self.link.send(Source(message.source), work.source)
            return
        if not isinstance(message, Piece | Prefilled | Failure):
            raise ProtocolError(f"a prefill worker does not send {type(message).__name__}")
        if (job := self._jobs.get(message.job)) is None or job.future.done():
            return  # late: the job was cancelled, or has gone elsewhere
        if isinstance(message, Piece):
            self._take(job, message.run, memoryview(b"") if payload is None else payload)
            self.link.send(Taken(message.job, message.run.count))
        elif isinstance(message, Failure):
            part = message.reason.partition(": ")[0]
            job.future.set_exception(RequestError(message.reason, part) if message.bad_media else Lost(message.reason))
        elif any(run.count for run in job.missing) or len(message.origins) != len(job.prompt.work):
            raise ProtocolError("it called a prefill finished before sending all of it")
        else:
            job.future.set_result(message)

    def abandon(self, reason: str) -> None:
        for number, job in self._jobs.items():
            if not job.future.done():
                self.link.send(Cancel(number))
                job.future.set_exception(Lost(reason))

    def _take(self, job: _Job, run: PageRun, data: memoryview) -> None:
        missing = job.missing[run.pool] if 0 <= run.pool < len(job.missing) else None
        if missing is None or run.first != missing.first or not 0 < run.count <= missing.count:
            raise ProtocolError("it sent pages that were not the next ones wanted")
        if len(data) != run.count * self._page_bytes[run.pool]:
            raise ProtocolError(f"{len(data)} bytes are not {run.count} pages")
        job.missing[run.pool] = PageRun(run.pool, run.first + run.count, missing.count - run.count)
        job.deliver(Pages(run, data))
