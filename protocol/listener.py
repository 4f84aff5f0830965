"""A worker's end of the wire: one ROUTER socket that lets only proven, matching callers through."""

import asyncio
import hmac
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import msgspec
import zmq
import zmq.asyncio

from protocol.errors import SetupError
from protocol.framing import MAX_PAYLOAD_BYTES, Payload, ProtocolError, pack, send_now, unpack
from protocol.keys import SharedKey
from protocol.messages import Attach, Challenge, Credit, Hello, Message, Part, Ping, Proof, Refusal, TryNixl, Welcome
from protocol.options import Transport
from protocol.transport.channel import NUM_STRIPES, Channel
from protocol.transport.memory import allocate_private
from protocol.transport.parts import MAX_PARTS, Assembly, dispatch
from protocol.transport.port import PayloadPort
from protocol.units import Fingerprint

logger = logging.getLogger(__name__)

MAX_HANDSHAKES = 1024
Send = Callable[[Message, Payload | None], None]


class Session(Protocol):
    """What a worker keeps for one accepted caller."""

    def handle(self, message: Message, payload: memoryview | None) -> None:
        """Must not block. `ProtocolError` ends the session."""

    def beat(self) -> None:
        """Send a `Status`."""

    def close(self) -> None: ...


S = TypeVar("S", bound=Session)


@dataclass
class _Peer:
    """An accepted caller's payloads, in both directions."""

    nonces: bytes
    assembly: Assembly = field(default_factory=partial(Assembly, allocate_private))
    channel: Channel | None = None
    is_attached: bool = False  # whether the caller has the channel too


