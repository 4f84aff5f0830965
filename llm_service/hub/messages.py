"""Messages between the hub and its fronts, beside those that it relays to and from the engine."""

import asyncio
import socket
from contextlib import suppress
from typing import Any, Literal

import msgspec

from llm_service.api.options import ApiOptions
from llm_service.hub.exposition import Family
from llm_service.stage import StageOptions
from protocol import pipe
from protocol.generation import Failed, Ready, Report, ToEngine
from protocol.transport.channel import Channel
from protocol.units import Unit


class Launch(msgspec.Struct, tag=True):
    """The first message to a front. It answers `Loaded`, and serves once the engine's `Ready` comes."""

    stage: StageOptions
    api: ApiOptions
    dtype: str
    log_level: int
    place: int  # among the fronts
    rank_pids: list[int]
    listener_descriptor: int
    ledger_descriptor: int


class Loaded(msgspec.Struct, tag=True):
    pass


class PoolStatus(msgspec.Struct, tag=True):
    """The hub's heartbeat. A front sends it straight back."""

    num_encoders: int = 0
    can_encode: bool = False


class Hold(msgspec.Struct, tag=True):
    """A source, which the hub keeps until its `Release`."""

    source: bytes
    data: memoryview


class Release(msgspec.Struct, tag=True):
    source: bytes


class Encode(msgspec.Struct, tag=True):
    job: int
    unit: Unit
    part: str
    request_id: str


class Cancel(msgspec.Struct, tag=True):
    job: int


class Result(msgspec.Struct, tag=True):
    job: int
    origin: Literal["remote", "local", "cached"]
    data: memoryview


class Failure(msgspec.Struct, tag=True):
    job: int
    reason: str
    bad_media: bool


class Scrape(msgspec.Struct, tag=True):
    """From a front, it asks for the metrics of all processes. From the hub, for that front's own."""

    job: int


class Scraped(msgspec.Struct, tag=True):
    job: int
    families: list[Family]


ToHub = ToEngine | Loaded | PoolStatus | Hold | Release | Encode | Cancel | Scrape | Scraped
ToFront = Launch | Ready | Report | Failed | PoolStatus | Result | Failure | Scrape | Scraped


class Line:
    """One end of the two socket pairs between the hub and a front: one for messages, and one for their payloads."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, channel: Channel, kind: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._channel = channel
        self._decoder = msgspec.msgpack.Decoder(kind)

    @classmethod
    async def open(cls, messages: socket.socket, payloads: socket.socket, *, receives: Any) -> "Line":
        reader, writer = await asyncio.open_connection(sock=messages)
        return cls(reader, writer, Channel(payloads), receives)

    def send(self, message: ToHub | ToFront) -> None:
        if self._writer.is_closing():
            return
        for carrier in _carriers(message):
            self._channel.send(carrier.data)
            carrier.data = memoryview(b"")
        self._writer.write(pipe.frame(message))

    async def receive(self) -> Any:
        """None once the other end has gone."""
        with suppress(EOFError, ConnectionError):
            message = self._decoder.decode(await pipe.receive_async(self._reader))
            for carrier in _carriers(message):
                carrier.data = await self._channel.receive_async()
            return message
        return None

    def close(self) -> None:
        self._writer.close()
        self._channel.close()


def _carriers(message: msgspec.Struct) -> list[Any]:
    return [message] if isinstance(message, Hold | Result) else pipe.carriers(message)
