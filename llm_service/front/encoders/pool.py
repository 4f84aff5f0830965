"""The encoder pool: encodes a unit on the best encoder, then on the next, then in this process."""

import asyncio
import contextlib
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge

from llm_service.front.encoders.balance import recall_misplaced
from llm_service.front.encoders.local import LocalEncoder
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.remote import Recalled, RemoteEncoder
from llm_service.front.encoders.trial import DecodeTrial
from llm_service.front.pool import WorkerPool
from processors.layout import Work
from protocol.errors import Unavailable
from protocol.fleet import Fleet
from protocol.framing import ProtocolError
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS
from protocol.options import LinkOptions
from protocol.units import Encoded, Fingerprint, Unit

if TYPE_CHECKING:  # it imports torch
    from llm_service.front.encoders.spread import SpreadEncoder


class Answer(NamedTuple):
    data: memoryview
    origin: Literal["remote", "local", "cached"]


class Encoders(Protocol):
    """What a service needs of an `EncoderPool`, which may be in another process."""

    num_running: int

    @property
    def num_encoders(self) -> int: ...

    @property
    def can_encode(self) -> bool: ...

    async def encode(self, work: Work, request_id: str) -> Answer: ...


@dataclass(slots=True)
class Flight:
    """A unit on its way, shared by every request that wants it."""

    task: asyncio.Task[Answer]
    tried: list[RemoteEncoder]  # those that lost it
    num_waiters: int = 0


