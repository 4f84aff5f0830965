"""How a link gets its channel: the worker offers a Unix socket and a TCP port, and the caller tries them in turn.

The Unix socket is abstract, so reaching it shows that both are on one host. Each side then sends a proof that is made
from the shared key and the link's handshake.
"""

import asyncio
import hmac
import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from protocol.addresses import Address
from protocol.errors import SetupError
from protocol.messages import Offer
from protocol.options import Transport
from protocol.transport import nixl

PROOF_BYTES = 32
DIAL_SECONDS = 10.0
_KEEPALIVE_SECONDS = 30  # or a firewall forgets a connection that carries no media for a while

# Gets a caller's proof and its connection. Returns the worker's proof if it keeps the connection.
Admit = Callable[[bytes, socket.socket], bytes | None]


class PayloadPort:
    def __init__(self, address: Address, transport: Transport, port: int | None, *, encrypt: bool) -> None:
        if transport == "nixl" and (encrypt or address.port is None):
            raise SetupError("--transport nixl needs a tcp:// address to --bind, and cannot be used with --encrypt.")
        if transport == "nixl" and not nixl.is_installed():
            raise SetupError(f"--transport nixl needs NIXL: {nixl.INSTALL}")
        self.offer = Offer(nixl=transport == "nixl")
        self._servers: list[socket.socket] = []
        if transport != "zmq" and address.port is not None and not encrypt:  # CURVE covers ZMQ alone
            try:
                self._servers.append(socket.create_server((address.host, port or 0), family=address.family))
            except (OSError, OverflowError) as error:
                raise SetupError(f"Cannot listen on --payload-port {port}: {error}.") from None
            self.offer.port = self._servers[-1].getsockname()[1]
        if transport == "auto" and sys.platform == "linux":
            self.offer.local_name = secrets.token_bytes(32)
            self._servers.append(socket.create_server(_abstract(self.offer.local_name), family=socket.AF_UNIX))

    async def run(self, admit: Admit) -> None:
        async with asyncio.TaskGroup() as tasks:
            for server in self._servers:
                tasks.create_task(_accept(server, admit, tasks))

    def close(self) -> None:
        for server in self._servers:
            server.close()


async def dial(address: Address, offer: Offer, *, ours: bytes, theirs: bytes) -> socket.socket | None:
    """A connection to the worker at `address`, if one that it offers can be reached and gives the proof `theirs`."""
    places: list[tuple[socket.AddressFamily, Any]] = []
    if offer.local_name is not None:
        places.append((socket.AF_UNIX, _abstract(offer.local_name)))
    if offer.port is not None and address.port is not None:
        places.append((address.family, (address.host, offer.port)))
    loop = asyncio.get_running_loop()
    for family, place in places:
        with suppress(OSError), ExitStack() as unless_proven:
            connection = unless_proven.enter_context(socket.socket(family))
            _prepare(connection)
            async with asyncio.timeout(DIAL_SECONDS):
                await loop.sock_connect(connection, place)
                await loop.sock_sendall(connection, ours)
                if hmac.compare_digest(await _read_proof(connection), theirs):
                    unless_proven.pop_all()
                    return connection
    return None


async def _accept(server: socket.socket, admit: Admit, tasks: asyncio.TaskGroup) -> None:
    server.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(server)
        except OSError:  # out of descriptors; the caller goes on over ZMQ
            await asyncio.sleep(1)
        else:
            tasks.create_task(_greet(connection, admit))


async def _greet(connection: socket.socket, admit: Admit) -> None:
    with suppress(OSError), ExitStack() as unless_proven:
        unless_proven.enter_context(connection)
        _prepare(connection)
        async with asyncio.timeout(DIAL_SECONDS):
            theirs = await _read_proof(connection)
        if ours := admit(theirs, connection):
            unless_proven.pop_all()
            connection.sendall(ours)  # it fits the empty buffer


async def _read_proof(connection: socket.socket) -> bytes:
    proof = b""
    while len(proof) < PROOF_BYTES:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, PROOF_BYTES - len(proof))):
            raise ConnectionError
        proof += more
    return proof


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)


def _abstract(name: bytes) -> Any:
    return f"\0epd-{name.hex()}"
