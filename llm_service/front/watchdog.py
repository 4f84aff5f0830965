"""The engine's watchdog. It judges by finished steps, since a GPU that hangs in a collective spins a core.

An engine that is silent and also uses no CPU cannot be in a long step, and is given up sooner.
"""

import asyncio
import logging

import psutil

from llm_service.front.service import FROZEN, LanguageService

logger = logging.getLogger(__name__)

# In beats. Counted, not timed: a pause of the whole machine must not condemn the engine.
BEAT_SECONDS = 1.0
REFUSE_AFTER = 5  # silent and idle: new requests get 503
GIVE_UP_AFTER = 30  # silent and idle: so do the running ones, and /health
EXIT_AFTER = 30  # with /health failing
IDLE_CPU_SHARE = 0.02


async def watch_engine(service: LanguageService, pids: list[int]) -> str:
    """Returns, with the reason, only when the engine is past waiting for."""
    step_timeout = service.options.step_timeout
    activity = _Activity(pids)
    num_silent = num_idle = num_stuck = 0
    while True:
        heard_at = service.heard_at
        await asyncio.sleep(BEAT_SECONDS)
        is_idle = activity.was_idle()
        num_silent = num_silent + 1 if service.heard_at == heard_at else 0
        num_idle = num_idle + 1 if num_silent and is_idle else 0
        service.is_frozen = num_idle >= REFUSE_AFTER
        if num_idle == REFUSE_AFTER:
            logger.error("%s New requests get 503 until it moves.", FROZEN)
        if num_idle >= GIVE_UP_AFTER:
            reason = FROZEN
        elif num_silent * BEAT_SECONDS > step_timeout:
            reason = f"The language model has not finished a step for {step_timeout:g} seconds (--step-timeout)."
        else:
            service.why_stuck = None
            num_stuck = 0
            continue
        if not num_stuck:
            logger.error("%s Ending its requests; /health fails until it moves.", reason)
        service.why_stuck = reason
        service.admission.end_all(reason)
        num_stuck += 1
        if num_stuck > EXIT_AFTER:
            return reason


class _Activity:
    def __init__(self, pids: list[int]) -> None:
        self._pids = pids
        self._cpu_seconds = 0.0

    def was_idle(self) -> bool:
        """Whether the ranks have done no work since the last call."""
        before = self._cpu_seconds
        try:
            ranks = [psutil.Process(pid) for pid in self._pids]
            self._cpu_seconds = sum(times.user + times.system for times in map(psutil.Process.cpu_times, ranks))
            is_stopped = any(rank.status() == psutil.STATUS_STOPPED for rank in ranks)  # the others may spin for it
        except psutil.Error:  # a rank's death is reported by its socket
            return False
        return is_stopped or self._cpu_seconds - before < IDLE_CPU_SHARE * BEAT_SECONDS