class EncoderPool(WorkerPool[RemoteEncoder]):
    def __init__(
        self,
        options: PoolOptions,
        link: LinkOptions,
        fingerprint: Fingerprint,
        local: "SpreadEncoder | None",
        registry: CollectorRegistry,
        *,
        hidden_size: int | None = None,
        trial: DecodeTrial | None = None,
    ) -> None:
        """`hidden_size` is the values in a unit's row, and makes the check of a result's shape exact.

        `trial` keeps a file that crashes decoders from spreading.
        """
        adopt = partial(RemoteEncoder, check=self._check)
        super().__init__(
            Fleet(options.encoder, SharedKey(link), "encoder", fingerprint, adopt),
            job_name="unit",
            retries=Counter("epd_pool_retries", "Units that an encoder lost.", registry=registry),
            fallbacks=Counter("epd_pool_fallbacks", "Units that no encoder could take.", registry=registry),
            busy_seconds=Counter("epd_pool_busy_seconds", "With units of ours, over all encoders.", registry=registry),
        )
        self.num_running = 0  # requests in the engine, which local encoding would slow; the owner keeps it current
        self._local = LocalEncoder(local, registry) if local and options.local_encode else None
        self._has_fleet = bool(options.encoder)
        self._local_competes = options.placement == "auto"
        self._trial = trial if self._has_fleet else None
        self._row_width = hidden_size
        self._value_bytes = 4 if fingerprint.dtype == "float32" else 2
        self._flights: dict[bytes, Flight] = {}
        self._balancing: list[asyncio.Task[None]] = []
        self._credit_returned = asyncio.Event()
        self._credit_line = asyncio.Lock()  # first come, first served; only the head is woken
        self._request_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._units = Counter("epd_pool_units", "Units encoded, by where.", ["where"], registry=registry)
        self._moves = Counter("epd_pool_moves", "Units taken back from a long queue.", registry=registry)
        encoders = Gauge("epd_pool_encoders", "Encoders that take work.", registry=registry)
        encoders.set_function(lambda: self.num_encoders)
        in_flight = Gauge("epd_pool_units_in_flight", "Units being encoded.", registry=registry)
        in_flight.set_function(lambda: len(self._flights))

    @property
    def num_encoders(self) -> int:
        return len(self.fleet.ready())

    @property
    def can_encode(self) -> bool:
        return self._local is not None or self.num_encoders > 0

    async def start(self) -> None:
        if self._trial:
            await self._trial.start()
        await super().start()
        if self._has_fleet:
            self._balancing.append(asyncio.create_task(self._balance()))

    async def close(self) -> None:
        tasks = [*self._balancing, *(flight.task for flight in self._flights.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await super().close()
        if self._trial:
            await self._trial.close()

    async def encode(self, work: Work, request_id: str) -> Answer:
        """Raises `MediaError` or `Unavailable`. The work stops when the last task that waits for it is cancelled."""
        key = work.unit.key
        if key not in self._flights:
            tried: list[RemoteEncoder] = []
            self._flights[key] = Flight(asyncio.create_task(self._place(work, request_id, tried)), tried)
        flight = self._flights[key]
        flight.num_waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.num_waiters -= 1
            if not flight.num_waiters:
                del self._flights[key]
                flight.task.cancel()

    async def _place(self, work: Work, request_id: str, tried: list[RemoteEncoder]) -> Answer:
        unit = work.unit
        trial = self._trial  # None once the unit has passed it
        if trial:
            trial.refuse_if_known(work)
        if self._local_competes and self._local and (hit := self._local.encoder.lookup(unit.key)):
            return self._answer(hit, "local")
        while True:
            untried = self._untried(tried)
            with_credit = [encoder for encoder in untried if encoder.has_credit(unit)]
            if trial and _is_suspect(num_tried=len(tried), num_untried=len(untried)):
                await trial.decode(work, request_id)
                trial = None
            elif not untried:
                if encoded := await self._fall_back(work, request_id, tried):
                    return self._answer(encoded, "local")
            elif not with_credit:
                await self._wait_for_credit(unit, request_id, tried)
            else:
                encoder = self.fleet.choose(with_credit, unit.key, unit.tower, cost=max(unit.cost, 1))
                may_stay = self._local_competes and not tried
                if may_stay and self._local and self._local.price(unit, self.num_running) < encoder.price(work):
                    return self._answer(await self._local.encode(work, request_id), "local")
                if encoded := await self._encode_on(encoder, work, request_id, tried):
                    return self._answer(encoded, "remote")

    async def _balance(self) -> None:
        def can_take(encoder: RemoteEncoder, unit: Unit) -> bool:
            return encoder.has_credit(unit) and encoder not in self._flights[unit.key].tried

        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if len(encoders := self.fleet.ready()) > 1:
                recall_misplaced(encoders, can_take)

    def _answer(self, encoded: Encoded, where: Literal["remote", "local"]) -> Answer:
        answer = Answer(encoded.data, "cached" if encoded.cached else where)
        self._units.labels(answer.origin).inc()
        return answer

    async def _encode_on(
        self, encoder: RemoteEncoder, work: Work, request_id: str, tried: list[RemoteEncoder]
    ) -> Encoded | None:
        """None if the encoder loses the unit, or it is taken back."""
        try:
            encoded = await self._attempt(encoder, encoder.encode(work, request_id), request_id, tried)
        except Recalled:
            self._moves.inc()
            return None
        finally:
            self._credit_returned.set()
        if encoded:
            self.fleet.remember(work.unit.key, encoder, len(encoded.data))
        return encoded

    async def _wait_for_credit(self, unit: Unit, request_id: str, tried: list[RemoteEncoder]) -> None:
        """A request has one unit in the line at a time, so a short one does not stand behind a whole video."""
        async with self._request_locks.setdefault(request_id, asyncio.Lock()), self._credit_line:
            while (encoders := self._untried(tried)) and not any(encoder.has_credit(unit) for encoder in encoders):
                self._credit_returned.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):  # a new encoder brings credit too
                        await self._credit_returned.wait()

    async def _fall_back(self, work: Work, request_id: str, tried: list[RemoteEncoder]) -> Encoded | None:
        """None if an encoder comes back first: the queue that an outage leaves here would hold up decoding."""
        if self._local is None:
            raise Unavailable("No encoder can take this request's media, and local encoding is off.")
        if not self._has_fleet:
            return await self._local.encode(work, request_id)
        self._fallbacks.inc()
        encoding = asyncio.create_task(self._local.encode(work, request_id))
        try:
            while not encoding.done() and not self._untried(tried):
                await asyncio.wait([encoding], timeout=BEAT_SECONDS)
            return encoding.result() if encoding.done() else None
        finally:
            encoding.cancel()

    def _check(self, unit: Unit, data: memoryview) -> None:
        if unit.tower == "speech":
            try:
                str(data, "utf-8")
            except UnicodeDecodeError:
                raise ProtocolError("a transcript is not UTF-8") from None
            return
        column_bytes = unit.num_rows * self._value_bytes
        width = self._row_width or max(len(data) // max(column_bytes, 1), 1)
        if len(data) != column_bytes * width:
            raise ProtocolError(f"a result of {len(data)} bytes is not the {unit.num_rows} rows that were planned")


def _is_suspect(*, num_tried: int, num_untried: int) -> bool:
    """The file may be what ended the last attempt. It gets a second encoder untested only if a third remains."""
    return num_tried > 1 or (num_tried == 1 and num_untried < 2)
