"""The headers that cross a socket between stages. docs/protocol.md shows them in order.

Any change to these types needs a new `framing.VERSION`.
"""

from typing import Annotated, Literal

import msgspec

from protocol.generation import PageRun, Span
from protocol.units import Fingerprint, Unit

Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
RequestId = Annotated[str, msgspec.Meta(max_length=256)]
State = Literal["ready", "draining", "stalled"]


class Message(msgspec.Struct, tag=True):
    pass


# Every kind of worker: the handshake, then the heartbeat.


class Hello(Message):
    nonce: Bytes32


class Challenge(Message):
    nonce: Bytes32


class Proof(Message):
    mac: Bytes32
    stage: str  # the kind of worker that the caller expects
    fingerprint: Fingerprint


class Credit(msgspec.Struct, frozen=True):
    """A caller may add work while it has fewer than this many jobs, and bytes, unanswered."""

    num_jobs: Count
    num_bytes: Count


class Offer(msgspec.Struct):
    """Where a caller may open a channel for the worker's payloads."""

    local_name: Bytes32 | None = None  # of a Unix socket
    port: Annotated[int, msgspec.Meta(gt=0, lt=65536)] | None = None  # on the worker's host
    nixl: bool = False  # whether that port's payloads may go through NIXL


class Welcome(Message):
    mac: Bytes32
    credit: Credit
    offer: Offer = msgspec.field(default_factory=Offer)


class Refusal(Message):
    reason: str


class Status(Message):
    state: State = "ready"
    backlog: Seconds = 0.0  # work queued for other callers; a caller counts its own
    pace: dict[str, Seconds] = msgspec.field(default_factory=dict)  # seconds per cost, by kind of work
    cache_bytes: Count = 0  # the most that it keeps of its results


class Ping(Message):
    """A caller's answer to each `Status`. The worker sends it straight back."""

    sent_at: float


# Payloads that travel ahead of their message.


class Attach(Message):
    """The caller has opened a channel, and checked the worker's proof on it."""

    num_stripes: Count = 0  # further connections, for which it has done the same


class TryNixl(Message):
    """Before `Attach`: the worker is to send the channel's payloads through NIXL, and one now as a trial."""


class Parcel(Message):
    """The next message's payload is on the channel."""


class Part(Message):
    """Payload: the next bytes of the next message's payload."""

    num_bytes: Count  # of the whole


# Encoders. A job is one attempt at one unit, and its number is never reused on a connection.


class Encode(Message):
    """Payload: the source, if it is small."""

    job: Count
    unit: Unit
    num_source_bytes: Count
    request_id: RequestId

    def __post_init__(self) -> None:
        unit = self.unit
        if len(unit.key) != 32 or len(unit.source) != 32 or unit.num_rows < 0 or not 0 <= unit.cost < 2**32:
            raise ValueError("the unit's names or sizes are out of range")


class Need(Message):
    source: Bytes32


class Source(Message):
    """Payload: the source."""

    source: Bytes32


class Cancel(Message):
    job: Count


class Result(Message):
    """Payload: `Encoded.data`."""

    job: Count
    cached: bool


class Failure(Message):
    job: Count
    reason: str
    bad_media: bool


# Prefill workers. They also use `Need`, `Source`, `Cancel` and `Failure`.


class PrefillOrder(msgspec.Struct):
    token_ids: list[Count]
    spans: list[Span]
    units: list[tuple[Unit, str]]  # each with the name of its content part
    cache_salt: str
    first_page: Count  # the caller has those before
    priority: int = 0
    rotary_positions: bytes = b""


class Prefill(Message):
    """Payload: a `PrefillOrder` in msgpack, which may be too long for a header."""

    job: Count
    request_id: RequestId


class Piece(Message):
    """Payload: the pages. Each pool's come in order."""

    job: Count
    run: PageRun


class Taken(Message):
    """The answer to a `Piece`. A worker runs only so far ahead of these."""

    job: Count
    num_pages: Count


class Prefilled(Message):
    job: Count
    origins: list[Literal["remote", "local", "cached", "skipped"]]  # of each unit
    encode_wait: Seconds


_Connection = Hello | Challenge | Proof | Welcome | Refusal | Status | Ping | Attach | TryNixl | Parcel | Part
AnyMessage = _Connection | Encode | Need | Source | Cancel | Result | Failure | Prefill | Piece | Taken | Prefilled
