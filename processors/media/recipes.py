"""How to get a unit's input from its source. A family writes recipes when it plans; loading only follows them."""

from collections.abc import Iterable

import msgspec
from PIL.Image import Resampling

from processors.options import Alpha
from protocol.units import Unit

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


class Picture(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A still image, a tile of one, or a group of video frames."""

    size: Size  # what the tower takes
    alpha: Alpha
    resizes: tuple[Size, ...] = ()  # applied in turn with Pillow
    resample: Resampling = Resampling.BICUBIC
    tile: Box | None = None  # then cut out, and brought to `size`
    frames: tuple[int, ...] = ()  # the timestamps of video frames; none for a still image
    page: int = 0  # of a document
    salt: bytes = b""  # keeps one tenant's units apart from another's in every cache


class Sound(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A stretch of a sound track, whose source holds the packets for it."""

    num_samples: int
    speech: bool = False  # to be transcribed
    padded_ending: bool = False
    start: int = 0  # the first sample. Beyond its ends, the track is reflected
    language: str | None = None  # of the speech; None has the model tell
    salt: bytes = b""


Recipe = Picture | Sound


def decoded_sound_bytes(units: Iterable[Unit]) -> int:
    """What the sound among these units will take once it is decoded."""
    recipes = {unit.key: unit.recipe for unit in units if unit.tower != "vision"}
    return sum(4 * msgspec.msgpack.decode(recipe, type=Sound).num_samples for recipe in recipes.values())