class Listener(Generic[S]):
    def __init__(
        self,
        bind: str,
        key: SharedKey,
        stage: str,
        fingerprint: Fingerprint,
        credit: Credit,
        open_session: Callable[[Send], S],
        transport: Transport = "auto",
        payload_port: int | None = None,
    ) -> None:
        self.address = key.bindable(bind)
        self.sessions: dict[bytes, S] = {}  # by routing id
        self._key = key
        self._stage = stage
        self._fingerprint = fingerprint
        self._credit = credit
        self._open_session = open_session
        self._nonces: dict[bytes, bytes] = {}  # of handshakes under way
        self._peers: dict[bytes, _Peer] = {}
        self._port = PayloadPort(self.address, transport, payload_port, encrypt=key.encrypt)
        self._context = zmq.asyncio.Context()
        router = self._context.socket(zmq.ROUTER)
        self._socket = router
        router.router_mandatory = True  # or a full or vanished caller loses replies in silence
        router.sndhwm = MAX_PARTS * credit.num_jobs  # out of reach for a caller that reads its replies
        router.maxmsgsize = MAX_PAYLOAD_BYTES
        router.heartbeat_ivl = 5_000
        router.heartbeat_timeout = 30_000  # frees the work of a partitioned caller
        router.ipv6 = self.address.is_ipv6
        key.protect(router, "worker")
        try:
            router.bind(str(self.address))
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"Cannot listen on {bind}: {zmq.strerror(error.errno or 0)}.") from None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._port.run(self._admit_channel))
            await self._receive()

    def beat(self) -> None:
        """Call every `link.BEAT_SECONDS`. A failed send is also how a caller's departure is noticed."""
        self._restore_socket_file()
        for session in list(self.sessions.values()):
            session.beat()

    def close(self) -> None:
        for caller in list(self.sessions):
            self._drop(caller)
        self._socket.close(linger=0)
        self._context.term()
        self._port.close()

    def _restore_socket_file(self) -> None:
        """Systems clean their temporary folder. Open connections outlive that, but nobody could make another."""
        path = Path(self.address.host)
        if self.address.port is not None or self.address.host.startswith("@"):  # TCP, or an abstract socket
            return
        with suppress(OSError, zmq.ZMQError):
            if not path.exists() and path.parent.stat().st_uid == os.geteuid():
                self._socket.bind(str(self.address))
                logger.warning("%s was removed. Listening there again.", path)

    async def _receive(self) -> None:
        while True:
            route, *frames = await self._socket.recv_multipart(copy=False)
            try:
                self._handle(route.bytes, *unpack(frames))
            except ProtocolError as error:
                logger.warning("Refused a caller: %s", error)
                self._send(route.bytes, Refusal(str(error)))
                self._drop(route.bytes)
            await asyncio.sleep(0)  # a ready socket never yields, and heartbeats must go out under a flood

    def _handle(self, caller: bytes, message: Message, payload: memoryview | None) -> None:
        if (peer := self._peers.get(caller)) is None:
            return self._shake_hands(caller, message)
        match message:
            case Ping():
                self._send(caller, message)
            case Attach() if not peer.is_attached:
                while peer.channel and len(peer.channel.stripes) > message.num_stripes:
                    peer.channel.stripes.pop().close()  # the caller gave it up
                peer.is_attached = True
            case TryNixl() if self._port.offer.nixl and peer.channel and not peer.is_attached:
                peer.channel.send_through_nixl()
            case Part():
                peer.assembly.add_part(message, payload)
            case _:
                self.sessions[caller].handle(message, peer.assembly.take(payload))

    def _admit_channel(self, proof: bytes, connection: socket.socket) -> bytes | None:
        for peer in self._peers.values():
            place = 1 + len(peer.channel.stripes) if peer.channel else 0
            expected = self._key.channel_proof("caller", peer.nonces, place)
            if peer.is_attached or place > NUM_STRIPES or not hmac.compare_digest(proof, expected):
                continue
            if peer.channel:
                peer.channel.stripes.append(Channel(connection))
            else:
                peer.channel = Channel(connection)
            return self._key.channel_proof("worker", peer.nonces, place)
        return None

    def _shake_hands(self, caller: bytes, message: Message) -> None:
        nonces = self._nonces.pop(caller, None)
        if isinstance(message, Hello):
            if len(self._nonces) >= MAX_HANDSHAKES:
                del self._nonces[next(iter(self._nonces))]
            nonce = os.urandom(32)
            self._nonces[caller] = message.nonce + nonce
            self._send(caller, Challenge(nonce))
            return
        if nonces is None or not isinstance(message, Proof):
            # Not logged: a worker that wakes from a freeze finds a queue of these, from a caller that has left.
            return self._send(caller, Refusal(f"{type(message).__name__} came outside a session"))
        # The caller proves itself first: a stranger learns neither the fingerprint nor anything made from the key.
        if not hmac.compare_digest(message.mac, self._key.proof("caller", nonces)):
            raise ProtocolError("the shared keys differ, or only one side has one")
        ours = {"stage": self._stage, **msgspec.structs.asdict(self._fingerprint)}
        theirs = {"stage": message.stage, **msgspec.structs.asdict(message.fingerprint)}
        if differences := [
            f"{name} is {value!r} on the {self._stage} and {theirs[name]!r} on its caller"
            for name, value in ours.items()
            if value != theirs[name]
        ]:
            raise ProtocolError("; ".join(differences))
        self._send(caller, Welcome(self._key.proof("worker", nonces), self._credit, self._port.offer))
        self._peers[caller] = _Peer(nonces)
        self.sessions[caller] = self._open_session(partial(self._send, caller))
        self.sessions[caller].beat()
        logger.debug("Accepted a caller (%d connected)", len(self.sessions))

    def _send(self, caller: bytes, message: Message, payload: Payload | None = None) -> None:
        peer = self._peers.get(caller)
        channel = peer.channel if peer and peer.is_attached else None
        for outgoing in dispatch(message, payload, channel):
            if not send_now(self._socket, [caller, *pack(*outgoing)]):
                # Gone, or not reading. Dropped later, so that no session is closed in mid-call.
                asyncio.get_running_loop().call_soon(self._drop, caller)
                return

    def _drop(self, caller: bytes) -> None:
        if session := self.sessions.pop(caller, None):
            session.close()
            if channel := self._peers.pop(caller).channel:
                channel.close()
            logger.debug("A caller left (%d connected)", len(self.sessions))
