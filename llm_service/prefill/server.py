"""`epd prefill`: an engine that computes prompts for language services, and streams them the cache."""

import asyncio
import itertools
import logging
import signal
import time
from contextlib import ExitStack
from functools import partial

from encoder_service.server.metrics import serve_http
from llm_service.front.prefill.pool import STAGE, with_cache
from llm_service.front.prefill.remote import KIND
from llm_service.front.tally import Tally
from llm_service.prefill.options import WorkerOptions
from llm_service.prefill.session import CREDIT, Session
from llm_service.stage import Stage
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS
from protocol.listener import Listener
from protocol.messages import State, Status
from protocol.options import LinkOptions

logger = logging.getLogger(__name__)

_KEPT = 0.9  # of the pace's history, at each prompt


class Server:
    def __init__(self, stage: Stage, options: WorkerOptions, link: LinkOptions) -> None:
        self.service, self._options, self.numbers = stage.service, options, itertools.count()
        self._seconds = self._num_tokens = self._finished_at = 0.0
        self._stop_at: float | None = None
        fingerprint = with_cache(stage.service.processor.fingerprint, stage.ready)
        self._listener = Listener(options.bind, SharedKey(link), STAGE, fingerprint, CREDIT, partial(Session, self))

    async def run(self) -> None:
        loop, address = asyncio.get_running_loop(), self._listener.address
        loop.add_signal_handler(signal.SIGTERM, self.stop, self._options.drain_timeout)
        loop.add_signal_handler(signal.SIGINT, self.stop, 0.0)
        with ExitStack() as stack:
            stack.callback(self._listener.close)
            if self._options.metrics_port is not None:
                host = address.host if address.port else "127.0.0.1"
                stack.enter_context(serve_http(host, self._options.metrics_port, self.service.registry, self.state))
            logger.info("The prefill worker is listening on %s", address)
            async with asyncio.TaskGroup() as tasks:
                listening = tasks.create_task(self._listener.run())
                # Each caller hangs up on a draining worker once it has its pages.
                while self._stop_at is None or (self._listener.sessions and time.monotonic() < self._stop_at):
                    await asyncio.sleep(BEAT_SECONDS)
                    self._listener.beat()
                listening.cancel()

    def stop(self, seconds: float) -> None:
        self._stop_at = min(self._stop_at or float("inf"), time.monotonic() + seconds)
        self._listener.beat()

    def state(self) -> State:
        if self.service.why_not_ready():
            return "stalled"
        return "ready" if self._stop_at is None else "draining"

    def status(self, session: Session) -> Status:
        if not self._num_tokens:
            return Status(self.state())
        pace = self._seconds / self._num_tokens
        others = sum(other.num_tokens for other in self._listener.sessions.values() if other is not session)
        return Status(self.state(), others * pace, {KIND: pace})

    def measure(self, num_tokens: int, tally: Tally) -> None:
        """Prompts that ran together share their time."""
        seconds = min(tally.timings_ms["prefill"] / 1000, time.monotonic() - self._finished_at)
        self._seconds, self._num_tokens = self._seconds * _KEPT + seconds, self._num_tokens * _KEPT + num_tokens
        self._finished_at = time.monotonic()


async def serve(options: WorkerOptions, link: LinkOptions, stage: Stage) -> int:
    server = Server(stage, options, link)
    return await stage.supervise(server.run(), partial(server.stop, options.drain_timeout))
