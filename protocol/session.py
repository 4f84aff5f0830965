"""Base class of a worker's sessions: one caller's jobs, each of which ends exactly once."""

import asyncio
import logging
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from protocol.errors import Overloaded, Unavailable
from protocol.framing import Payload, ProtocolError
from protocol.listener import Send
from protocol.messages import Cancel, Credit, Failure, Message, Source, Status
from protocol.sources import Sources
from protocol.units import MediaError

logger = logging.getLogger(__name__)

J = TypeVar("J")


class Host(Protocol):
    """What a session needs of its server."""

    def status(self, session: Any) -> Status: ...


@dataclass(frozen=True)
class Ending:
    outcome: str  # for metrics
    reply: Message | None = None
    payload: Payload | None = None


CANCELLED = Ending("cancelled")


class JobSession(ABC, Generic[J]):
    def __init__(self, server: Host, send: Send, credit: Credit) -> None:
        self.jobs: dict[int, J] = {}
        self.sources = Sources(send)
        self._host = server
        self._send = send
        self._credit = credit
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def handle(self, message: Message, payload: memoryview | None) -> None:
        match message:
            case Source(source=name) if payload is not None:
                self.sources.supply(name, payload)
            case Cancel(job=number):
                self._end(number, CANCELLED)
            case _:
                raise ProtocolError(f"this worker does not take this {type(message).__name__}")

    def beat(self) -> None:
        self._send(self._host.status(self), None)

    def close(self) -> None:
        for number in list(self.jobs):
            self._end(number, CANCELLED)

    @abstractmethod
    async def _run(self, number: int, job: J) -> Ending:
        """Does the job. `MediaError` blames the media, and any other error this worker."""

    def _on_end(self, job: J, outcome: str) -> None:
        """For what a stage releases or counts."""

    def _start(self, number: int, job: J, request_id: str) -> None:
        if number in self.jobs:
            raise ProtocolError(f"job {number} came twice")
        if len(self.jobs) >= self._credit.num_jobs:
            raise ProtocolError("the caller went beyond its credit of jobs")
        self.jobs[number] = job
        self._tasks[number] = asyncio.create_task(self._run_and_end(number, job, request_id))

    async def _run_and_end(self, number: int, job: J, request_id: str) -> None:
        try:
            ending = await self._run(number, job)
        except MediaError as error:
            logger.info("%s: bad media: %s", request_id, error)
            ending = Ending("bad_media", Failure(number, str(error), bad_media=True))
        except (Overloaded, Unavailable) as error:
            logger.warning("%s: %s", request_id, error)
            ending = Ending("failed", Failure(number, str(error), bad_media=False))
        except Exception as error:
            logger.exception("%s: the job failed", request_id)
            ending = Ending("failed", Failure(number, f"the job raised {type(error).__name__}", bad_media=False))
        self._end(number, ending)

    def _end(self, number: int, ending: Ending) -> None:
        """The one way out for a job. A `Cancel` that crossed the reply finds none."""
        if (job := self.jobs.pop(number, None)) is None:
            return
        if ending.reply is not None:
            self._send(ending.reply, ending.payload)
        self._tasks.pop(number).cancel()
        self.sources.release(number)
        self._on_end(job, ending.outcome)
