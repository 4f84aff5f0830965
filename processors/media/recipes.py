"""How to get a unit's input from its source. A family writes recipes when it plans; loading only follows them."""

import msgspec
from PIL.Image import Resampling

from processors.options import Alpha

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


class Sound(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A stretch of sound, whose source is its samples as little-endian float32."""

    num_samples: int
    speech: bool = False  # to be transcribed
    padded_ending: bool = False


Recipe = Picture | Sound
