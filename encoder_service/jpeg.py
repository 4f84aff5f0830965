"""Decodes large, plain JPEGs on the GPU, with nvJPEG through torchvision. Anything else is left to the processor."""

import io
import logging
import threading
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from processors.inputs import Pixels
from processors.media.image import probe_plain_jpeg
from processors.media.recipes import Picture, Recipe
from processors.options import MediaLimits

log = logging.getLogger(__name__)

# Pillow is as quick below these pixels. Above them, nvJPEG's buffers, which it never frees, would grow too large.
_LEAST_PIXELS = 1 << 18
_MOST_PIXELS = 1 << 24
_FLIPS = {2: [1], 3: [0, 1], 4: [0], 6: [1], 7: [0, 1], 8: [0]}  # by EXIF orientation; from 5 on, after a transpose


class GpuJpegs:
    def __init__(self, decode: Callable[..., Tensor], reader: torch.cuda.Stream, limits: MediaLimits) -> None:
        """`reader` is the stream on which the towers work."""
        self._decode = decode
        self._reader = reader
        self._device = reader.device
        self._limits = limits
        self._stream = torch.cuda.Stream(reader.device)
        self._lock = threading.Lock()

    @classmethod
    def start(cls, reader: torch.cuda.Stream, limits: MediaLimits) -> "GpuJpegs | None":
        """None where nvJPEG is missing or does not work."""
        if (decode := _import_decoder()) is None:
            return None
        Image.new("RGB", (512, 512)).save(trial := io.BytesIO(), "JPEG")
        try:
            jpegs = cls(decode, reader, limits)
            jpegs._frames(trial.getvalue(), orientation=3)
        except RuntimeError as error:
            log.info("JPEGs are decoded on the CPU: %s", error)
            return None
        return jpegs

    def load(self, recipe: Recipe, source: bytes) -> Pixels | None:
        if not isinstance(recipe, Picture) or recipe.frames or recipe.tile:
            return None
        if (header := probe_plain_jpeg(source, self._limits)) is None:
            return None
        (width, height), orientation = header
        if not _LEAST_PIXELS <= width * height <= _MOST_PIXELS or set(recipe.resizes) - {(width, height)}:
            return None
        try:
            frames = self._frames(source, orientation)
        except RuntimeError as error:  # the CPU's decoder says whether the file is at fault
            log.debug("nvJPEG left a file to the CPU: %s", error)
            return None
        return Pixels(frames, recipe.size[1], recipe.size[0]) if frames.shape == (1, height, width, 3) else None

    def _frames(self, source: bytes, orientation: int) -> Tensor:
        """nvJPEG does not wait for earlier users of the memory that it is given, so that comes from an idle stream."""
        data = torch.from_numpy(np.frombuffer(source, np.uint8).copy())
        with self._lock, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            frames = turn_upright(self._decode(data, device=self._device).permute(1, 2, 0), orientation)[None]
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        frames.record_stream(self._reader)
        return frames


@cache
def _import_decoder() -> Callable[..., Tensor] | None:
    """Cached, so that a process with towers on eight GPUs says once that torchvision is missing."""
    try:
        from torchvision.io import decode_jpeg
    except (ImportError, RuntimeError) as error:  # the second, when it was built for another torch
        log.warning("JPEGs are decoded on the CPU (%s). For --gpu-jpeg, install epd's `gpu-jpeg` extra.", error)
        return None
    return decode_jpeg


def turn_upright(frame: Tensor, orientation: int) -> Tensor:
    """[rows, columns, 3]."""
    frame = frame.transpose(0, 1) if orientation >= 5 else frame
    return frame.flip(_FLIPS[orientation]) if orientation in _FLIPS else frame
