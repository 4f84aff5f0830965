"""The bounded queue. A request stands in it from the first byte of its body to the last of its answer."""

import asyncio
import mmap
import os
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

from protocol.errors import Expired, Overloaded, SetupError, Unavailable


class Held(NamedTuple):
    num_requests: int = 0
    num_bytes: int = 0


class Ledger:
    """What each of several fronts holds, in memory that all map. Each writes only its own row, so there is no lock.

    Two that admit in the same microsecond may both take the last place.
    """

    def __init__(self, descriptor: int, place: int) -> None:
        counts = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._requests = counts[0::2]
        self._bytes = counts[1::2]
        self._place = place

    @staticmethod
    def new_file(num_fronts: int) -> IO[bytes]:
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise SetupError(f"The fronts need a temporary file ({error}). Set TMPDIR to a writable folder.") from None
        os.write(file.fileno(), bytes(num_fronts * len(Held._fields) * 8))
        return file

    def publish(self, held: Held) -> None:
        self._requests[self._place] = held.num_requests
        self._bytes[self._place] = held.num_bytes

    def total(self) -> Held:
        return Held(sum(self._requests), sum(self._bytes))


@dataclass(slots=True)
class _Ticket:
    timer: asyncio.Timeout
    ending: Exception  # raised when the timer fires
    num_bytes: int = 0


class Admission:
    def __init__(self, max_requests: int, max_bytes: int, seconds: float) -> None:
        self.max_requests = max_requests
        self._max_bytes = max_bytes
        self._seconds = seconds
        self._tickets: dict[str, _Ticket] = {}
        self._lock = threading.Lock()  # media is also read on threads
        self.num_bytes = 0
        self.ledger: Ledger | None = None  # with it, the limits are on the sum over all fronts

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._tickets

    @property
    def num_requests(self) -> int:
        return len(self._tickets)

    @asynccontextmanager
    async def admit(self, request_id: str, declared_bytes: int = 0) -> AsyncIterator[None]:
        """At the deadline the block is cancelled, which stops the request's work in every stage, and `Expired` comes.

        Declared bytes must fit now, but count only as they arrive: a client cannot take room by announcing a size.
        """
        if (num_requests := self._total().num_requests) >= self.max_requests:
            raise Overloaded(f"{num_requests} requests are in progress, which is this server's limit.")
        self._check(0, declared_bytes)
        expired = Expired(f"The request did not end within {self._seconds:g} seconds (--request-timeout).")
        ticket = _Ticket(asyncio.timeout(self._seconds), expired)
        with self._lock:
            self._tickets[request_id] = ticket
            self._publish()
        try:
            async with ticket.timer:
                yield
        except TimeoutError:
            if not ticket.timer.expired():
                raise
            raise ticket.ending from None
        finally:
            with self._lock:
                self.num_bytes -= self._tickets.pop(request_id).num_bytes
                self._publish()

    def add(self, request_id: str, num_bytes: int) -> None:
        """Counts bytes that have been read. Raises `Overloaded`."""
        with self._lock:
            if ticket := self._tickets.get(request_id):
                self._resize(ticket, ticket.num_bytes + num_bytes)

    def settle(self, request_id: str, num_bytes: int) -> None:
        """Counts the sources of a planned prompt in place of the body and files that they came from."""
        with self._lock:
            if ticket := self._tickets.get(request_id):
                self._resize(ticket, num_bytes)

    def end_all(self, reason: str) -> None:
        for ticket in self._tickets.values():
            if not ticket.timer.expired():
                ticket.ending = Unavailable(reason)
                ticket.timer.reschedule(0)

    def _resize(self, ticket: _Ticket, num_bytes: int) -> None:
        self._check(ticket.num_bytes, num_bytes)
        self.num_bytes += num_bytes - ticket.num_bytes
        ticket.num_bytes = num_bytes
        self._publish()

    def _publish(self) -> None:
        if self.ledger:
            self.ledger.publish(Held(self.num_requests, self.num_bytes))

    def _total(self) -> Held:
        return self.ledger.total() if self.ledger else Held(self.num_requests, self.num_bytes)

    def _check(self, held: int, wanted: int) -> None:
        """A request that is alone always fits, or it could be told to try again for ever."""
        others = self._total().num_bytes - held
        if others and wanted > held and others + wanted > self._max_bytes:
            raise Overloaded("The requests in progress hold as many bytes as this server allows.")
