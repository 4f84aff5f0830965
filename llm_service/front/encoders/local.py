"""The encoder inside the language service, and an estimate of how soon it would finish a unit."""

import asyncio
import math
import time
from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING

import prometheus_client as prometheus

from llm_service.front.busy import BusyClock
from processors.layout import Work
from protocol.units import Encoded, Unit

if TYPE_CHECKING:
    from llm_service.front.encoders.spread import SpreadEncoder

PROBE_SHARE = 0.01  # of the time, spent on finding out whether a slow local encoder is still slow


class LocalEncoder:
    def __init__(self, encoder: "SpreadEncoder", registry: prometheus.CollectorRegistry | None = None) -> None:
        self.encoder = encoder
        busy_seconds = prometheus.Counter("epd_local_busy_seconds", "With units to encode here.", registry=registry)
        self._clock = BusyClock(busy_seconds.inc)
        self._owed: Counter[str] = Counter()  # cost, by tower
        self._paces: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=3))  # seconds per cost
        self._probe_at: dict[str, float] = {}

    async def encode(self, work: Work, request_id: str) -> Encoded:
        unit = work.unit
        was_idle = not self._owed.total()
        start = time.monotonic()
        self._owed[unit.tower] += unit.cost
        try:
            with self._clock.running():
                encoded = await asyncio.wrap_future(self.encoder.submit(unit, work.source, request_id))
        finally:
            self._owed[unit.tower] -= unit.cost
        if was_idle and not encoded.cached:
            self._measure(unit, start)
        return encoded

    def price(self, unit: Unit, num_running: int) -> float:
        """Seconds until the unit would be done, plus those that it would take from each running request."""
        if unit.tower == "speech":  # Whisper is loaded here only if it must be
            return math.inf
        is_idle = not num_running and not self._owed.total()
        if is_idle and time.monotonic() >= self._probe_at.get(unit.tower, 0.0):
            return 0.0
        queued_seconds = sum(self._seconds(tower, cost) for tower, cost in self._owed.items())
        return queued_seconds + (1 + num_running) * self._seconds(unit.tower, unit.cost)

    def _measure(self, unit: Unit, start: float) -> None:
        seconds = time.monotonic() - start
        paces = self._paces[unit.tower]
        if paces:  # a tower's first run is slow, so the second follows at the first chance
            self._probe_at[unit.tower] = start + seconds / PROBE_SHARE
        paces.append(seconds / max(unit.cost, 1))

    def _seconds(self, tower: str, cost: int) -> float:
        if not cost:
            return 0.0
        return cost * min(self._paces[tower], default=math.inf)
