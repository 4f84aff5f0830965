"""`epd prefill`: an engine that computes prompts for language services, and streams them the cache."""

import itertools
import time
from functools import partial

from llm_service.front.prefill.pool import STAGE, with_cache
from llm_service.front.prefill.remote import KIND
from llm_service.front.tally import Tally
from llm_service.prefill.options import WorkerOptions
from llm_service.prefill.session import CREDIT, Session
from llm_service.stage import Stage
from protocol.listener import Send
from protocol.messages import Status
from protocol.options import LinkOptions
from protocol.server import WorkerServer

_KEPT = 0.9  # of the pace's history, at each prompt


class Server(WorkerServer[Session]):
    def __init__(self, stage: Stage, options: WorkerOptions, link: LinkOptions) -> None:
        self.service = stage.service
        self.numbers = itertools.count()  # of the jobs of all callers
        self._seconds = 0.0
        self._num_tokens = 0.0
        self._finished_at = 0.0
        fingerprint = with_cache(self.service.processor.fingerprint, stage.ready)
        super().__init__(
            options, link, stage=STAGE, fingerprint=fingerprint, credit=CREDIT, registry=self.service.registry
        )

    def status(self, session: Session) -> Status:
        if not self._num_tokens:
            return Status(self.state())
        pace = self._seconds / self._num_tokens
        num_queued_tokens = sum(other.num_tokens for other in self.sessions if other is not session)
        return Status(self.state(), backlog=num_queued_tokens * pace, pace={KIND: pace})

    def measure(self, num_tokens: int, tally: Tally) -> None:
        """Prompts that ran together share their time."""
        seconds = min(tally.timings_ms["prefill"] / 1000, time.monotonic() - self._finished_at)
        self._seconds = self._seconds * _KEPT + seconds
        self._num_tokens = self._num_tokens * _KEPT + num_tokens
        self._finished_at = time.monotonic()

    def _open_session(self, send: Send) -> Session:
        return Session(self, send)

    def _is_stalled(self) -> bool:
        return self.service.why_not_ready() is not None

    def _needs_restart(self) -> bool:
        return self.service.why_not_healthy() is not None


async def serve(options: WorkerOptions, link: LinkOptions, stage: Stage) -> int:
    server = Server(stage, options, link)
    return await stage.supervise(server.run(), partial(server.stop, options.drain_timeout))
