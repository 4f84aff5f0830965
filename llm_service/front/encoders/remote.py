"""One connected encoder: the jobs that it owes us, the sources that they share, and our credit with it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from processors.layout import Work
from protocol.framing import ProtocolError
from protocol.link import Link
from protocol.messages import Encode, Result
from protocol.remote import Call, RemoteWorker, Reply
from protocol.units import Encoded, Unit

INLINE_BYTES = 1 << 20  # a smaller source costs less to send in vain than a round trip does
LOCAL_INLINE_BYTES = 8 << 20  # on one host; the question would wait behind all of a long video's other units


class Recalled(Exception):
    """A queued unit was taken back, because another encoder would finish it much sooner."""


@dataclass
class _UnitCall(Call):
    unit: Unit


class RemoteEncoder(RemoteWorker[_UnitCall]):
    def __init__(self, link: Link, check: Callable[[Unit, memoryview], None]) -> None:
        super().__init__(link)
        self._check = check
        self._sources: dict[bytes, bytes] = {}
        self._num_users: Counter[bytes] = Counter()  # jobs, by source
        self._num_bytes = 0

    def has_credit(self, unit: Unit) -> bool:
        """A source may overshoot the byte credit, so that one of any size gets its turn."""
        has_room = unit.source in self._sources or self._num_bytes < self.link.credit.num_bytes
        return self._has_job_credit and has_room

    def price(self, work: Work) -> float:
        """Seconds until the unit would be back. An unmeasured tower counts as instant, so that it gets measured."""
        unit = work.unit
        link = self.link
        if unit.key in self.held:
            return link.round_trip
        num_trips = 1 if unit.source in self._sources or self._goes_inline(work) else 2
        costs = [*self.owed.items(), (unit.tower, unit.cost)]
        seconds = sum(cost * link.status.pace.get(tower, 0.0) for tower, cost in costs)
        return num_trips * link.round_trip + link.status.backlog + seconds

    async def encode(self, work: Work, request_id: str) -> Encoded:
        """Raises `MediaError`, `Lost` or `Recalled`."""
        unit = work.unit
        call = _UnitCall(unit, kind=unit.tower, cost=max(unit.cost, 1))
        inline = None
        if unit.source not in self._sources:
            self._sources[unit.source] = work.source
            self._num_bytes += len(work.source)
            if self._goes_inline(work):
                inline = work.source
        self._num_users[unit.source] += 1
        try:
            with self._calling(call) as number:
                self.link.send(Encode(number, unit, len(work.source), request_id[:256]), inline)
                return await call.future
        finally:
            self._num_users[unit.source] -= 1
            if not self._num_users[unit.source]:
                del self._num_users[unit.source]
                self._num_bytes -= len(self._sources.pop(unit.source))

    def queued(self) -> list[tuple[int, Unit]]:
        """Unanswered jobs, the newest first, without the oldest: that one is probably running."""
        unanswered = [(number, call.unit) for number, call in self._calls.items() if not call.future.done()]
        return list(reversed(unanswered[1:]))

    def recall(self, number: int) -> None:
        self.held_bytes -= self.held.pop(self._calls[number].unit.key, 0)  # its cache did not have it after all
        self._withdraw(number, Recalled())

    def _goes_inline(self, work: Work) -> bool:
        is_needed_nearby = self.link.is_local and work.unit.key not in self.held
        return len(work.source) <= (LOCAL_INLINE_BYTES if is_needed_nearby else INLINE_BYTES)

    def _find_source(self, name: bytes) -> bytes | None:
        return self._sources.get(name)

    def _on_reply(self, call: _UnitCall, reply: Reply, payload: memoryview | None) -> None:
        if not isinstance(reply, Result):
            raise ProtocolError(f"an encoder does not send {type(reply).__name__}")
        if payload is None:
            raise ProtocolError("a result has no payload")
        self._check(call.unit, payload)
        call.future.set_result(Encoded(payload, reply.cached))
