"""The language service below HTTP: submits generations, gets the units that the engine asks for, and returns tokens."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable

from prometheus_client import CollectorRegistry, generate_latest

from llm_service.engine.options import EngineOptions
from llm_service.front.admission import Admission
from llm_service.front.ahead import Ahead
from llm_service.front.encoders.pool import Encoders
from llm_service.front.generation import Export as Export
from llm_service.front.generation import Generation
from llm_service.front.metrics import Metrics
from llm_service.front.prefill.pool import PrefillPool
from llm_service.front.tally import Tally as Tally
from modeling.loading.checkpoint import Checkpoint
from processors.base import Processor
from processors.layout import Prompt, Work
from processors.options import MediaLimits
from protocol.errors import Overloaded, RequestError, Unavailable
from protocol.generation import (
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


class LanguageService:
    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: Processor,
        limits: MediaLimits,
        options: EngineOptions,
        ready: Ready,
        send: Callable[[ToEngine], None],
        pool: Encoders,
        registry: CollectorRegistry,
    ) -> None:
        self.checkpoint = checkpoint
        self.processor = processor
        self.limits = limits
        self.options = options
        self.registry = registry
        self.scrape: Callable[[], Awaitable[bytes]] = self._scrape_own  # several fronts replace it, to answer as one
        self.max_model_len = ready.max_model_len
        self.vocab_size = ready.vocab_size
        self.prefillers: PrefillPool | None = None
        self.admission = Admission(options.max_queued_requests, options.max_queued_bytes, options.request_timeout)
        self.heard_at = time.monotonic()  # from the engine
        # Set by the watchdog.
        self.is_frozen = False  # new requests are refused
        self.why_stuck: str | None = None  # the running ones are ended too, and a restart is due
        self._send = send
        self._pool = pool
        self._generations: dict[str, Generation] = {}
        self.ahead = Ahead(pool, is_generating=lambda: bool(self._generations))
        self._metrics = Metrics(registry, lambda: (self.admission.num_requests, self.admission.num_bytes))
        self._failure: str | None = None

    @property
    def num_encoders(self) -> int:
        return self._pool.num_encoders

    def why_not_healthy(self) -> str | None:
        """Why the service should be restarted."""
        return self._failure or self.why_stuck

    def why_not_ready(self) -> str | None:
        """Why it should get no new requests."""
        if reason := self.why_not_healthy():
            return reason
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
        priority: int = 0,
    ) -> AsyncGenerator[Output, None]:
        """Ends with an output that has a `finish_reason`, or raises. Closing it early aborts the request.

        A request that `admission` holds has its place. Of any other, only the first choice can find the queue full.
        """
        self._check_room(prompt, sampling, needs_place=is_first and request_id not in self.admission)
        source_sizes = {work.unit.source: len(work.source) for work in prompt.work.values()}
        self.admission.settle(request_id, sum(source_sizes.values()))
        for key in prompt.work:
            tally.count(key, "skipped")
        submit = Submit(
            request_id,
            prompt.token_ids,
            prompt.spans,
            sampling,
            cache_salt=cache_salt,
            min_remote_tokens=self._min_remote_tokens(sampling),
            export_from=export.first_page if export else None,
            priority=priority,
            rotary_positions=prompt.rotary_positions,
        )
        generation = Generation(submit, prompt, tally, export, self._send, self._metrics)
        self._generations[request_id] = generation
        outcome: str | None = None
        try:
            self._send(submit)
            while outcome is None:
                output = await generation.read()
                outcome = output.finish_reason
                yield output
        except Exception:
            outcome = "error"
            raise
        finally:
            del self._generations[request_id]
            outcome = tally.finish_reason or outcome or "aborted"
            generation.close(outcome)
            log.debug("%s: %s", request_id, outcome)

    async def transcribe(self, request_id: str, work: Work, tally: Tally) -> str:
        return str(await self._encode(request_id, work, tally), "utf-8", "replace")

    def delivered(self, request_id: str, num_pages: int) -> None:
        self._send(Delivered(request_id, num_pages))

    def on_report(self, report: Report) -> None:
        self.heard_at = time.monotonic()
        self._metrics.load = report.load
        if report.expert_tokens:
            self._metrics.expert_tokens = report.expert_tokens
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
                generation.put(output)

    def fail(self, reason: str) -> None:
        """Ends every request, now and from now on."""
        self._failure = reason
        for generation in self._generations.values():
            generation.fail(Unavailable(reason))
        self.admission.end_all(reason)  # those that are still being read or planned

    async def _scrape_own(self) -> bytes:
        return generate_latest(self.registry)

    def _check_room(self, prompt: Prompt, sampling: Sampling, *, needs_place: bool) -> None:
        if self.why_not_healthy() or self.is_frozen:
            raise Unavailable(self.why_not_healthy() or FROZEN)
        if not 0 < len(prompt.token_ids) <= self.max_model_len - sampling.max_tokens:
            raise RequestError(
                f"The prompt has {len(prompt.token_ids)} tokens and {sampling.max_tokens} more are asked for, "
                f"but a request must have between 1 and {self.max_model_len}."
            )
        if needs_place and len(self._generations) >= self.options.max_queued_requests:
            raise Overloaded(f"{len(self._generations)} requests are in progress, which is this server's limit.")

    def _min_remote_tokens(self, sampling: Sampling) -> int | None:
        # A prompt's logprobs come from its hidden states, which a hand-over does not carry.
        if self.prefillers is None or sampling.prompt_logprobs is not None:
            return None
        return self.prefillers.min_tokens

    async def _provide(self, need: Need, generation: Generation) -> None:
        work = generation.prompt.work[need.key]
        if generation.export:
            work = await generation.export.load(work)
        embeddings = await self._encode(need.request_id, work, generation.tally)
        self._send(Provide(need.key, embeddings))

    async def _fill(self, reserved: Reserved, generation: Generation) -> None:
        assert self.prefillers
        submit = generation.submit
        complete = await self.prefillers.fill(
            reserved, generation.prompt, submit.cache_salt, generation.tally, priority=submit.priority
        )
        self._send(Filled(reserved.ticket, complete))

    async def _encode(self, request_id: str, work: Work, tally: Tally) -> memoryview:
        try:
            with self.ahead.giving_way():
                answer = await self._pool.encode(work, request_id)
        except MediaError as error:
            raise RequestError(f"{work.part}: {error}", work.part) from None
        tally.count(work.unit.key, answer.origin)
        return answer.data
