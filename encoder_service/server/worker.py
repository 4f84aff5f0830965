"""An `Encoder` behind a socket. This thread only moves messages; the encoder's own threads do the work."""

import asyncio
import gc
import logging
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from encoder_service.server.metrics import Metrics, serve_http
from encoder_service.server.options import ServerOptions
from encoder_service.server.progress import Progress
from encoder_service.server.session import CREDIT, Session
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS
from protocol.listener import Listener
from protocol.messages import State, Status
from protocol.options import LinkOptions
from protocol.units import Encoded, Unit

if TYPE_CHECKING:
    from encoder_service.encoder import Encoder

logger = logging.getLogger(__name__)


def serve(encoder: "Encoder", options: ServerOptions, link: LinkOptions) -> None:
    """Blocks until SIGINT, or until SIGTERM and the end of the accepted work. The caller closes the encoder."""
    gc.freeze()  # a full collection of torch's objects would stop every thread for a tenth of a second
    asyncio.run(Server(encoder, options, link).run())
    if encoder.fault:
        raise SystemExit(f"{encoder.fault} Exiting, so that the encoder can be restarted.")


class Server:
    def __init__(self, encoder: "Encoder", options: ServerOptions, link: LinkOptions) -> None:
        self.encoder = encoder
        self.metrics = Metrics(encoder)
        self._options = options
        self._progress = Progress()
        self._running: dict[asyncio.Future[Encoded], Unit] = {}
        self._unwanted: list[asyncio.Future[Encoded]] = []
        self._working_since = 0.0  # the last result, or the end of the last idle spell
        self._stop_at: float | None = None
        self._listener = Listener(
            options.bind, SharedKey(link), "encoder", encoder.fingerprint, CREDIT, partial(Session, self)
        )

    async def run(self) -> None:
        loop, address = asyncio.get_running_loop(), self._listener.address
        loop.add_signal_handler(signal.SIGTERM, self._stop, self._options.drain_timeout)
        loop.add_signal_handler(signal.SIGINT, self._stop, 0.0)
        with ExitStack() as stack:
            stack.callback(self._listener.close)
            if self._options.metrics_port is not None:
                host = address.host if address.port else "127.0.0.1"
                stack.enter_context(serve_http(host, self._options.metrics_port, self.metrics.registry, self.state))
            logger.info("The encoder is listening on %s", address)
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listener.run())
                await self._beat_until_drained()
                listening.cancel()

    def state(self) -> State:
        if self._progress.stalled or self.encoder.fault:
            return "stalled"
        return "ready" if self._stop_at is None else "draining"

    def status(self, session: Session) -> Status:
        others = self._progress.backlog(self._costs() - session.costs)
        return Status(self.state(), others, self._progress.advertised_pace(), self.encoder.cache.max_bytes)

    def submit(self, unit: Unit, source: bytes, request_id: str) -> asyncio.Future[Encoded]:
        now = time.monotonic()
        try:
            future = asyncio.wrap_future(self.encoder.submit(unit, source, request_id))
        except Exception as error:  # fails this unit alone
            future = asyncio.Future()
            future.set_exception(error)
        if not self._running:
            self._working_since = now
        self._running[future] = unit
        future.add_done_callback(partial(self._measure, now))
        return future

    def release(self, future: asyncio.Future[Encoded]) -> None:
        """A stalled encoder gets no new work, so it keeps the old: a result is the only sign of its recovery."""
        if self._progress.stalled:
            self._unwanted.append(future)
        else:
            future.cancel()

    def _measure(self, submitted: float, future: asyncio.Future[Encoded]) -> None:
        unit, now = self._running.pop(future), time.monotonic()
        if future.cancelled() or future.exception() or future.result().cached:
            self._progress.stalled &= bool(self._running)
            return
        self._progress.finished(unit, now - self._working_since)
        self._working_since = now
        self.metrics.unit_seconds.labels(unit.tower).observe(now - submitted)
        while self._unwanted:
            self._unwanted.pop().cancel()

    async def _beat_until_drained(self) -> None:
        while not self.encoder.fault:
            cpu = _work_cpu_seconds()
            await asyncio.sleep(BEAT_SECONDS)
            was_stalled = self._progress.stalled
            self._progress.beat(BEAT_SECONDS, _work_cpu_seconds() - cpu, self._running.values())
            if self._progress.stalled and not was_stalled:
                logger.error("No unit is finishing. Callers are sent elsewhere until one does.")
            backlog = self._progress.backlog(self._costs())
            sessions = self._listener.sessions.values()
            for session in sessions:
                session.expire(BEAT_SECONDS, backlog)
            self._listener.beat()
            self.metrics.queued_seconds.set(backlog)
            self.metrics.callers.set(len(sessions))
            await asyncio.sleep(0)  # lets the listener drop the callers that the beat found gone
            if self._stop_at is not None and (not sessions or time.monotonic() > self._stop_at):
                return

    def _costs(self) -> Counter[str]:
        return sum((session.costs for session in self._listener.sessions.values()), Counter())

    def _stop(self, seconds: float) -> None:
        """Each caller hangs up once it has its results. Units that cross the announcement are still served."""
        logger.info("Stopping once accepted units are done, in %g s at most", seconds)
        self._stop_at = min(self._stop_at or float("inf"), time.monotonic() + seconds)
        self._listener.beat()


def _work_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()
