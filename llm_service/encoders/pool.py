"""One way to encode a unit: on the best encoder, then on the next, then here."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from prometheus_client import CollectorRegistry, Counter, Gauge

from llm_service.encoders.options import PoolOptions
from llm_service.encoders.remote import RemoteEncoder
from llm_service.encoders.trial import DecodeTrial
from processors.layout import Work
from protocol.errors import Unavailable
from protocol.fleet import Fleet
from protocol.framing import ProtocolError
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS, Lost
from protocol.options import LinkOptions
from protocol.units import Fingerprint, Unit

if TYPE_CHECKING:
    from encoder_service.encoder import Encoder

logger = logging.getLogger(__name__)

MAX_REMOTE_ATTEMPTS = 3
Answer = tuple[memoryview, Literal["remote", "local", "cached"]]


@dataclass(slots=True)
class Flight:
    """A unit on its way, shared by every request that wants it."""

    task: asyncio.Task[Answer]
    num_waiters: int = 0


class EncoderPool:
    def __init__(
        self,
        options: PoolOptions,
        link: LinkOptions,
        fingerprint: Fingerprint,
        local: "Encoder | None",
        registry: CollectorRegistry,
        *,
        hidden_size: int | None = None,
        trial: DecodeTrial | None = None,
    ) -> None:
        """`hidden_size` makes the check of a result's shape exact. `trial` keeps a crashing file from spreading."""
        self._local = local if options.local_encode else None
        self._trial = trial if options.encoder else None
        self._hidden_size = hidden_size
        self._value_bytes = 4 if fingerprint.dtype == "float32" else 2
        self._flights: dict[bytes, Flight] = {}
        self._credit_returned = asyncio.Event()
        self._credit_line = asyncio.Lock()  # first come, first served; only the head is woken
        self._fleet = Fleet(
            options.encoder, SharedKey(link), "encoder", fingerprint, lambda link: RemoteEncoder(link, self._check)
        )
        self._units = Counter("epd_pool_units", "Units encoded, by where.", ["where"], registry=registry)
        self._retries = Counter("epd_pool_retries", "Units that an encoder lost.", registry=registry)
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

    async def close(self) -> None:
        tasks = [flight.task for flight in self._flights.values()]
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
            self._flights[key] = Flight(asyncio.create_task(self._place(work, request_id)))
        flight = self._flights[key]
        flight.num_waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.num_waiters -= 1
            if not flight.num_waiters:
                del self._flights[key]
                flight.task.cancel()

    async def _place(self, work: Work, request_id: str) -> Answer:
        if self._trial:
            self._trial.refuse_if_known(work)
        answer = await self._encode_remotely(work, request_id) or await self._encode_locally(work, request_id)
        self._units.labels(answer[1]).inc()
        return answer

    async def _encode_remotely(self, work: Work, request_id: str) -> Answer | None:
        unit, trial = work.unit, self._trial
        tried: list[RemoteEncoder] = []
        while True:
            encoders = self._untried(tried)
            # The file may be what ended the last attempt. It gets a second encoder untested only if a third remains.
            if trial and tried and (len(tried) > 1 or len(encoders) < 2):
                await trial.decode(work, request_id)
                trial = None
                continue
            if not encoders or len(tried) == MAX_REMOTE_ATTEMPTS:
                return None
            if not (encoders := [encoder for encoder in encoders if encoder.has_credit(unit)]):
                await self._wait_for_credit(unit, tried)
                continue
            encoder = self._fleet.choose(encoders, unit.key, unit.tower, max(unit.cost, 1))
            try:
                encoded = await encoder.encode(work, request_id)
            except Lost as error:
                logger.warning("%s: the encoder at %s lost a unit: %s", request_id, encoder.link.address, error)
                self._retries.inc()
                tried.append(encoder)
            else:
                self._fleet.remember(unit.key, encoder)
                return encoded.data, "cached" if encoded.cached else "remote"
            finally:
                self._credit_returned.set()

    def _untried(self, tried: list[RemoteEncoder]) -> list[RemoteEncoder]:
        return [encoder for encoder in self._fleet.ready() if encoder not in tried]

    async def _wait_for_credit(self, unit: Unit, tried: list[RemoteEncoder]) -> None:
        async with self._credit_line:
            while (encoders := self._untried(tried)) and not any(encoder.has_credit(unit) for encoder in encoders):
                self._credit_returned.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BEAT_SECONDS):  # a new encoder brings credit too
                        await self._credit_returned.wait()

    async def _encode_locally(self, work: Work, request_id: str) -> Answer:
        if self._local is None:
            raise Unavailable("No encoder can take this request's media, and local encoding is off.")
        encoded = self._local.lookup(work.unit.key) or await asyncio.wrap_future(
            self._local.submit(work.unit, work.source, request_id)
        )
        return encoded.data, "cached" if encoded.cached else "local"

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
