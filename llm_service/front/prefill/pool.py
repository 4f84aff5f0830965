"""The prefill pool: fills reserved pages from the best worker, then the next, or leaves it to the engine."""

import hashlib
from array import array
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge

from llm_service.front.pool import WorkerPool
from llm_service.front.prefill.options import DEFAULT_MIN_TOKENS, PrefillOptions
from llm_service.front.prefill.remote import KIND, RemotePrefiller
from llm_service.front.tally import Tally
from processors.layout import Prompt
from protocol.fleet import Fleet, rank
from protocol.generation import Fill, Pages, Ready, Reserved, ToEngine
from protocol.keys import SharedKey
from protocol.messages import Prefilled
from protocol.options import LinkOptions
from protocol.units import Fingerprint

STAGE = "prefill worker"
_AFFINITY_TOKENS = 256  # prompts that begin alike go to the same worker, whose prefix cache then serves them


def with_cache(fingerprint: Fingerprint, ready: Ready) -> Fingerprint:
    return replace(fingerprint, model=f"{fingerprint.model}, {ready.cache_format}")


class PrefillPool(WorkerPool[RemotePrefiller]):
    def __init__(
        self,
        options: PrefillOptions,
        link: LinkOptions,
        fingerprint: Fingerprint,
        ready: Ready,
        send: Callable[[ToEngine], None],
        registry: CollectorRegistry,
    ) -> None:
        adopt = partial(RemotePrefiller, page_bytes=ready.page_bytes)
        super().__init__(
            Fleet(options.prefill, SharedKey(link), STAGE, with_cache(fingerprint, ready), adopt),
            job_name="prompt",
            retries=Counter("epd_prefill_retries", "Prompts that a worker lost.", registry=registry),
            fallbacks=Counter("epd_prefill_fallbacks", "Transfers that no worker finished.", registry=registry),
            busy_seconds=Counter("epd_prefill_busy_seconds", "With our prompts, over all workers.", registry=registry),
        )
        least = options.min_remote_prefill_tokens
        self._min_tokens = DEFAULT_MIN_TOKENS if least is None else least
        self._send = send
        self._prompts = Counter("epd_prefill_prompts", "Prompts that a worker prefilled.", registry=registry)
        self._bytes = Counter("epd_prefill_bytes", "Cache received from workers.", registry=registry)
        workers = Gauge("epd_prefill_workers", "Prefill workers that take work.", registry=registry)
        workers.set_function(lambda: len(self.fleet.ready()))

    @property
    def min_tokens(self) -> int | None:
        """The shortest prefill to send out, or None while there is nowhere to send one."""
        return self._min_tokens if self.fleet.ready() else None

    async def fill(self, reserved: Reserved, prompt: Prompt, salt: str, tally: Tally, priority: int = 0) -> bool:
        """Whether every page came. A later attempt overwrites an earlier one's. Raises `RequestError` for bad media."""

        def deliver(pages: Pages) -> None:
            self._bytes.inc(len(pages.data))
            self._send(Fill(reserved.ticket, pages))

        key = _affinity_key(prompt)
        tried: list[RemotePrefiller] = []
        while workers := [worker for worker in self._untried(tried) if worker.has_credit]:
            worker = rank(workers, key, KIND, cost=len(prompt.token_ids))
            job = worker.prefill(reserved.request_id, prompt, salt, reserved.runs, deliver, priority)
            if done := await self._attempt(worker, job, reserved.request_id, tried):
                _account(done, prompt, tally)
                self._prompts.inc()
                return True
        self._fallbacks.inc()
        return False


def _affinity_key(prompt: Prompt) -> bytes:
    first_tokens = array("i", prompt.token_ids[:_AFFINITY_TOKENS]).tobytes()
    first_unit = next(iter(prompt.work), b"")
    return hashlib.sha256(first_tokens + first_unit).digest()


def _account(done: Prefilled, prompt: Prompt, tally: Tally) -> None:
    for key, origin in zip(prompt.work, done.origins, strict=True):
        tally.count(key, origin)
    # The engine counts the whole wait as prefill.
    tally.timings_ms["encode_wait"] += done.encode_wait * 1000
    tally.timings_ms["prefill"] -= done.encode_wait * 1000
