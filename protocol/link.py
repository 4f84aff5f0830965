"""A caller's end of the wire: one DEALER socket, for one connection to one worker."""

import asyncio
import hmac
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
from protocol.messages import Challenge, Credit, Hello, Message, Ping, Proof, Refusal, Status, Welcome
from protocol.units import Fingerprint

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
        self.credit = Credit(0, 0)
        self.status = Status()
        self._round_trips: deque[float] = deque(maxlen=6)
        self._key = key
        self._socket = socket = context.socket(zmq.DEALER)
        socket.routing_id = os.urandom(16).hex().encode()  # names the session, so it must not be guessable
        socket.reconnect_ivl = -1
        socket.linger = 0
        socket.sndhwm = socket.rcvhwm = 0  # credits bound both queues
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

    def send(self, message: Message, payload: Payload | None = None) -> None:
        """Never blocks. It fails only when the connection has ended, which `receive` reports."""
        if not self._socket.closed:
            send_now(self._socket, pack(message, payload))

    async def receive(self) -> tuple[Message, memoryview | None]:
        """Raises `Lost` or `ProtocolError`, after which the link can only be closed."""
        await asyncio.sleep(0)  # a ready socket never yields
        for _ in range(MAX_SILENT_BEATS):
            ready = dict(await self._poller.poll(int(BEAT_SECONDS * 1000)))
            if self._socket in ready:
                try:
                    message, payload = unpack(await self._socket.recv_multipart(zmq.DONTWAIT, copy=False))
                except zmq.Again:  # the connection ended since the poll
                    continue
                if isinstance(message, Refusal):
                    raise ProtocolError(message.reason)
                if isinstance(message, Ping):
                    self._round_trips.append(max(0.0, time.monotonic() - message.sent_at))
                    continue
                if isinstance(message, Status):
                    self.send(Ping(time.monotonic()))
                return message, payload
            if self._ended in ready:
                event = parse_monitor_message(await self._ended.recv_multipart())["event"]
                raise Lost("nothing listens there" if event == zmq.EVENT_CLOSED else CLOSED)
        raise Lost(f"it was silent for {MAX_SILENT_BEATS * BEAT_SECONDS:g} s")

    def close(self) -> None:
        self._socket.disable_monitor()
        self._ended.close(linger=0)
        self._socket.close()

    async def _expect(self, kind: type[M]) -> M:
        message, _ = await self.receive()
        if not isinstance(message, kind):
            raise ProtocolError(f"{type(message).__name__} came in place of {kind.__name__}")
        return message
