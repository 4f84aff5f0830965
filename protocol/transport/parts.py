"""The choice of a payload's transport, and the one that always works: ZMQ frames.

A large payload goes ahead of its message, which then has no payload frame. In parts, it shows that its sender is alive
however slow the link is: ZMQ delivers nothing of a frame until all has come.
"""

from collections.abc import Callable, Iterator

from protocol.framing import MAX_PAYLOAD_BYTES, Payload, ProtocolError
from protocol.messages import Message, Parcel, Part
from protocol.transport.channel import Channel
from protocol.transport.memory import MIN_SHARED_BYTES

PART_BYTES = 256 << 10
MAX_PARTS = 1024  # a larger payload has larger parts


def dispatch(
    message: Message, payload: Payload | None, channel: Channel | None = None
) -> Iterator[tuple[Message, Payload | None]]:
    """What to send over ZMQ for a message. With a channel, the payload is sent over that."""
    if payload is not None and channel and len(payload) >= MIN_SHARED_BYTES:
        channel.send(payload)
        yield Parcel(), None
        yield message, None
    elif payload is not None and len(payload) > PART_BYTES:
        step = max(PART_BYTES, -(-len(payload) // MAX_PARTS))
        for start in range(0, len(payload), step):
            yield Part(len(payload)), memoryview(payload)[start : start + step]
        yield message, None
    else:
        yield message, payload


class Assembly:
    """The payload that has come ahead of its message."""

    def __init__(self, allocate: Callable[[int], memoryview]) -> None:
        self._allocate = allocate
        self._payload: memoryview | None = None
        self._num_missing = 0

    def add_part(self, part: Part, data: memoryview | None) -> None:
        if self._payload is None and part.num_bytes <= MAX_PAYLOAD_BYTES:
            self._payload = self._allocate(part.num_bytes)
            self._num_missing = part.num_bytes
        if self._payload is None or data is None or len(data) > self._num_missing:
            raise ProtocolError("a part does not fit its payload")
        start = len(self._payload) - self._num_missing
        self._payload[start : start + len(data)] = data
        self._num_missing -= len(data)

    def add_whole(self, payload: memoryview) -> None:
        self._payload = payload

    def take(self, own: memoryview | None) -> memoryview | None:
        """The payload of the message that has just come, whose `own` frame may hold it."""
        if self._num_missing:
            raise ProtocolError("a message came before all of its payload")
        payload = own if self._payload is None else self._payload
        self._payload = None
        return payload
