"""Base class of the encoder pool and the prefill pool: a job that one worker loses goes to another."""

import logging
from collections.abc import Awaitable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from prometheus_client import Counter

from llm_service.front.busy import BusyClock
from protocol.fleet import Fleet, W
from protocol.link import Lost

logger = logging.getLogger(__name__)

MAX_REMOTE_ATTEMPTS = 3

T = TypeVar("T")


class WorkerPool(Generic[W]):
    def __init__(
        self, fleet: Fleet[W], *, job_name: str, retries: Counter, fallbacks: Counter, busy_seconds: Counter
    ) -> None:
        self.fleet = fleet
        self._job_name = job_name
        self._retries = retries
        self._fallbacks = fallbacks
        self._busy_seconds = busy_seconds
        self._clocks: WeakKeyDictionary[W, BusyClock] = WeakKeyDictionary()

    async def start(self) -> None:
        await self.fleet.start()

    async def close(self) -> None:
        await self.fleet.close()

    def _untried(self, tried: list[W]) -> list[W]:
        """The workers that may get a job next, after those that lost it."""
        if len(tried) >= MAX_REMOTE_ATTEMPTS:
            return []
        return [worker for worker in self.fleet.ready() if worker not in tried]

    async def _attempt(self, worker: W, job: Awaitable[T], request_id: str, tried: list[W]) -> T | None:
        """None if the worker loses the job. It then joins `tried`."""
        if worker not in self._clocks:
            self._clocks[worker] = BusyClock(self._busy_seconds.inc)
        try:
            with self._clocks[worker].running():
                return await job
        except Lost as error:
            who = f"the {self.fleet.stage} at {worker.link.address}"
            logger.warning("%s: %s lost a %s: %s", request_id, who, self._job_name, error)
            self._retries.inc()
            tried.append(worker)
            return None
