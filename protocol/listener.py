"""A worker's end of the wire: one ROUTER socket that lets only proven, matching callers through."""

import asyncio
import hmac
import logging
import os
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import msgspec
import zmq
import zmq.asyncio

from protocol.errors import SetupError
from protocol.framing import MAX_PAYLOAD_BYTES, Payload, ProtocolError, pack, send_now, unpack
from protocol.keys import SharedKey
from protocol.messages import Challenge, Credit, Hello, Message, Ping, Proof, Refusal, Welcome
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


class Listener(Generic[S]):
    def __init__(
        self,
        bind: str,
        key: SharedKey,
        stage: str,
        fingerprint: Fingerprint,
        credit: Credit,
        open_session: Callable[[Send], S],
    ) -> None:
        self.address = key.bindable(bind)
        self.sessions: dict[bytes, S] = {}  # by routing id
        self._key, self._stage, self._fingerprint, self._credit = key, stage, fingerprint, credit
        self._open_session = open_session
        self._nonces: dict[bytes, bytes] = {}  # of handshakes under way
        self._context = zmq.asyncio.Context()
        self._socket = socket = self._context.socket(zmq.ROUTER)
        socket.router_mandatory = True  # or a full or vanished caller loses replies in silence
        socket.sndhwm = 8 * credit.num_jobs  # out of reach for a caller that reads its replies
        socket.maxmsgsize = MAX_PAYLOAD_BYTES
        socket.heartbeat_ivl, socket.heartbeat_timeout = 5_000, 30_000  # frees the work of a partitioned caller
        socket.ipv6 = self.address.is_ipv6
        key.protect(socket, "worker")
        try:
            socket.bind(str(self.address))
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"Cannot listen on {bind}: {zmq.strerror(error.errno or 0)}.") from None

    async def run(self) -> None:
        while True:
            route, *frames = await self._socket.recv_multipart(copy=False)
            caller = route.bytes
            try:
                message, payload = unpack(frames)
                if caller not in self.sessions:
                    self._shake_hands(caller, message)
                elif isinstance(message, Ping):
                    self._send(caller, message)
                else:
                    self.sessions[caller].handle(message, payload)
            except ProtocolError as error:
                logger.warning("Refused a caller: %s", error)
                self._send(caller, Refusal(str(error)))
                self._drop(caller)
            await asyncio.sleep(0)  # a ready socket never yields, and heartbeats must go out under a flood

    def beat(self) -> None:
        """Call every `link.BEAT_SECONDS`. A failed send is also how a caller's departure is noticed."""
        for session in list(self.sessions.values()):
            session.beat()

    def close(self) -> None:
        for caller in list(self.sessions):
            self._drop(caller)
        self._socket.close(linger=0)
        self._context.term()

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
        self._send(caller, Welcome(self._key.proof("worker", nonces), self._credit))
        self.sessions[caller] = self._open_session(lambda message, payload: self._send(caller, message, payload))
        self.sessions[caller].beat()
        logger.debug("Accepted a caller (%d connected)", len(self.sessions))

    def _send(self, caller: bytes, message: Message, payload: Payload | None = None) -> None:
        if not send_now(self._socket, [caller, *pack(message, payload)]):
            # Gone, or not reading. Dropped later, so that no session is closed in mid-call.
            asyncio.get_running_loop().call_soon(self._drop, caller)

    def _drop(self, caller: bytes) -> None:
        if session := self.sessions.pop(caller, None):
            session.close()
            logger.debug("A caller left (%d connected)", len(self.sessions))
