"""What planning yields: where media stands in a prompt, known before a pixel is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from protocol.generation import Span
from protocol.units import Modality, Unit


@dataclass(frozen=True, slots=True)
class Grid:
    """Where a unit's tokens lie under M-RoPE: in raster order, at one point in time."""

    num_columns: int
    time: int = 0  # counted from the start of a run of adjacent units


@dataclass(frozen=True, slots=True)
class Rows:
    """`count` copies of `token_id`, whose embeddings are rows [offset, offset + count) of a unit."""

    unit: Unit
    offset: int
    count: int
    token_id: int
    modality: Modality  # which usage counter they add to
    grid: Grid | None = None


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Layout:
    """What replaces one content part's marker in the rendered prompt.

    A `str` is trusted text: its control tokens count, and it is tokenised together with the text around it.
    An `int` is a token id.
    """

    pieces: tuple[str | int | Rows, ...]
    sources: dict[bytes, bytes]  # by `Unit.source`
    notes: tuple[str, ...] = ()  # for the client: what of the file the model does not get

    def rows(self) -> list[Rows]:
        return [piece for piece in self.pieces if isinstance(piece, Rows)]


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
    rotary_positions: bytes = b""  # as in `Submit`


def rotary_positions(prompt: Prompt, layouts: Sequence[Layout]) -> bytes:
    """M-RoPE: int32 [tokens, time | row | column], or nothing for a prompt without grids.

    Text advances all three axes together. Adjacent units share an origin, and text goes on from their largest position.
    """
    grids = [piece.grid for layout in layouts for piece in layout.pieces if isinstance(piece, Rows) and piece.count]
    if not any(grids):
        return b""
    positions = np.empty((len(prompt.token_ids), 3), np.int32)
    num_placed = origin = following = 0
    for span, grid in zip(prompt.spans, grids, strict=True):
        if grid is None:
            continue
        if num_text := span.start - num_placed:
            positions[num_placed : span.start] = following + np.arange(num_text)[:, None]
            origin = following + num_text
        rows, columns = np.divmod(np.arange(span.count), grid.num_columns)
        placed = origin + np.stack((np.full(span.count, grid.time), rows, columns), 1)
        num_placed = span.start + span.count
        positions[span.start : num_placed] = placed
        following = max(following, int(placed.max()) + 1)
    positions[num_placed:] = following + np.arange(len(positions) - num_placed)[:, None]
    return positions.tobytes()
