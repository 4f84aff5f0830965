"""What planning yields: where media stands in a prompt, known before a pixel is decoded."""

from dataclasses import dataclass, field

from protocol.generation import Span
from protocol.units import Modality, Unit


@dataclass(frozen=True, slots=True)
class Rows:
    """`count` copies of `token_id`, whose embeddings are rows [offset, offset + count) of a unit."""

    unit: Unit
    offset: int
    count: int
    token_id: int
    modality: Modality  # which usage counter they add to


@dataclass(frozen=True, slots=True)
class Layout:
    """What replaces one content part's marker in the rendered prompt.

    A `str` is trusted text: its control tokens count, and it is tokenised together with the text around it.
    An `int` is a token id.
    """

    pieces: tuple[str | int | Rows, ...]
    sources: dict[bytes, bytes]  # by `Unit.source`


@dataclass(frozen=True, slots=True)
class Work:
    """A unit with the bytes that it is decoded from."""

    unit: Unit
    source: bytes
    part: str  # the content part that it came from, for error messages: "messages[0].content[1]"


@dataclass(slots=True)
class Prompt:
    token_ids: list[int]
    spans: list[Span] = field(default_factory=list)
    work: dict[bytes, Work] = field(default_factory=dict)  # by `Unit.key`
    num_media_tokens: dict[Modality, int] = field(default_factory=dict)
