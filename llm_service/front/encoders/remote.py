"""One connected encoder: the jobs that it owes us, the sources that they share, and our credit with it."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable

from processors.layout import Work
from protocol.fleet import Worker
from protocol.framing import ProtocolError
from protocol.link import Link, Lost
from protocol.messages import Cancel, Encode, Failure, Message, Need, Result, Source
from protocol.units import Encoded, MediaError, Unit

INLINE_BYTES = 1 << 20  # a smaller source costs less to send in vain than a round trip does


class Recalled(Exception):
    """A queued unit was taken back, because another encoder would finish it much sooner."""


class RemoteEncoder(Worker):
    def __init__(self, link: Link, check: Callable[[Unit, memoryview], None]) -> None:
        super().__init__(link)
        self._check = check
        self._numbers = itertools.count()
        self._jobs: dict[int, tuple[Unit, asyncio.Future[Encoded]]] = {}
        self._sources: dict[bytes, bytes] = {}
        self._num_users: Counter[bytes] = Counter()  # jobs, by source
        self._num_bytes = 0

    def has_credit(self, unit: Unit) -> bool:
        """A source may overshoot the byte credit, so that one of any size gets its turn."""
        credit = self.link.credit
        return len(self._jobs) < credit.num_jobs and (
            unit.source in self._sources or self._num_bytes < credit.num_bytes
        )

    def price(self, work: Work) -> float:
        """Seconds until the unit would be back. An unmeasured tower counts as instant, so that it gets measured."""
        unit, link = work.unit, self.link
        if unit.key in self.held:
            return link.round_trip
        num_trips = 1 if unit.source in self._sources or len(work.source) <= INLINE_BYTES else 2
        costs = [*self.owed.items(), (unit.tower, unit.cost)]
        seconds = sum(cost * link.status.pace.get(tower, 0.0) for tower, cost in costs)
        return num_trips * link.round_trip + link.status.backlog + seconds

    async def encode(self, work: Work, request_id: str) -> Encoded:
        """Raises `MediaError`, `Lost` or `Recalled`."""
        unit, number, future = work.unit, next(self._numbers), asyncio.Future[Encoded]()
        is_new = unit.source not in self._sources
        if is_new:
            self._sources[unit.source] = work.source
            self._num_bytes += len(work.source)
        self._num_users[unit.source] += 1
        self._jobs[number] = unit, future
        self.owed[unit.tower] += max(unit.cost, 1)
        try:
            inline = work.source if is_new and len(work.source) <= INLINE_BYTES else None
            self.link.send(Encode(number, unit, len(work.source), request_id[:256]), inline)
            return await future
        finally:
            if future.cancelled():  # before the credit returns, so that the encoder frees its side first
                self.link.send(Cancel(number))
            del self._jobs[number]
            self.owed[unit.tower] -= max(unit.cost, 1)
            self._num_users[unit.source] -= 1
            if not self._num_users[unit.source]:
                del self._num_users[unit.source]
                self._num_bytes -= len(self._sources.pop(unit.source))

    def queued(self) -> list[tuple[int, Unit]]:
        """Unanswered jobs, the newest first, without the oldest: that one is probably running."""
        return [(number, unit) for number, (unit, future) in self._jobs.items() if not future.done()][:0:-1]

    def recall(self, number: int) -> None:
        unit, future = self._jobs[number]
        self.held_bytes -= self.held.pop(unit.key, 0)  # its cache did not have it after all
        self.link.send(Cancel(number))
        future.set_exception(Recalled())

    def handle(self, message: Message, payload: memoryview | None) -> None:
        if isinstance(message, Need):
            if message.source in self._sources:
                self.link.send(Source(message.source), self._sources[message.source])
            return
        if not isinstance(message, Result | Failure):
            raise ProtocolError(f"an encoder does not send {type(message).__name__}")
        if message.job not in self._jobs or self._jobs[message.job][1].done():
            return  # late: the job was cancelled, or has gone elsewhere
        unit, future = self._jobs[message.job]
        if isinstance(message, Failure):
            future.set_exception((MediaError if message.bad_media else Lost)(message.reason))
        elif payload is None:
            raise ProtocolError("a result has no payload")
        else:
            self._check(unit, payload)
            future.set_result(Encoded(payload, message.cached))

    def abandon(self, reason: str) -> None:
        for number, (_, future) in self._jobs.items():
            if not future.done():
                self.link.send(Cancel(number))
                future.set_exception(Lost(reason))
