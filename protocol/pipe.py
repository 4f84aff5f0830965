"""Framing on the socket pair between a language service's front and its engine: a length, then msgpack.

The pair is private to the two processes, and each sees the other's death as the end of the stream.
"""

import asyncio
import socket

import msgspec

_HEADER_BYTES = 8


def frame(message: msgspec.Struct) -> bytearray:
    buffer = bytearray(_HEADER_BYTES)
    msgspec.msgpack.Encoder().encode_into(message, buffer, _HEADER_BYTES)
    buffer[:_HEADER_BYTES] = (len(buffer) - _HEADER_BYTES).to_bytes(_HEADER_BYTES, "little")
    return buffer


def receive(connection: socket.socket) -> bytearray:
    """Blocks for one frame. Raises EOFError once the other side has gone."""
    return _receive(connection, int.from_bytes(_receive(connection, _HEADER_BYTES), "little"))


async def receive_async(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_BYTES), "little"))


def _receive(connection: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]
    return buffer
