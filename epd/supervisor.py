"""Starts the stages of `epd serve`, restarts those that die or freeze, and stops them in order."""

import logging
import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from epd.child import Child
from epd.endpoint import Endpoint
from protocol.errors import SetupError
from protocol.neighbours import name_neighbours

logger = logging.getLogger(__name__)

READY = "Ready: send requests to"

_KILLED = "The system does that when memory runs out: try --encoders 0, --dtype bfloat16 or a smaller model."
_POLL_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 30.0
_MAX_SILENT_POLLS = 300  # counted, not timed: a pause of the whole machine must not condemn a stage


@dataclass
class Stage:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    socket: Path | None = None  # where a worker listens
    needs: tuple[Path, ...] = ()  # sockets that must be open before its first start sizes the KV cache
    child: Child | None = None
    started_at: float = 0.0
    restart_at: float = 0.0
    backoff: float = 0.0
    num_silent_polls: int = 0

    def start(self) -> None:
        if self.socket:
            _restore_folder(self.socket.parent)
        neighbours = () if self.started_at else self.needs  # a restart must not wait for a worker that keeps failing
        self.child = Child(self.arguments, self.environment | name_neighbours(neighbours))
        self.started_at = time.monotonic()
        self.num_silent_polls = 0
        logger.info("Started %s (pid %d)", self.name, self.child.pid)

    def ending(self) -> str | None:
        return self.child.ending() if self.child else None

    def is_frozen(self) -> bool:
        """Call once a poll. A stage that finds its own work stuck exits; one that is stopped whole falls silent."""
        if self.child is None:
            return False
        self.num_silent_polls = 0 if self.child.has_beaten() else self.num_silent_polls + 1
        return self.child.status == os.EX_TEMPFAIL or self.num_silent_polls > _MAX_SILENT_POLLS

    def restart(self, reason: str) -> None:
        """At once if it had run for a while, and ever later while it keeps failing."""
        now = time.monotonic()
        if self.child:
            self.child.kill()
        if now - self.started_at > 2 * _MAX_BACKOFF_SECONDS:
            self.backoff = 0.0
        logger.warning("%s %s; restarting it in %.0f s", self.name.capitalize(), reason, self.backoff)
        self.child = None
        self.restart_at = now + self.backoff
        self.backoff = min(2 * self.backoff or 1.0, _MAX_BACKOFF_SECONDS)


def _restore_folder(folder: Path) -> None:
    """Systems clean their temporary folder. The sockets have no key, so the new folder must be ours alone too."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot create {folder}: {error.strerror}. Set TMPDIR to a writable folder.") from None
    if folder.lstat().st_uid != os.geteuid():
        raise SetupError(f"{folder} was removed, and now belongs to another user. Set TMPDIR to a folder of your own.")


class Supervisor:
    def __init__(
        self, llm: Stage, encoders: list[Stage], prefillers: list[Stage], endpoint: Endpoint, grace_seconds: float
    ) -> None:
        self._llm = llm
        self._encoders = encoders
        self._prefillers = prefillers
        self._endpoint = endpoint
        self._grace_seconds = grace_seconds
        self._num_signals = 0

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
                signal.signal(number, self._count_signal)
        try:
            self._start()
            while not self._num_signals:
                if not self.poll():
                    return 1
                time.sleep(_POLL_SECONDS)
            return 0
        finally:
            # In this order, the requests that are draining still have their encoders.
            self._stop([self._llm])
            self._stop(self._prefillers)
            self._stop(self._encoders)

    def poll(self) -> bool:
        """Restarts what needs it. False once the language service has ended for any reason but a freeze."""
        workers = [*self._encoders, *self._prefillers]
        if self._llm.is_frozen():
            self._llm.restart("is frozen")
        elif ending := self._llm.ending():
            logger.error("The language service %s; stopping", ending)
            return False
        for worker in workers:
            if worker.is_frozen():
                worker.restart("is frozen")
            elif ending := worker.ending():
                worker.restart(ending)
            elif worker.socket and not worker.socket.exists():
                _restore_folder(worker.socket.parent)  # the worker then binds again by itself
        for stage in (*workers, self._llm):
            if stage.child is None and time.monotonic() >= stage.restart_at:
                stage.start()
        return True

    def _count_signal(self, *_: object) -> None:
        self._num_signals += 1

    def _start(self) -> None:
        last_reason = ""
        while not self._num_signals:
            for stage in (*self._encoders, *self._prefillers, self._llm):
                if stage.child is None:
                    stage.start()
                if ending := stage.ending():
                    advice = _KILLED if ending.endswith(f"signal {signal.SIGKILL:d}") else "See its log above."
                    raise SetupError(f"{stage.name.capitalize()} {ending} while starting. {advice}")
            reason = self._endpoint.why_not_ready(encoders=len(self._encoders), prefillers=len(self._prefillers))
            if reason is None:
                print(READY, self._endpoint, flush=True)
                return
            if reason and reason != last_reason:
                logger.info("Not ready yet: %s", reason)
                last_reason = reason
            time.sleep(2 * _POLL_SECONDS)

    def _stop(self, stages: Iterable[Stage]) -> None:
        """Asks first. The end of the grace period, or a second Ctrl-C, kills."""
        children = [stage.child for stage in stages if stage.child]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + self._grace_seconds
        while not all(child.ending() for child in children) and self._num_signals < 2 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for child in children:
            child.kill()
