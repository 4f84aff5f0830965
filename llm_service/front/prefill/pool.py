"""Fills a request's reserved pages: from the best prefill worker, then the next, or else leaves it to the engine."""

import hashlib
import logging
from array import array
from collections.abc import Callable

from msgspec.structs import replace
from prometheus_client import CollectorRegistry, Counter, Gauge

from llm_service.front.encoders.pool import MAX_REMOTE_ATTEMPTS
from llm_service.front.prefill.remote import KIND, RemotePrefiller
from llm_service.front.tally import Tally
from llm_service.prefill.options import DEFAULT_MIN_TOKENS, PrefillOptions
from processors.layout import Prompt
from protocol.fleet import Fleet, rank
from protocol.generation import Fill, Pages, Ready, Reserved, ToEngine
from protocol.keys import SharedKey
from protocol.link import Lost
from protocol.options import LinkOptions
from protocol.units import Fingerprint

logger = logging.getLogger(__name__)

STAGE = "prefill worker"
_AFFINITY_TOKENS = 256  # prompts that begin alike go to the same worker, whose prefix cache then serves them


def with_cache(fingerprint: Fingerprint, ready: Ready) -> Fingerprint:
    return replace(fingerprint, model=f"{fingerprint.model}, {ready.cache_format}")


class PrefillPool:
    def __init__(
        self,
        options: PrefillOptions,
        link: LinkOptions,
        fingerprint: Fingerprint,
        ready: Ready,
        send: Callable[[ToEngine], None],
        registry: CollectorRegistry,
    ) -> None:
        least = options.min_remote_prefill_tokens
        self._min_tokens, self._send = DEFAULT_MIN_TOKENS if least is None else least, send
        self.fleet = Fleet(
            options.prefill,
            SharedKey(link),
            STAGE,
            with_cache(fingerprint, ready),
            lambda link: RemotePrefiller(link, ready.page_bytes),
        )
        self._prompts = Counter("epd_prefill_prompts", "Prompts that a worker prefilled.", registry=registry)
        self._bytes = Counter("epd_prefill_bytes", "Cache received from workers.", registry=registry)
        self._retries = Counter("epd_prefill_retries", "Prompts that a worker lost.", registry=registry)
        self._fallbacks = Counter("epd_prefill_fallbacks", "Transfers that no worker finished.", registry=registry)
        workers = Gauge("epd_prefill_workers", "Prefill workers that take work.", registry=registry)
        workers.set_function(lambda: len(self.fleet.ready()))

    @property
    def min_tokens(self) -> int | None:
        """The shortest prefill to send out, or None while there is nowhere to send one."""
        return self._min_tokens if self.fleet.ready() else None

    async def fill(self, reserved: Reserved, prompt: Prompt, salt: str, tally: Tally) -> bool:
        """Whether every page came. A later attempt overwrites an earlier one's. Raises `RequestError` for bad media."""

        def deliver(pages: Pages) -> None:
            self._bytes.inc(len(pages.data))
            self._send(Fill(reserved.ticket, pages))

        beginning = array("i", prompt.token_ids[:_AFFINITY_TOKENS]).tobytes() + next(iter(prompt.work), b"")
        key, tried = hashlib.sha256(beginning).digest(), list[RemotePrefiller]()
        while len(tried) < MAX_REMOTE_ATTEMPTS:
            if not (workers := [worker for worker in self.fleet.ready() if worker.has_credit and worker not in tried]):
                break
            tried.append(worker := rank(workers, key, KIND, len(prompt.token_ids)))
            try:
                done = await worker.prefill(reserved.request_id, prompt, salt, reserved.runs, deliver)
            except Lost as error:
                logger.warning("%s: the %s at %s lost it: %s", reserved.request_id, STAGE, worker.link.address, error)
                self._retries.inc()
                continue
            for unit_key, origin in zip(prompt.work, done.origins, strict=True):
                tally.count(unit_key, origin)
            # The engine counts the whole wait as prefill.
            tally.timings_ms["encode_wait"] += done.encode_wait * 1000
            tally.timings_ms["prefill"] -= done.encode_wait * 1000
            self._prompts.inc()
            return True
        self._fallbacks.inc()
        return False
