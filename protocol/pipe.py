"""Framing on the socket pair between a language service's front and its engine: a length, then msgpack.

The pair is private to the two processes, and each sees the other's death as the end of the stream. Embeddings and
cache pages cross a second pair, as a `Channel`, and their messages come with empty `data`.
"""

import asyncio
import socket

import msgspec

from protocol.generation import Fill, Pages, Provide, Report
from protocol.transport.channel import Channel

_HEADER_BYTES = 8


def frame(message: msgspec.Struct) -> bytearray:
    buffer = bytearray(_HEADER_BYTES)
    msgspec.msgpack.Encoder().encode_into(message, buffer, _HEADER_BYTES)
    buffer[:_HEADER_BYTES] = (len(buffer) - _HEADER_BYTES).to_bytes(_HEADER_BYTES, "little")
    return buffer


def carriers(message: msgspec.Struct) -> list[Provide | Pages]:
    """The parts of a message that have a payload."""
    match message:
        case Provide():
            return [message]
        case Fill():
            return [message.pages]
        case Report():
            return [output.pages for output in message.outputs if output.pages]
    return []


def send_payloads(message: msgspec.Struct, channel: Channel) -> None:
    """Takes them out of the message."""
    for carrier in carriers(message):
        channel.send(carrier.data)
        carrier.data = memoryview(b"")


def receive(connection: socket.socket) -> bytearray:
    """Blocks for one frame. Raises EOFError once the other side has gone."""
    return _receive(connection, int.from_bytes(_receive(connection, _HEADER_BYTES), "little"))


async def receive_async(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_HEADER_BYTES), "little"))


def receive_into(connection: socket.socket, buffer: memoryview) -> None:
    """Blocks until it is full of bytes that have no frame."""
    rest = buffer.cast("B")
    while rest:
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise EOFError
        rest = rest[count:]


def _receive(connection: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    receive_into(connection, memoryview(buffer))
    return buffer
