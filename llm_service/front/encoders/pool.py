"""One way to encode a unit: on the best encoder, then on the next, then here."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge

from llm_service.front.encoders.balance import recall_misplaced
from llm_service.front.encoders.local import LocalEncoder
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.remote import Recalled, RemoteEncoder
from llm_service.front.encoders.trial import DecodeTrial
from processors.layout import Work
from protocol.errors import Unavailable
from protocol.fleet import Fleet
from protocol.framing import ProtocolError
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS, Lost
from protocol.options import LinkOptions
from protocol.units import Encoded, Fingerprint, Unit

if TYPE_CHECKING:
    from llm_service.front.encoders.spread import SpreadEncoder

logger = logging.getLogger(__name__)

MAX_REMOTE_ATTEMPTS = 3
Answer = tuple[memoryview, Literal["remote", "local", "cached"]]


@dataclass(slots=True)
class Flight:
    """A unit on its way, shared by every request that wants it."""

    task: asyncio.Task[Answer]
    tried: list[RemoteEncoder]  # those that lost it
    num_waiters: int = 0


class EncoderPool:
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
        """`hidden_size` makes the check of a result's shape exact. `trial` keeps a crashing file from spreading."""
        self.num_running = 0  # requests in the engine, which local encoding would slow; the owner keeps it current
        self._local = LocalEncoder(local) if local and options.local_encode else None
        self._has_fleet, self._competes = bool(options.encoder), options.placement == "auto"
        self._trial = trial if options.encoder else None
        self._hidden_size = hidden_size
        self._value_bytes = 4 if fingerprint.dtype == "float32" else 2
        self._flights: dict[bytes, Flight] = {}
        self._balancing: list[asyncio.Task[None]] = []
        self._credit_returned = asyncio.Event()
        self._credit_line = asyncio.Lock()  # first come, first served; only the head is woken
        self._turnstiles: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by request
        self._fleet = Fleet(
            options.encoder, SharedKey(link), "encoder", fingerprint, lambda link: RemoteEncoder(link, self._check)
        )
        self._units = Counter("epd_pool_units", "Units encoded, by where.", ["where"], registry=registry)
        self._retries = Counter("epd_pool_retries", "Units that an encoder lost.", registry=registry)
        self._moves = Counter("epd_pool_moves", "Units taken back from a long queue.", registry=registry)
        self._fallbacks = Counter("epd_pool_fallbacks", "Units that no encoder could take.", registry=registry)
        Gauge("epd_pool_encoders", "Encoders that take work.", registry=registry).set_function(
            lambda: self.num_encoders
        )
        Gauge("epd_pool_units_in_flight", "Units being encoded.", registry=registry).set_function(
            lambda: len(self._flights)
        )

    @property
    def num_encoders(self) -> int:
        return len(self._fleet.ready())

    @property
    def can_encode(self) -> bool:
        return self._local is not None or self.num_encoders > 0

    async def start(self) -> None:
        if self._trial:
            await self._trial.start()
        await self._fleet.start()
        self._balancing = [asyncio.create_task(self._balance())] if self._has_fleet else []

    async def close(self) -> None:
        tasks = [*self._balancing, *(flight.task for flight in self._flights.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._fleet.close()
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
        unit, trial = work.unit, self._trial
        if trial:
            trial.refuse_if_known(work)
        if self._competes and self._local and (hit := self._local.encoder.lookup(unit.key)):
            return self._answer(hit, "local")
        while True:
            encoders = self._untried(tried)
            # The file may be what ended the last attempt. It gets a second encoder untested only if a third remains.
            if trial and tried and (len(tried) > 1 or len(encoders) < 2):
                await trial.decode(work, request_id)
                trial = None
            elif not encoders:
                if encoded := await self._fall_back(work, request_id, tried):
                    return self._answer(encoded, "local")
            elif not (encoders := [encoder for encoder in encoders if encoder.has_credit(unit)]):
                await self._wait_for_credit(unit, request_id, tried)
            else:
                encoder = self._fleet.choose(encoders, unit.key, unit.tower, max(unit.cost, 1))
                local = self._local if self._competes and not tried else None
                if local and local.price(unit, self.num_running) < encoder.price(work):
                    return self._answer(await local.encode(work, request_id), "local")
                if encoded := await self._attempt(encoder, work, request_id, tried):
                    return self._answer(encoded, "remote")

    async def _balance(self) -> None:
        def can_take(encoder: RemoteEncoder, unit: Unit) -> bool:
            return encoder.has_credit(unit) and encoder not in self._flights[unit.key].tried

        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if len(encoders := self._fleet.ready()) > 1:
                recall_misplaced(encoders, can_take)

    def _answer(self, encoded: Encoded, where: Literal["remote", "local"]) -> Answer:
        answer: Answer = encoded.data, "cached" if encoded.cached else where
        self._units.labels(answer[1]).inc()
        return answer

    def _untried(self, tried: list[RemoteEncoder]) -> list[RemoteEncoder]:
        ready = self._fleet.ready() if len(tried) < MAX_REMOTE_ATTEMPTS else []
        return [encoder for encoder in ready if encoder not in tried]

    async def _attempt(
        self, encoder: RemoteEncoder, work: Work, request_id: str, tried: list[RemoteEncoder]
    ) -> Encoded | None:
        try:
            encoded = await encoder.encode(work, request_id)
        except Lost as error:
            logger.warning("%s: the encoder at %s lost a unit: %s", request_id, encoder.link.address, error)
            self._retries.inc()
            tried.append(encoder)
            return None
        except Recalled:
            self._moves.inc()
            return None
        finally:
            self._credit_returned.set()
        self._fleet.remember(work.unit.key, encoder, len(encoded.data))
        return encoded

    async def _wait_for_credit(self, unit: Unit, request_id: str, tried: list[RemoteEncoder]) -> None:
        """A request has one unit in the line at a time, so a short one does not stand behind a whole video."""
        async with self._turnstiles.setdefault(request_id, asyncio.Lock()), self._credit_line:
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
        width = self._hidden_size or max(len(data) // max(column_bytes, 1), 1)
        if len(data) != column_bytes * width:
            raise ProtocolError(f"a result of {len(data)} bytes is not the {unit.num_rows} rows that were planned")
