"""The headers that cross a socket between stages. docs/protocol.md shows them in order.

Any change to these types needs a new `framing.VERSION`.
"""

from typing import Annotated, Literal

import msgspec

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


class Welcome(Message):
    mac: Bytes32
    credit: Credit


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


_Connection = Hello | Challenge | Proof | Welcome | Refusal | Status | Ping
AnyMessage = _Connection | Encode | Need | Source | Cancel | Result | Failure
