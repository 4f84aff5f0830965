"""Base class of the encoder's and the prefill worker's servers: listens, sends heartbeats, and drains."""

import asyncio
import logging
import math
import signal
import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Generic

from prometheus_client import CollectorRegistry

from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS
from protocol.listener import Listener, S, Send
from protocol.messages import Credit, State
from protocol.options import BindOptions, LinkOptions
from protocol.probes import serve_http
from protocol.units import Fingerprint

logger = logging.getLogger(__name__)


class WorkerServer(ABC, Generic[S]):
    def __init__(
        self,
        options: BindOptions,
        link: LinkOptions,
        *,
        stage: str,
        fingerprint: Fingerprint,
        credit: Credit,
        registry: CollectorRegistry,
    ) -> None:
        self._options = options
        self._stage = stage
        self._registry = registry
        self._stop_at: float | None = None
        self._listener = Listener(
            options.bind,
            SharedKey(link),
            stage,
            fingerprint,
            credit,
            self._open_session,
            transport=options.transport,
            payload_port=options.payload_port,
        )

    @property
    def sessions(self) -> list[S]:
        return list(self._listener.sessions.values())  # a copy: metrics are read from another thread

    async def run(self) -> None:
        """Serves until SIGINT, or until SIGTERM and the end of the accepted work."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self.stop, self._options.drain_timeout)
        loop.add_signal_handler(signal.SIGINT, self.stop, 0.0)
        with closing(self._listener), self._probes():
            logger.info("The %s is listening on %s", self._stage, self._listener.address)
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listener.run())
                while not self._is_drained():
                    await asyncio.sleep(BEAT_SECONDS)
                    self._before_beat()
                    self._listener.beat()
                    await asyncio.sleep(0)  # lets the listener drop the callers that the beat found gone
                listening.cancel()

    def stop(self, seconds: float) -> None:
        """Each caller hangs up once it has its results. Jobs that cross the announcement are still served."""
        logger.info("Stopping once accepted work is done, in %g s at most", seconds)
        self._stop_at = min(self._stop_at or math.inf, time.monotonic() + seconds)
        self._listener.beat()

    def state(self) -> State:
        if self._is_stalled():
            return "stalled"
        return "ready" if self._stop_at is None else "draining"

    @abstractmethod
    def _open_session(self, send: Send) -> S: ...

    @abstractmethod
    def _is_stalled(self) -> bool: ...

    def _needs_restart(self) -> bool:
        return self._is_stalled()

    def _before_beat(self) -> None:
        """For what a stage checks every `BEAT_SECONDS`."""

    def _is_drained(self) -> bool:
        return self._stop_at is not None and (not self.sessions or time.monotonic() >= self._stop_at)

    def _probed_state(self) -> str:
        if self._is_stalled() and not self._needs_restart():
            return "waiting"
        return self.state()

    def _probes(self) -> AbstractContextManager[None]:
        if self._options.metrics_port is None:
            return nullcontext()
        address = self._listener.address
        host = address.host if address.port else "127.0.0.1"
        return serve_http(host, self._options.metrics_port, self._registry, self._probed_state)
