"""Tells a frozen engine from one that is in a long step: both are silent, but the second uses the CPU."""

import asyncio
import contextlib
import logging

import psutil

from llm_service.front.service import FROZEN, LanguageService

logger = logging.getLogger(__name__)

# In beats of a second. Counted, not timed: a pause of the whole machine must not condemn the engine.
REFUSE_AFTER, GIVE_UP_AFTER = 5, 30
IDLE_CPU_SECONDS = 0.02


async def watch_engine(service: LanguageService, pids: list[int]) -> None:
    with contextlib.suppress(psutil.Error):  # a rank's death is reported by its socket
        ranks, num_beats = [psutil.Process(pid) for pid in pids], 0
        while True:
            heard_at, cpu_seconds = service.heard_at, _cpu_seconds(ranks)
            await asyncio.sleep(1)
            is_frozen = service.heard_at == heard_at and (
                _cpu_seconds(ranks) - cpu_seconds < IDLE_CPU_SECONDS
                or any(rank.status() == psutil.STATUS_STOPPED for rank in ranks)  # the others may spin for it
            )
            num_beats = num_beats + 1 if is_frozen else 0
            service.is_frozen = num_beats >= REFUSE_AFTER
            if num_beats == REFUSE_AFTER:
                logger.error("%s New requests get 503 until it moves.", FROZEN)
            if num_beats >= GIVE_UP_AFTER:
                service.admission.end_all(FROZEN)


def _cpu_seconds(ranks: list[psutil.Process]) -> float:
    return sum(sum(rank.cpu_times()[:2]) for rank in ranks)
