"""An `Encoder` behind a socket. This thread only moves messages; the encoder's own threads do the work."""

import asyncio
import gc
import logging
import time
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from encoder_service.server.metrics import Metrics
from encoder_service.server.options import ServerOptions
from encoder_service.server.progress import Progress
from encoder_service.server.session import CREDIT, Session
from protocol.link import BEAT_SECONDS
from protocol.listener import Send
from protocol.messages import Status
from protocol.options import LinkOptions
from protocol.server import WorkerServer
from protocol.units import Encoded, Unit

if TYPE_CHECKING:  # it imports torch
    from encoder_service.encoder import Encoder

logger = logging.getLogger(__name__)

MAX_STALLED_SECONDS = 60.0  # then it exits: Compose restarts only a process that does


def serve(encoder: "Encoder", options: ServerOptions, link: LinkOptions) -> None:
    """Blocks until SIGINT, or until SIGTERM and the end of the accepted work. The caller closes the encoder."""
    gc.freeze()  # a full collection of torch's objects would stop every thread for a tenth of a second
    server = Server(encoder, options, link)
    asyncio.run(server.run())
    if server.fault:
        raise SystemExit(f"{server.fault} Exiting, so that the encoder can be restarted.")


class Server(WorkerServer[Session]):
    def __init__(self, encoder: "Encoder", options: ServerOptions, link: LinkOptions) -> None:
        self.encoder = encoder
        metrics = Metrics(encoder)
        self.metrics = metrics
        super().__init__(
            options, link, stage="encoder", fingerprint=encoder.fingerprint, credit=CREDIT, registry=metrics.registry
        )
        self._progress = Progress()
        self._running: dict[asyncio.Future[Encoded], Unit] = {}
        self._unwanted: list[asyncio.Future[Encoded]] = []
        self._working_since = 0.0  # the last result, or the end of the last idle spell
        self._cpu_seconds = _work_cpu_seconds()  # at the last beat
        self._stalled_seconds = 0.0
        metrics.callers.set_function(lambda: len(self.sessions))
        metrics.queued_units.set_function(lambda: sum(len(session.jobs) for session in self.sessions))
        metrics.source_bytes.set_function(lambda: sum(session.sources.num_bytes for session in self.sessions))

    @property
    def fault(self) -> str | None:
        """Why only a new process can encode."""
        if self._stalled_seconds >= MAX_STALLED_SECONDS:
            return f"The encoder has been stalled for {MAX_STALLED_SECONDS:g} s."
        return self.encoder.fault

    def status(self, session: Session) -> Status:
        return Status(
            self.state(),
            backlog=self._progress.backlog(self._costs() - session.costs),
            pace=self._progress.advertised_pace(),
            cache_bytes=self.encoder.cache.max_bytes,
        )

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
        unit = self._running.pop(future)
        now = time.monotonic()
        if future.cancelled() or future.exception() or future.result().cached:
            self._progress.stalled &= bool(self._running)
            return
        self._progress.finished(unit, now - self._working_since)
        self._working_since = now
        self.metrics.unit_seconds.labels(unit.tower).observe(now - submitted)
        while self._unwanted:
            self._unwanted.pop().cancel()

    def _open_session(self, send: Send) -> Session:
        return Session(self, send)

    def _is_stalled(self) -> bool:
        return self._progress.stalled or self.fault is not None

    def _before_beat(self) -> None:
        cpu_seconds = _work_cpu_seconds()
        self._progress.beat(BEAT_SECONDS, cpu_seconds - self._cpu_seconds, self._running.values())
        self._cpu_seconds = cpu_seconds
        if self._progress.stalled and not self._stalled_seconds:
            logger.error("No unit is finishing. Callers are sent elsewhere until one does.")
        self._stalled_seconds = self._stalled_seconds + BEAT_SECONDS if self._progress.stalled else 0.0
        backlog = self._progress.backlog(self._costs())
        self.metrics.queued_seconds.set(backlog)
        for session in self.sessions:
            session.expire(BEAT_SECONDS, backlog)
        if self.fault:
            self.stop(seconds=0.0)

    def _costs(self) -> Counter[str]:
        return sum((session.costs for session in self.sessions), Counter())


def _work_cpu_seconds() -> float:
    return time.process_time() - time.thread_time()
