"""The order in which units get a decode thread, and then the tower."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from typing import NamedTuple

from protocol.units import Unit

_MOST_SKIPPED = 128  # of one owner's units, so that a pop takes no longer in a long line


@dataclass(slots=True)
class _Line:
    served: int  # the clock when this owner was last served, or joined
    units: dict[bytes, Unit] = field(default_factory=dict)
    cost: int = 0

    def first(self, skips: Callable[[Unit], bool]) -> Unit | None:
        return next(filterfalse(skips, islice(self.units.values(), _MOST_SKIPPED)), None)


class _Turn(NamedTuple):
    due: int
    line: _Line
    unit: Unit


class FairQueue:
    """Self-clocked fair queueing: waiting owners share the cost equally, and each one's units go in order.

    A unit that several owners want stands in each of their lines, and leaves all of them together.
    """

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._owners: dict[bytes, list[str]] = {}
        self._clock = 0

    def __contains__(self, unit: Unit) -> bool:
        return unit.key in self._owners

    def cost(self, owner: str) -> int:
        return self._lines[owner].cost if owner in self._lines else 0

    def add(self, unit: Unit, owner: str) -> None:
        line = self._lines.setdefault(owner, _Line(self._clock))
        if unit.key not in line.units:
            line.units[unit.key] = unit
            line.cost += unit.cost
            self._owners.setdefault(unit.key, []).append(owner)

    def remove(self, unit: Unit) -> None:
        for owner in self._owners.pop(unit.key, ()):
            line = self._lines[owner]
            line.cost -= line.units.pop(unit.key).cost
            if not line.units:
                del self._lines[owner]

    def pop(
        self,
        *,
        among: Callable[[str], bool] = lambda owner: True,
        fits: Callable[[Unit], bool] = lambda unit: True,
        skips: Callable[[Unit], bool] = lambda unit: False,
    ) -> Unit | None:
        """The next unit of the owners that `among` admits. One that does not fit keeps its turn, and None comes.

        A unit that `skips` names keeps its place, and lets those just behind it pass.
        """
        firsts = ((line, line.first(skips)) for owner, line in self._lines.items() if among(owner))
        turns = (_Turn(line.served + unit.cost, line, unit) for line, unit in firsts if unit)
        turn = min(turns, key=lambda turn: (turn.due, turn.line.cost), default=None)
        if turn is None or not fits(turn.unit):
            return None
        self._clock = max(self._clock, turn.due)
        turn.line.served = self._clock
        self.remove(turn.unit)
        return turn.unit
