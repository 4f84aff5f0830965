"""Base class of a caller's connected workers: the jobs that one owes, each of which ends exactly once."""

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from protocol.fleet import Worker
from protocol.framing import ProtocolError
from protocol.link import Link, Lost
from protocol.messages import Cancel, Failure, Message, Need, Piece, Prefilled, Result, Source
from protocol.units import MediaError

Reply = Result | Piece | Prefilled


@dataclass(kw_only=True)
class Call:
    """A job, as its caller sees it."""

    kind: str  # of work
    cost: int
    future: asyncio.Future[Any] = field(default_factory=asyncio.Future)


C = TypeVar("C", bound=Call)


class RemoteWorker(Worker, Generic[C]):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._calls: dict[int, C] = {}
        self._numbers = itertools.count()

    def handle(self, message: Message, payload: memoryview | None) -> None:
        if isinstance(message, Need):
            if (source := self._find_source(message.source)) is not None:
                self.link.send(Source(message.source), source)
            return
        if not isinstance(message, Reply | Failure):
            raise ProtocolError(f"a worker does not send {type(message).__name__}")
        call = self._calls.get(message.job)
        if call is None or call.future.done():
            return  # late: the job was cancelled, or has gone elsewhere
        if not isinstance(message, Failure):
            self._on_reply(call, message, payload)
        elif message.bad_media:
            call.future.set_exception(MediaError(message.reason))
        else:
            call.future.set_exception(Lost(message.reason))

    def abandon(self, reason: str) -> None:
        for number, call in self._calls.items():
            if not call.future.done():
                self._withdraw(number, Lost(reason))

    @abstractmethod
    def _find_source(self, name: bytes) -> bytes | None:
        """None once the jobs that use it have ended."""

    @abstractmethod
    def _on_reply(self, call: C, reply: Reply, payload: memoryview | None) -> None: ...

    @property
    def _has_job_credit(self) -> bool:
        return len(self._calls) < self.link.credit.num_jobs

    @contextmanager
    def _calling(self, call: C) -> Iterator[int]:
        """Gives the job its number. The block sends it and awaits its future."""
        number = next(self._numbers)
        self._calls[number] = call
        self.owed[call.kind] += call.cost
        try:
            yield number
        finally:
            if call.future.cancelled():  # before the credit returns, so that the worker frees its side first
                self.link.send(Cancel(number))
            del self._calls[number]
            self.owed[call.kind] -= call.cost

    def _withdraw(self, number: int, error: Exception) -> None:
        self.link.send(Cancel(number))
        self._calls[number].future.set_exception(error)
