"""A caller's end of the wire: one DEALER socket, for one connection to one worker."""

import asyncio
import hmac
import logging
import os
import time
from collections import deque
from typing import TypeVar

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from protocol.addresses import Address
from protocol.framing import MAX_PAYLOAD_BYTES, Payload, ProtocolError, pack, send_now, unpack
from protocol.keys import SharedKey
from protocol.messages import (
    Attach,
    Challenge,
    Credit,
    Hello,
    Message,
    Offer,
    Parcel,
    Part,
    Ping,
    Proof,
    Refusal,
    Status,
    TryNixl,
    Welcome,
)
from protocol.transport import nixl
from protocol.transport.channel import NUM_STRIPES, Channel
from protocol.transport.memory import allocate
from protocol.transport.parts import Assembly, dispatch
from protocol.transport.port import dial
from protocol.units import Fingerprint

logger = logging.getLogger(__name__)

BEAT_SECONDS = 0.5
MAX_SILENT_BEATS = 12  # counted, not timed: a pause in this process must not condemn its workers
CLOSED = "it closed the connection"

M = TypeVar("M", bound=Message)


class Lost(Exception):
    """A worker will not answer. Its work can be tried elsewhere."""


class Link:
    """It never reconnects, so nothing sent on one connection can arrive on another, before its handshake."""

    def __init__(self, context: zmq.asyncio.Context, address: Address, key: SharedKey) -> None:
        self.address = address
        self.credit = Credit(num_jobs=0, num_bytes=0)
        self.status = Status()
        self._round_trips: deque[float] = deque(maxlen=6)
        self._key = key
        self._assembly = Assembly(allocate)
        self._channel: Channel | None = None
        self._is_attached = False
        self._dialing: asyncio.Task[None] | None = None
        socket = context.socket(zmq.DEALER)
        self._socket = socket
        socket.routing_id = os.urandom(16).hex().encode()  # names the session, so it must not be guessable
        socket.reconnect_ivl = -1
        socket.linger = 0
        socket.hwm = 0  # no limit on either queue: credits bound both
        socket.maxmsgsize = MAX_PAYLOAD_BYTES
        socket.ipv6 = address.is_ipv6
        key.protect(socket, "caller")
        self._ended = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._poller = zmq.asyncio.Poller()
        self._poller.register(socket, zmq.POLLIN)
        self._poller.register(self._ended, zmq.POLLIN)

    @property
    def round_trip(self) -> float:
        """Seconds. The least of the recent ones, because the others include waits for a busy event loop."""
        return min(self._round_trips, default=0.0)

    @property
    def transport(self) -> str:
        """How the worker's payloads come."""
        return self._channel.transport if self._channel and self._is_attached else "ZMQ"

    @property
    def is_local(self) -> bool:
        """Whether the worker is on this host, where no payload is slow to arrive."""
        return self._channel is not None and self._channel.is_local

    async def open(self, stage: str, fingerprint: Fingerprint) -> None:
        try:
            self._socket.connect(str(self.address))
        except zmq.ZMQError as error:
            raise Lost(str(error)) from None
        nonces = os.urandom(32)
        self.send(Hello(nonces))
        try:
            nonces += (await self._expect(Challenge)).nonce
        except Lost as error:
            if str(error) != CLOSED:
                raise
            raise Lost(f"{CLOSED} at once; --encrypt and the shared key must be the same on both sides") from None
        sent_at = time.monotonic()
        self.send(Proof(self._key.proof("caller", nonces), stage, fingerprint))
        welcome = await self._expect(Welcome)
        if not hmac.compare_digest(welcome.mac, self._key.proof("worker", nonces)):
            raise ProtocolError("it did not prove the shared key")
        self._round_trips.append(time.monotonic() - sent_at)
        self.credit = welcome.credit
        self.status = await self._expect(Status)
        self._dialing = asyncio.create_task(self._attach(welcome.offer, nonces))  # a firewall may hold it up

    def send(self, message: Message, payload: Payload | None = None) -> None:
        """Never blocks. It fails only when the connection has ended, which `receive` reports."""
        if self._socket.closed:
            return
        for outgoing in [(message, payload)] if self.is_local else dispatch(message, payload):
            send_now(self._socket, pack(*outgoing))

    async def receive(self) -> tuple[Message, memoryview | None]:
        """Raises `Lost` or `ProtocolError`, after which the link can only be closed."""
        while True:
            message, payload = await self._receive_frames()
            match message:
                case Refusal():
                    raise ProtocolError(message.reason)
                case Ping():
                    self._round_trips.append(max(0.0, time.monotonic() - message.sent_at))
                case Part():
                    self._assembly.add_part(message, payload)
                case Parcel():
                    self._assembly.add_whole(await self._receive_parcel())
                case _:
                    if isinstance(message, Status):
                        self.send(Ping(time.monotonic()))
                    return message, self._assembly.take(payload)

    def close(self) -> None:
        if self._dialing:
            self._dialing.cancel()
        if self._channel:
            self._channel.close()
        self._socket.disable_monitor()
        self._ended.close(linger=0)
        self._socket.close()

    async def _attach(self, offer: Offer, nonces: bytes) -> None:
        self._channel = await self._dial(offer, nonces, place=0)
        if self._channel is None:
            if offer.port is not None:
                logger.warning("Port %d of %s cannot be reached (--payload-port)", offer.port, self.address.host)
        elif offer.nixl:
            await self._try_nixl(self._channel)
        elif not self._channel.is_local:
            await self._add_stripes(self._channel, offer, nonces)
        if self._channel:
            self._is_attached = True
            self.send(Attach(len(self._channel.stripes)))
        logger.info("Results from %s come through %s", self.address, self.transport)

    async def _dial(self, offer: Offer, nonces: bytes, place: int) -> Channel | None:
        ours = self._key.channel_proof("caller", nonces, place)
        theirs = self._key.channel_proof("worker", nonces, place)
        if connection := await dial(self.address, offer, ours=ours, theirs=theirs):
            return Channel(connection, patience=MAX_SILENT_BEATS * BEAT_SECONDS)
        return None

    async def _add_stripes(self, channel: Channel, offer: Offer, nonces: bytes) -> None:
        for place in range(1, NUM_STRIPES + 1):
            if (stripe := await self._dial(Offer(port=offer.port), nonces, place)) is None:
                return
            channel.stripes.append(stripe)

    async def _try_nixl(self, channel: Channel) -> None:
        """Its agents take seconds to start, and results come over ZMQ meanwhile, and after a failure."""
        if not nixl.is_installed():
            return logger.warning("%s offers NIXL, which is not installed here: %s", self.address, nixl.INSTALL)
        self.send(TryNixl())
        try:
            await channel.receive_through_nixl()
        except OSError as error:
            logger.warning("%s cannot be reached through NIXL: %s", self.address, error)
            channel.close()
            self._channel = None

    async def _receive_frames(self) -> tuple[Message, memoryview | None]:
        await asyncio.sleep(0)  # a ready socket never yields
        for _ in range(MAX_SILENT_BEATS):
            ready = dict(await self._poller.poll(int(BEAT_SECONDS * 1000)))
            if self._socket in ready:
                try:
                    return unpack(await self._socket.recv_multipart(zmq.DONTWAIT, copy=False))
                except zmq.Again:  # the connection ended since the poll
                    continue
            if self._ended in ready:
                event = parse_monitor_message(await self._ended.recv_multipart())["event"]
                raise Lost("nothing listens there" if event == zmq.EVENT_CLOSED else CLOSED)
        raise Lost(f"it was silent for {MAX_SILENT_BEATS * BEAT_SECONDS:g} s")

    async def _receive_parcel(self) -> memoryview:
        if self._channel is None:
            raise ProtocolError("it used a channel that was not opened")
        try:
            return await self._channel.receive_async()
        except OSError as error:
            raise Lost(f"a payload did not arrive: {error}") from None

    async def _expect(self, kind: type[M]) -> M:
        message, _ = await self.receive()
        if not isinstance(message, kind):
            raise ProtocolError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message
