"""Which units each request needs next, under a budget of embedding rows. Holds keys, never tensors."""

from dataclasses import dataclass, field

from llm_service.engine.scheduling.request import Request
from protocol.generation import Need


@dataclass
class _Entry:
    num_rows: int
    holders: set[str] = field(default_factory=set)
    arrived: bool = False


@dataclass
class _Claim:
    """One request's units, from the position at which it last started."""

    held: dict[bytes, int]  # key -> the position after which the request is done with it
    ahead: list[tuple[bytes, int, int]]  # (key, rows, that position), not yet asked for, the nearest last
    num_rows: int = 0


class UnitLedger:
    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._entries: dict[bytes, _Entry] = {}
        self._claims: dict[str, _Claim] = {}
        self.num_rows = 0
        self.needs: list[Need] = []  # for the front to fetch
        self.dropped: list[bytes] = []  # for the runner to free

    @property
    def awaits_any(self) -> bool:
        return not all(entry.arrived for entry in reversed(self._entries.values()))

    def start(self, request: Request, position: int | None = None) -> None:
        """Lists the units beyond `position` or `num_computed`. A prefix hit or a hand-over covers those before."""
        wanted: dict[bytes, tuple[int, int]] = {}
        for span in request.spans_in(position or request.num_computed, request.num_prompt_tokens):
            wanted[span.key] = span.num_rows, span.start + span.count
        claim = self._claims.setdefault(request.id, _Claim({}, []))
        self._let_go(request, [key for key in claim.held if key not in wanted])
        claim.ahead = [(key, *wanted[key]) for key in reversed(wanted) if key not in claim.held]
        if not wanted:
            del self._claims[request.id]

    def ask(self, request: Request, *, must_advance: bool) -> None:
        """Asks for its next units in prompt order. One request gets a quarter of the budget, so others still start.

        With `must_advance`, the unit that it is stopped at is asked for whatever the budget: someone can always finish.
        """
        claim = self._claims.get(request.id)
        while claim and claim.ahead:
            key, num_rows, end = claim.ahead[-1]
            fits = self.num_rows + num_rows <= self._max_rows and claim.num_rows < self._max_rows / 4
            if not (fits or (must_advance and self._first_missing(request, request.num_prompt_tokens)[1] == key)):
                return
            claim.ahead.pop()
            if key not in self._entries:
                self._entries[key] = _Entry(num_rows)
                self.num_rows += num_rows
            self._entries[key].holders.add(request.id)
            claim.held[key] = end
            claim.num_rows += num_rows
            self.needs.append(Need(request.id, key, self._entries[key].arrived))

    def arrive(self, key: bytes) -> bool:
        """Whether these embeddings are wanted. A late or second copy is not."""
        entry = self._entries.get(key)
        if entry is None or entry.arrived:
            return False
        entry.arrived = True
        return True

    def reach(self, request: Request, stop: int) -> int:
        """How far towards `stop` the request can be computed with the units that have arrived."""
        return self._first_missing(request, stop)[0] if request.id in self._claims else stop

    def is_encoding(self, request: Request) -> bool:
        claim = self._claims.get(request.id)
        return claim is not None and not all(self._entries[key].arrived for key in claim.held)

    def advance(self, request: Request) -> None:
        if claim := self._claims.get(request.id):
            self._let_go(request, [key for key, end in claim.held.items() if end <= request.num_computed])
            if not claim.held and not claim.ahead:
                del self._claims[request.id]

    def release(self, request: Request) -> None:
        if claim := self._claims.get(request.id):
            self._let_go(request, list(claim.held))
            del self._claims[request.id]

    def _first_missing(self, request: Request, stop: int) -> tuple[int, bytes | None]:
        held = self._claims[request.id].held
        for span in request.spans_in(request.num_computed, stop):
            if span.key not in held or not self._entries[span.key].arrived:
                return span.start, span.key
        return stop, None

    def _let_go(self, request: Request, keys: list[bytes]) -> None:
        claim = self._claims[request.id]
        for key in keys:
            entry = self._entries[key]
            del claim.held[key]
            claim.num_rows -= entry.num_rows
            entry.holders.remove(request.id)
            if not entry.holders:
                del self._entries[key]
                self.num_rows -= entry.num_rows
                self.dropped.append(key)
