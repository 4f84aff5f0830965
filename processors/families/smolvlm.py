"""SmolVLM2: square tiles, and text around them that says where each tile or frame belongs."""

from collections.abc import Iterator
from datetime import timedelta
from math import ceil

import numpy as np
from num2words import num2words
from PIL.Image import Resampling

from modeling.loading.checkpoint import Checkpoint
from processors.base import Piece, Processor, refuse_options
from processors.layout import Rows
from processors.media.recipes import Box, Picture, Recipe, Size
from processors.media.video import probe_video
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError, Modality, Unit

FENCE = "<fake_token_around_image>"
WHOLE = "<global-img>"
VIDEO_INTRO = "You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"


class SmolVlmProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        settings = checkpoint.json("preprocessor_config.json")
        config = checkpoint.config
        tensors = {"": r"model\.(vision_model|connector)\."}
        super().__init__(checkpoint, dtype, limits, {"image": "<image>", "video": "<video>"}, settings, tensors)
        self._side: int = settings["max_image_size"]["longest_edge"]
        self._longest: int = min(4096, settings["size"]["longest_edge"])
        self._splits: bool = settings.get("do_image_splitting", True)
        self._resample = Resampling(settings.get("resample", Resampling.LANCZOS))
        self._sampling = {"fps": 1, "max_frames": 64} | settings.get("video_sampling", {})
        self._num_patches: int = (self._side // config["vision_config"]["patch_size"]) ** 2
        self._num_rows: int = self._num_patches // config["scale_factor"] ** 2
        self._token_id: int = config["image_token_id"]

    def _plan_still(self, size: Size, name: bytes, options: MediaOptions) -> Iterator[Piece]:
        self._check_pixels(options)
        side = self._side
        resizes = self._resizes(size, options)
        width, height = resizes[-1]

        def unit(tile: Box | None) -> Unit:
            return self._unit(name, Picture((side, side), options.alpha, resizes, self._resample, tile))

        if width == height == side:
            yield from self._whole(unit(None), "image")
            return
        for top in range(0, height, side):
            for left in range(0, width, side):
                yield f"{FENCE}<row_{top // side + 1}_col_{left // side + 1}>"
                yield self._rows(unit((left, top, left + side, top + side)), "image")
            yield "\n"
        yield "\n"
        yield from self._whole(unit((0, 0, width, height)), "image")

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        self._check_pixels(options)
        refuse_options(options, "use_audio_in_video")
        video = probe_video(data, self.limits)
        max_frames = self._max_frames(options, self._sampling["max_frames"])
        indices = sample_frames(len(video.frames), video.rate, options.fps or self._sampling["fps"], max_frames)
        square = (self._side, self._side)
        picture = Picture(square, options.alpha, (square,), self._resample)
        units = self._video_units(video, [[index] for index in indices], picture, sources)
        duration = timedelta(seconds=int(len(video.frames) / video.rate))
        yield VIDEO_INTRO.format(count=num2words(len(indices)), duration=duration)
        for index, unit in zip(indices, units, strict=True):
            minutes, seconds = divmod(int(index / video.rate), 60)
            yield f"\nFrame from {minutes:02d}:{seconds:02d}:"
            yield from self._whole(unit, "video")
        yield "\n\n"

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        if not isinstance(recipe, Picture) or recipe.size != (self._side, self._side) or len(recipe.frames) > 1:
            return None
        if not recipe.tile and recipe.resizes[-1:] != (recipe.size,):
            return None
        return self._num_rows, self._num_patches

    def _rows(self, unit: Unit, modality: Modality) -> Rows:
        return Rows(unit, offset=0, count=self._num_rows, token_id=self._token_id, modality=modality)

    def _whole(self, unit: Unit, modality: Modality) -> tuple[Piece, ...]:
        return FENCE + WHOLE, self._rows(unit, modality), FENCE

    def _check_pixels(self, options: MediaOptions) -> None:
        refuse_options(options, "min_pixels")
        if options.max_pixels and options.max_pixels < self._side**2:
            raise MediaError(f"max_pixels must be at least {self._side**2}, which is one tile of this model.")

    def _resizes(self, size: Size, options: MediaOptions) -> tuple[Size, ...]:
        """The sizes that an image goes through. The last is a whole number of tiles."""
        side = self._side
        fitted = self._fit(size)
        if options.detail == "low" or not self._splits:
            return fitted, (side, side)
        # The checkpoint's rule then stretches both sides to whole tiles.
        aspect = fitted[0] / fitted[1]
        long = ceil(self._longest / side) * side
        stretched = (long, int(long / aspect)) if aspect >= 1 else (int(long * aspect), long)
        full = [max(1, ceil(length / side)) for length in stretched]

        grid = list(full)
        if options.detail == "auto":
            grid = [min(tiles, ceil(length / side)) for tiles, length in zip(full, size, strict=True)]
        while options.max_pixels and grid[0] * grid[1] * side**2 > options.max_pixels:
            grid[grid.index(max(grid))] -= 1
        canvas = (grid[0] * side, grid[1] * side)
        return (fitted, canvas) if grid == full else (canvas,)

    def _fit(self, size: Size) -> Size:
        """Brings the longer side to the checkpoint's length, in the checkpoint's own order of rounding."""
        width, height = size
        if width >= height:
            return self._longest, _even(int(self._longest / (width / height)))
        return _even(int(self._longest * (width / height))), self._longest


def _even(length: int) -> int:
    return max(1, length + length % 2)


def sample_frames(num_frames: int, rate: float, fps: float, max_frames: int) -> list[int]:
    duration = num_frames / rate
    first = 0
    last = num_frames - 1
    if duration - 2 > max_frames * fps and int(rate) < min(last, int(num_frames - rate)):
        # A long video loses a second at each end.
        first = int(rate)
        last = min(last, int(num_frames - rate))
    count = max(1, min(round(fps * duration), max_frames))
    return np.unique(np.linspace(first, last, count, dtype=int)).tolist()
