"""A message as ZMQ frames: the preamble, a msgpack header, and at most one raw payload that is never copied."""

import asyncio
import hashlib
import io
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import zmq
import zmq.asyncio

from protocol.messages import AnyMessage, Message

# The preamble is the same in every release, so that any two can tell each other their versions.
MAGIC = b"EPD"
VERSION = 3
MAX_HEADER_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = 1 << 31

Payload = bytes | memoryview
_DECODER = msgspec.msgpack.Decoder(AnyMessage)


class ProtocolError(Exception):
    """A peer sent something that it must not. The connection ends, and nothing else does."""


def pack(message: Message, payload: Payload | None = None) -> list[Payload]:
    frames: list[Payload] = [MAGIC + VERSION.to_bytes(2, "big"), msgspec.msgpack.encode(message)]
    return frames if payload is None else [*frames, payload]


def send_now(socket: zmq.asyncio.Socket, frames: list[Payload]) -> bool:
    """Whether ZMQ took the frames. It never waits, and holds their memory until they have left."""
    return asyncio.ensure_future(socket.send_multipart(frames, zmq.DONTWAIT, copy=False)).exception() is None


def unpack(frames: Sequence[Any]) -> tuple[Message, memoryview | None]:
    views = [memoryview(frame) for frame in frames]
    if not views or len(views[0]) != len(MAGIC) + 2 or views[0][: len(MAGIC)] != MAGIC:
        raise ProtocolError("the peer does not speak the epd protocol")
    version = int.from_bytes(views[0][len(MAGIC) :], "big")
    if version != VERSION:
        raise ProtocolError(f"protocol versions differ ({version} and {VERSION}): run one release on both sides")
    if len(views) not in (2, 3):
        raise ProtocolError(f"a message has {len(views)} frames")
    if len(views[1]) > MAX_HEADER_BYTES:
        raise ProtocolError(f"a header has {len(views[1])} bytes")
    payload = views[2] if len(views) == 3 else None
    try:
        return _DECODER.decode(views[1]), payload
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"a header is malformed: {str(error)[:200]}") from None


def verified(name: bytes, payload: memoryview) -> bytes | None:
    """A source, if it hashes to its name. Other bytes would put a wrong result in a cache, for every caller."""
    if hashlib.sha256(payload).digest() != name:
        return None
    return copied(payload)


def copied(payload: memoryview) -> bytes:
    """Without the GIL: `bytes` of a gigabyte holds it for so long that heartbeats are missed."""
    copy = io.BytesIO(bytes(len(payload)))
    np.copyto(np.frombuffer(copy.getbuffer(), np.uint8), np.frombuffer(payload, np.uint8))
    return copy.getvalue()
