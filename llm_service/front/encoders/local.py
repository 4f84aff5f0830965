"""The encoder inside the language service, and a guess at how soon it would finish a unit."""

import asyncio
import math
import time
from collections import Counter, defaultdict, deque
from typing import TYPE_CHECKING

from processors.layout import Work
from protocol.units import Encoded, Unit

if TYPE_CHECKING:
    from llm_service.front.encoders.spread import SpreadEncoder

PROBE_SHARE = 0.01  # of the time, spent on finding out whether a slow local encoder is still slow


class LocalEncoder:
    def __init__(self, encoder: "SpreadEncoder") -> None:
        self.encoder = encoder
        self._owed: Counter[str] = Counter()  # cost, by tower
        self._paces: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=3))  # seconds per cost
        self._probe_at: dict[str, float] = {}

    async def encode(self, work: Work, request_id: str) -> Encoded:
        unit, was_idle, start = work.unit, not self._owed.total(), time.monotonic()
        self._owed[unit.tower] += unit.cost
        try:
            encoded = await asyncio.wrap_future(self.encoder.submit(unit, work.source, request_id))
        finally:
            self._owed[unit.tower] -= unit.cost
        if was_idle and not encoded.cached:
            seconds, paces = time.monotonic() - start, self._paces[unit.tower]
            # A tower's first run is slow, so the second follows at the first chance.
            self._probe_at[unit.tower] = start + seconds / PROBE_SHARE if paces else 0.0
            paces.append(seconds / max(unit.cost, 1))
        return encoded

    def price(self, unit: Unit, num_running: int) -> float:
        """Seconds until the unit would be done, plus those that it would take from each running request."""
        if unit.tower == "speech":  # Whisper is loaded here only if it must be
            return math.inf
        if not num_running and not self._owed.total() and time.monotonic() >= self._probe_at.get(unit.tower, 0.0):
            return 0.0

        def seconds(tower: str, cost: int) -> float:
            return cost * min(self._paces[tower], default=math.inf) if cost else 0.0

        return sum(seconds(*owed) for owed in self._owed.items()) + (1 + num_running) * seconds(unit.tower, unit.cost)
