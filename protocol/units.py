"""The unit of encoding work, as every stage names it."""

from dataclasses import dataclass
from typing import Literal

import msgspec

Modality = Literal["image", "video", "audio"]
TowerName = Literal["vision", "audio", "speech"]


class Fingerprint(msgspec.Struct, frozen=True):
    """Everything that decides what an encoder returns for a unit. Stages whose fingerprints differ do not pair."""

    model: str
    dtype: str
    preprocessing: str


class Unit(msgspec.Struct, frozen=True):
    """The smallest piece that a tower encodes on its own: an image or tile, a group of frames, an audio segment."""

    key: bytes  # SHA-256 over the fingerprint, the tower, the source and the recipe
    source: bytes  # SHA-256 name of the bytes it is decoded from; units may share a source
    tower: TowerName
    recipe: bytes  # msgpack that only the family's processor reads: range, size, options
    num_rows: int  # embedding rows it yields; 0 for speech, which yields text
    cost: int  # positions that pass through the tower (patches, audio frames): sizes batches and deadlines


@dataclass(frozen=True, slots=True)
class Encoded:
    """A unit's result: [num_rows, hidden] values in the fingerprint's dtype, or a transcript in UTF-8."""

    data: memoryview  # flat bytes
    cached: bool


class MediaError(ValueError):
    """The media itself is at fault, so no other encoder is tried. The message is written for the client."""
