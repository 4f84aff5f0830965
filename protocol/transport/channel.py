"""A stream socket that carries payloads in order, on threads of its own.

Over a Unix socket a payload crosses as the descriptor of its shared memory. Over TCP its bytes are read straight into
shared memory, and a large one's over several connections at once, since one core cannot fill a fast link. Either way it
can be passed on to an engine without a copy.
"""

import asyncio
import itertools
import logging
import math
import socket
import struct
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from protocol.framing import MAX_PAYLOAD_BYTES, Payload
from protocol.transport import nixl
from protocol.transport.memory import MIN_SHARED_BYTES, adopt, allocate, descriptor_of, share, would_copy

logger = logging.getLogger(__name__)

_HEADER = struct.Struct("<Q?")  # the payload's size, and whether a descriptor stands for its bytes
NUM_STRIPES = 3  # TCP connections beside a channel's first
MIN_STRIPED_BYTES = 1 << 20
_WAIT_SECONDS = 0.5
_WAIT = struct.pack("ll", 0, int(_WAIT_SECONDS * 1e6))  # as a timeval


class Channel:
    def __init__(self, connection: socket.socket, patience: float | None = None) -> None:
        """`receive` gives up after `patience` seconds without a byte. They are counted, not timed, as a link's are."""
        self.is_local = connection.family == socket.AF_UNIX
        self.stripes: list[Channel] = []  # the same at both ends, before the first payload
        self._connection = connection
        self._patience = patience
        self._writer: nixl.Writer | None = None
        self._reader: nixl.Reader | None = None
        self._sending = ThreadPoolExecutor(max_workers=1, thread_name_prefix="payloads out")
        self._receiving = ThreadPoolExecutor(max_workers=1, thread_name_prefix="payloads in")
        self._last_queued: Future[None] | None = None
        connection.setblocking(True)
        if patience is not None:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _WAIT)

    @property
    def transport(self) -> str:
        if self._reader or self._writer:
            return "NIXL"
        return "shared memory" if self.is_local else "a socket of their own"

    def send_through_nixl(self) -> None:
        """Sends a trial, for the other end's `receive_through_nixl`. That end then sends nothing."""
        if self._writer is None:
            self._writer = nixl.Writer(self._connection)
            self.send(bytes(MIN_SHARED_BYTES))

    async def receive_through_nixl(self) -> None:
        """Returns once the trial has come. Raises `OSError`, as `receive` does."""
        patience = self._patience
        self._patience = nixl.START_SECONDS
        self._reader = nixl.Reader(self._connection, self._fill)
        await self.receive_async()
        self._patience = patience

    def send(self, payload: Payload) -> None:
        """Never blocks. A failure ends the channel, which the receiver reports."""
        payload = memoryview(payload)
        is_next = self._last_queued is None or self._last_queued.done()
        if self.is_local and is_next and self._pass_descriptor(payload, socket.MSG_DONTWAIT):
            return  # sooner than a thread could wake
        self._last_queued = self._sending.submit(self._send, payload)

    def receive(self) -> memoryview:
        """Blocks for the next payload. Raises `OSError`, after which the channel can only be closed."""
        header, descriptors = self._receive_header()
        num_bytes, is_shared = _HEADER.unpack(header)
        if descriptors:
            return adopt(descriptors[0], num_bytes)
        if is_shared:
            raise OSError("this process has too many open files to take shared memory")
        if num_bytes > MAX_PAYLOAD_BYTES:
            raise OSError(f"a payload has {num_bytes} bytes")
        payload = allocate(num_bytes)
        if self._reader:
            self._reader.read(payload, self._patience or math.inf)
        else:
            own, others = self._split(payload)
            filling = [stripe._receiving.submit(stripe._fill, part) for stripe, part in others]
            self._fill(own)
            for future in filling:
                future.result()
        return payload

    async def receive_async(self) -> memoryview:
        if self.is_local and self._has_descriptor_come() and not would_copy(self._connection.fileno()):
            return self.receive()
        return await asyncio.get_running_loop().run_in_executor(self._receiving, self.receive)

    def close(self) -> None:
        self._shut_down()  # which wakes the threads
        self._sending.shutdown(cancel_futures=True)
        self._receiving.shutdown(cancel_futures=True)
        self._connection.close()
        for stripe in self.stripes:
            stripe.close()
        if self._reader:
            self._reader.close()
        if self._writer:
            self._writer.close()

    def _send(self, payload: memoryview) -> None:
        try:
            if self.is_local and len(payload) >= MIN_SHARED_BYTES and self._pass_descriptor(share(payload)):
                return
            self._connection.sendall(_HEADER.pack(len(payload), False))
            if self._writer:
                self._writer.write(payload)
            else:
                own, others = self._split(payload)
                for stripe, part in others:
                    stripe._sending.submit(stripe._send_part, part)
                self._connection.sendall(own)
        except (OSError, MemoryError) as error:
            if not isinstance(error, ConnectionError):
                logger.warning("A payload could not be sent: %r", error)
            self._shut_down()

    def _send_part(self, part: memoryview) -> None:
        try:
            self._connection.sendall(part)
        except OSError:
            self._shut_down()

    def _split(self, payload: memoryview) -> tuple[memoryview, list[tuple["Channel", memoryview]]]:
        """This connection's part, and each stripe's."""
        if len(payload) < MIN_STRIPED_BYTES:
            return payload, []
        size = math.ceil(len(payload) / (1 + len(self.stripes)))
        others = [(stripe, payload[place * size :][:size]) for place, stripe in enumerate(self.stripes, start=1)]
        return payload[:size], others

    def _pass_descriptor(self, payload: memoryview, flags: int = 0) -> bool:
        if (descriptor := descriptor_of(payload)) is None:
            return False
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor)
        try:
            self._connection.sendmsg([_HEADER.pack(len(payload), True)], [rights], flags)  # `send_fds` drops its flags
        except OSError:  # the system limits the descriptors that one user has on their way
            return False
        return True

    def _has_descriptor_come(self) -> bool:
        try:
            header = self._connection.recv(_HEADER.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return len(header) == _HEADER.size and _HEADER.unpack(header)[1]

    def _receive_header(self) -> tuple[bytearray, list[int]]:
        for num_waits in itertools.count(1):
            try:
                start, descriptors, _, _ = socket.recv_fds(self._connection, _HEADER.size, maxfds=1)
                break
            except BlockingIOError:
                self._check_patience(num_waits)
        header = bytearray(start.ljust(_HEADER.size))
        self._fill(memoryview(header)[len(start) :])
        return header, descriptors

    def _fill(self, rest: memoryview) -> None:
        num_waits = 0
        while rest:
            try:
                count = self._connection.recv_into(rest, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                num_waits += 1
                self._check_patience(num_waits)
                continue
            if not count:
                raise ConnectionError("the connection closed")
            rest = rest[count:]
            num_waits = 0

    def _check_patience(self, num_waits: int) -> None:
        if self._patience is not None and num_waits * _WAIT_SECONDS >= self._patience:
            raise TimeoutError(f"no byte came for {self._patience:g} s")

    def _shut_down(self) -> None:
        for stripe in self.stripes:
            stripe._shut_down()
        if self._reader:
            self._reader.is_stopped = True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
