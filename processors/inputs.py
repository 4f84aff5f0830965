"""What loading yields: a unit's decoded media, as a tower takes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class Pixels:
    """Upright RGB frames, still in bytes: the tower normalises and cuts them on its own device.

    SmolVLM2 and Kimi resize with Pillow, so their frames are already resized, and Kimi's tower pads them to `height`
    by `width`. MiMo resizes in floats, so its frames are as decoded and its tower resizes them to that size.
    """

    frames: "NDArray[np.uint8] | Tensor"  # [frames, rows, columns, 3]; one for a still image. They may be on the GPU
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class Samples:
    """Mono sound in [-1, 1] at the tower's rate.

    For MiMo, one segment with its context (or reflection) already at both ends, so that an uncentred STFT gives exactly
    the segment's mel frames. For speech, one window of at most 30 seconds.
    """

    values: "NDArray[np.float32] | Tensor"  # they may be on the GPU
    padded_ending: bool = False  # MiMo: the short last segment of a longer clip
    language: str | None = None  # speech: the ISO 639 code, if the client named one
