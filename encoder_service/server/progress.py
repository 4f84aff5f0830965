"""How fast an encoder works, and whether it has stopped: a heartbeat alone goes on while a tower hangs."""

import math
from collections import Counter
from collections.abc import Collection

from protocol.units import Unit

IDLE_PATIENCE = 6.0  # seconds with no result and no CPU use
BUSY_PATIENCE = 8.0  # the least seconds with no result while the CPU works
FIRST_USE_PATIENCE = 180.0  # a tower may be compiling kernels, or Whisper downloading
IDLE_CPU_SHARE = 0.02
MEMORY_SECONDS = 10.0  # of work, over which the pace is averaged
STALE_SECONDS = 30.0
BATCH_UNITS = 8
SAME_BATCH_SECONDS = 0.001  # results this close together left the tower together


class Progress:
    """It is told the time, in seconds of work and in beats, and reads no clock."""

    def __init__(self) -> None:
        self.stalled = False  # until a unit finishes
        self._seconds: dict[str, float] = {}
        self._cost: dict[str, float] = {}
        self._doubtful: set[str] = set()  # towers measured only on their first batch, or long ago
        self._since_result = 0.0  # with units waiting
        self._since_cpu = 0.0
        self._unused = 0.0

    def pace(self) -> dict[str, float]:
        """Seconds per cost, by tower."""
        return {tower: seconds / self._cost[tower] for tower, seconds in self._seconds.items()}

    def advertised_pace(self) -> dict[str, float]:
        """Without the doubtful, or a cold start or one slow spell would keep away the work that could correct it."""
        return {tower: pace for tower, pace in self.pace().items() if tower not in self._doubtful}

    def backlog(self, costs: Counter[str]) -> float:
        return sum(costs[tower] * pace for tower, pace in self.pace().items())

    def finished(self, unit: Unit, seconds: float) -> None:
        """`seconds` of work since the last result: a batch's first unit brings the time, and all bring the cost."""
        keep = math.exp(-seconds / MEMORY_SECONDS)
        if unit.tower not in self._seconds:
            self._doubtful.add(unit.tower)
        elif unit.tower in self._doubtful and seconds > SAME_BATCH_SECONDS:
            self._doubtful.remove(unit.tower)
            keep = 0.0
        self._seconds[unit.tower] = self._seconds.get(unit.tower, 0.0) * keep + seconds
        self._cost[unit.tower] = self._cost.get(unit.tower, 0.0) * keep + max(unit.cost, 1)
        self._since_result = self._since_cpu = self._unused = 0.0
        self.stalled = False

    def beat(self, seconds: float, cpu_seconds: float, waiting: Collection[Unit]) -> None:
        if not waiting:
            self._since_result = self._since_cpu = 0.0
            self._unused += seconds
            if self._unused >= STALE_SECONDS:
                self._doubtful.update(self._seconds)
            return
        self._since_result += seconds
        self._since_cpu = 0.0 if cpu_seconds > IDLE_CPU_SHARE * seconds else self._since_cpu + seconds
        pace = self.pace()
        unmeasured = {unit.tower for unit in waiting} - pace.keys()
        batch_seconds = sum(sorted(unit.cost * pace.get(unit.tower, 0.0) for unit in waiting)[-BATCH_UNITS:])
        patience = max(FIRST_USE_PATIENCE if unmeasured else BUSY_PATIENCE, 4 * batch_seconds)
        idle = self._since_cpu >= IDLE_PATIENCE and "speech" not in unmeasured
        self.stalled |= idle or self._since_result >= patience
