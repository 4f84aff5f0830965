"""One generation in the front: the engine's outputs until they are read, and the tasks that get its units and pages."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass

from llm_service.front.metrics import Metrics
from llm_service.front.tally import Tally
from processors.layout import Prompt, Work
from protocol.errors import Expired, RequestError
from protocol.generation import Abort, Output, Pause, Submit, ToEngine

MAX_UNREAD_OUTPUTS = 256  # then the engine pauses the request, until all are read
MAX_UNREAD_SECONDS = 60.0  # while it is paused, with no read; then it is aborted


@dataclass(frozen=True)
class Export:
    """Makes a generation a prefill for another service: its outputs are the cache's pages from `first_page` on."""

    first_page: int
    load: Callable[[Work], Awaitable[Work]]  # adds the source, which the prompt lacks


class Generation:
    def __init__(
        self,
        submit: Submit,
        prompt: Prompt,
        tally: Tally,
        export: Export | None,
        send: Callable[[ToEngine], None],
        metrics: Metrics,
    ) -> None:
        self.submit = submit
        self.prompt = prompt  # kept whole: after a preemption, the engine may need a unit that it first skipped
        self.tally = tally
        self.export = export
        self.transfer: asyncio.Task[None] | None = None  # from a prefill worker
        self._send = send
        self._metrics = metrics
        self._events: asyncio.Queue[Output | Exception] = asyncio.Queue()
        self._last_unread: Output | None = None
        self._num_unread = 0  # of the engine's outputs
        self._tasks: set[asyncio.Task[None]] = set()
        self._expiry: asyncio.TimerHandle | None = None  # set while it is paused
        self._is_in_engine = True
        self._arrived_at = time.perf_counter() - sum(tally.timings_ms.values()) / 1000  # before fetching and planning
        self._last_token_at: float | None = None
        self._first_output_at: float | None = None
        self._num_tokens = 0

    def start(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Whatever it raises, the request must end with that rather than wait for ever."""

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.fail(error)

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(end)
        return task

    def put(self, output: Output) -> None:
        if output.error:
            return self.fail(RequestError(output.error))
        if output.finish_reason:
            self._is_in_engine = False
        if output.token_ids:
            self._time_token()
        self._enqueue(output)
        if self._num_unread >= MAX_UNREAD_OUTPUTS and self._is_in_engine and not self._expiry:
            self._send(Pause(self.submit.request_id, paused=True))
            self._set_expiry()

    def fail(self, error: Exception) -> None:
        self._last_unread = None
        self._events.put_nowait(error)

    async def read(self) -> Output:
        event = await self._events.get()
        if self._events.empty():
            self._last_unread = None
            self._num_unread = 0
        if self._expiry:
            self._note_read_while_paused(self._expiry)
        if isinstance(event, Exception):
            raise event
        if progress := event.progress:
            self._first_output_at = time.perf_counter()
            self.tally.timings_ms["queue"] += progress.queue_ms
            self.tally.timings_ms["encode_wait"] += progress.encode_wait_ms
            self.tally.timings_ms["prefill"] += progress.prefill_ms
            self._metrics.tokens.labels("prompt").inc(len(self.prompt.token_ids))
            self._metrics.tokens.labels("cached").inc(progress.num_cached_tokens)
        self._num_tokens += len(event.token_ids)
        return event

    def close(self, outcome: str) -> None:
        for task in self._tasks:
            task.cancel()
        if self._expiry:
            self._expiry.cancel()
        self._abort()
        if self._first_output_at is not None:
            self.tally.timings_ms["decode"] += (time.perf_counter() - self._first_output_at) * 1000
            self._metrics.observe(self.tally)
        self._metrics.tokens.labels("generated").inc(self._num_tokens)
        self._metrics.requests.labels(outcome).inc()

    def _enqueue(self, output: Output) -> None:
        """Tokens join those that still wait, so a front that falls behind writes fewer events, and catches up."""
        self._num_unread += 1
        last = self._last_unread
        if last is None or last.pages or output.pages or output.progress:
            self._last_unread = output
            return self._events.put_nowait(output)
        last.token_ids += output.token_ids
        if output.logprobs:
            last.logprobs = (last.logprobs or []) + output.logprobs
        last.finish_reason = output.finish_reason

    def _time_token(self) -> None:
        now = time.perf_counter()
        if self._last_token_at is None:
            self._metrics.first_token.observe(now - self._arrived_at)
        elif not self._expiry:
            self._metrics.token_gap.observe(now - self._last_token_at)
        self._last_token_at = now

    def _note_read_while_paused(self, expiry: asyncio.TimerHandle) -> None:
        expiry.cancel()
        if not self._events.empty():
            return self._set_expiry()
        self._expiry = None
        self._last_token_at = time.perf_counter()  # the pause was the reader's doing, and is no gap
        self._send(Pause(self.submit.request_id, paused=False))

    def _set_expiry(self) -> None:
        self._expiry = asyncio.get_running_loop().call_later(MAX_UNREAD_SECONDS, self._expire)

    def _expire(self) -> None:
        self._abort()
        self._expiry = None
        self._events = asyncio.Queue()
        self.fail(Expired(f"The answer was not read for {MAX_UNREAD_SECONDS:g} seconds."))

    def _abort(self) -> None:
        if self._is_in_engine:
            self._is_in_engine = False
            self._send(Abort(self.submit.request_id))
