"""The front's side of a generation: admits it, gets the units that the engine asks for, and hands back its tokens."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry

from llm_service.engine.options import EngineOptions
from llm_service.front.admission import Admission
from llm_service.front.encoders.pool import EncoderPool
from llm_service.front.metrics import Metrics
from llm_service.front.prefill.pool import PrefillPool
from llm_service.front.tally import Tally as Tally
from modeling.loading.checkpoint import Checkpoint
from processors.base import Processor
from processors.layout import Prompt, Work
from processors.options import MediaLimits
from protocol.errors import Overloaded, RequestError, Unavailable
from protocol.generation import (
    Abort,
    Delivered,
    Filled,
    Need,
    Output,
    Provide,
    Ready,
    Report,
    Reserved,
    Sampling,
    Submit,
    ToEngine,
)
from protocol.units import MediaError

log = logging.getLogger(__name__)

_SILENT_SECONDS = 30  # an engine reports after every step, and every second when idle
FROZEN = "The language model is frozen."


@dataclass(frozen=True)
class Export:
    """Makes a generation a prefill for another service: its outputs are the cache's pages from `first_page` on."""

    first_page: int
    load: Callable[[Work], Awaitable[Work]]  # adds the source, which the prompt lacks


@dataclass
class _Generation:
    prompt: Prompt  # kept whole: after a preemption, the engine may need a unit that it first skipped
    tally: Tally
    cache_salt: str
    export: Export | None
    events: asyncio.Queue[Output | Exception] = field(default_factory=asyncio.Queue)
    fetches: set[asyncio.Task[None]] = field(default_factory=set)
    transfer: asyncio.Task[None] | None = None

    def start(self, fetch: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Whatever it raises, the request must end with that rather than wait for ever."""

        def end(task: asyncio.Task[None]) -> None:
            self.fetches.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.events.put_nowait(error)

        self.fetches.add(task := asyncio.create_task(fetch))
        task.add_done_callback(end)
        return task


class LanguageService:
    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: Processor,
        limits: MediaLimits,
        options: EngineOptions,
        ready: Ready,
        send: Callable[[ToEngine], None],
        pool: EncoderPool,
        registry: CollectorRegistry,
    ) -> None:
        self.checkpoint, self.processor, self.limits, self.registry = checkpoint, processor, limits, registry
        self.max_model_len, self.vocab_size = ready.max_model_len, ready.vocab_size
        self._options, self._send, self._pool = options, send, pool
        self.prefillers: PrefillPool | None = None
        self._generations: dict[str, _Generation] = {}
        self.admission = Admission(options.max_queued_requests, options.max_queued_bytes, options.request_timeout)
        self._metrics = Metrics(registry, lambda: (self.admission.num_requests, self.admission.num_bytes))
        self.heard_at = time.monotonic()
        self.is_frozen = False  # set by the watchdog
        self._failure: str | None = None

    @property
    def num_encoders(self) -> int:
        return self._pool.num_encoders

    def why_not_ready(self) -> str | None:
        if self._failure:
            return self._failure
        if self.is_frozen:
            return FROZEN
        if time.monotonic() - self.heard_at > _SILENT_SECONDS:
            return f"The language model has not finished a step for {_SILENT_SECONDS} seconds."
        if self.processor.markers and not self._pool.can_encode:
            return "No encoder is connected, and local encoding is off."
        return None

    async def generate(
        self,
        request_id: str,
        prompt: Prompt,
        sampling: Sampling,
        tally: Tally,
        cache_salt: str = "",
        export: Export | None = None,
        *,
        is_first: bool = True,
    ) -> AsyncGenerator[Output, None]:
        """Ends with an output that has a `finish_reason`, or raises. Closing it early aborts the request.

        Only the first of a request's choices can find the queue full, so that an answer is never refused half way.
        """
        media_bytes = sum({work.unit.source: len(work.source) for work in prompt.work.values()}.values())
        self._check_room(prompt, sampling, is_first)
        self.admission.settle(request_id, media_bytes)
        generation = self._generations[request_id] = _Generation(prompt, tally, cache_salt, export)
        for key in prompt.work:
            tally.count(key, "skipped")
        outcome, first_at, num_generated = "aborted", None, 0
        try:
            # A prompt's logprobs come from its hidden states, which a hand-over does not carry.
            least = self.prefillers.min_tokens if self.prefillers and sampling.prompt_logprobs is None else None
            first_page = export.first_page if export else None
            self._send(Submit(request_id, prompt.token_ids, prompt.spans, sampling, cache_salt, least, first_page))
            while outcome == "aborted":
                output = await generation.events.get()
                if isinstance(output, Exception):
                    outcome = "error"
                    raise output
                if progress := output.progress:
                    first_at = time.perf_counter()
                    for stage in ("queue", "encode_wait", "prefill"):
                        tally.timings_ms[stage] += getattr(progress, f"{stage}_ms")
                    self._metrics.tokens.labels("prompt").inc(len(prompt.token_ids))
                    self._metrics.tokens.labels("cached").inc(progress.num_cached_tokens)
                num_generated += len(output.token_ids)
                outcome = output.finish_reason or outcome
                yield output
        finally:
            del self._generations[request_id]
            for fetch in generation.fetches:
                fetch.cancel()
            if outcome in ("aborted", "error"):
                self._send(Abort(request_id))
            if first_at is not None:
                tally.timings_ms["decode"] += (time.perf_counter() - first_at) * 1000
                self._metrics.observe(tally)
            self._metrics.tokens.labels("generated").inc(num_generated)
            self._metrics.requests.labels(outcome).inc()
            log.debug("%s: %s after %d tokens", request_id, outcome, num_generated)

    async def transcribe(self, request_id: str, work: Work, tally: Tally) -> str:
        return str(await self._encode(request_id, work, tally), "utf-8", "replace")

    def delivered(self, request_id: str, num_pages: int) -> None:
        self._send(Delivered(request_id, num_pages))

    def on_report(self, report: Report) -> None:
        self.heard_at, self._metrics.load = time.monotonic(), report.load
        self._metrics.expert_tokens = report.expert_tokens or self._metrics.expert_tokens
        self._pool.num_running = report.load.num_running
        for need in report.needs:
            if generation := self._generations.get(need.request_id):
                # Stands if another request's copy serves it first.
                generation.tally.count(need.key, "cached")
                if not need.present:
                    generation.start(self._provide(need, generation))
        for reserved in report.reservations:
            if generation := self._generations.get(reserved.request_id):
                if generation.transfer:  # its pages were preempted
                    generation.transfer.cancel()
                generation.transfer = generation.start(self._fill(reserved, generation))
        for output in report.outputs:
            if generation := self._generations.get(output.request_id):
                generation.events.put_nowait(RequestError(output.error) if output.error else output)

    def fail(self, reason: str) -> None:
        """Ends every request, now and from now on."""
        self._failure = reason
        for generation in self._generations.values():
            generation.events.put_nowait(Unavailable(reason))
        self.admission.end_all(reason)  # those that are still being read or planned

    def _check_room(self, prompt: Prompt, sampling: Sampling, is_first: bool) -> None:
        if self._failure or self.is_frozen:
            raise Unavailable(self._failure or FROZEN)
        if not 0 < len(prompt.token_ids) <= self.max_model_len - sampling.max_tokens:
            raise RequestError(
                f"The prompt has {len(prompt.token_ids)} tokens and {sampling.max_tokens} more are asked for, "
                f"but a request must have between 1 and {self.max_model_len}."
            )
        if is_first and len(self._generations) >= self._options.max_queued_requests:
            raise Overloaded(f"{len(self._generations)} requests are in progress, which is this server's limit.")

    async def _provide(self, need: Need, generation: _Generation) -> None:
        work = generation.prompt.work[need.key]
        work = await generation.export.load(work) if generation.export else work
        self._send(Provide(need.key, await self._encode(need.request_id, work, generation.tally)))

    async def _fill(self, reserved: Reserved, generation: _Generation) -> None:
        assert self.prefillers
        complete = await self.prefillers.fill(reserved, generation.prompt, generation.cache_salt, generation.tally)
        self._send(Filled(reserved.ticket, complete))

    async def _encode(self, request_id: str, work: Work, tally: Tally) -> memoryview:
        try:
            data, origin = await self._pool.encode(work, request_id)
        except MediaError as error:
            raise RequestError(f"{work.part}: {error}", work.part) from None
        tally.count(work.unit.key, origin)
        return data
