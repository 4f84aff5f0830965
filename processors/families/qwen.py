"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: images and pairs of frames, resized to whole tokens within a range of areas."""

from collections.abc import Iterator
from math import ceil, floor, sqrt

import numpy as np

from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.qwen_dialects import read_media_settings
from processors.base import Piece, Processor, pixel_ceiling, refuse_options
from processors.layout import Grid, Rows
from processors.media.recipes import Picture, Recipe, Size
from processors.media.video import Video, probe_video
from processors.options import Areas, MediaLimits, MediaOptions
from protocol.errors import SetupError
from protocol.units import MediaError, Modality, Unit

OPENING = "<|vision_start|>"
CLOSING = "<|vision_end|>"
_TOWER_TENSORS = r"(model\.(language_model\.)*)?visual\."
_MAX_ASPECT_RATIO = 200
_BICUBIC = 3
_FIXED_SETTINGS = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "resample": _BICUBIC,
    "rescale_factor": 1 / 255,
}
_SAMPLING = {"fps": 2, "min_frames": 4, "max_frames": 768}  # where the checkpoint does not say
_MAX_VIDEO_TOKENS = 115_200  # Qwen2.5-VL's files bound only a frame; this is the publisher's bound on a clip


class QwenProcessor(Processor):
    """What the families share. They differ in how a video is sized and how it tells time."""

    takes_areas = True

    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        config = checkpoint.config
        self._vision = config["vision_config"]
        self._image, video = read_media_settings(checkpoint)
        self._video = _SAMPLING | video
        for settings in (self._image, video):
            for key, supported in _FIXED_SETTINGS.items():
                if (value := settings.get(key, supported)) != supported:
                    raise SetupError(f"The preprocessor's config sets {key} to {value}, but only {supported} works.")
        self._patch: int = self._vision["patch_size"]
        self._cell: int = self._patch * self._vision["spatial_merge_size"]  # the pixels along one token's side
        self._pair: int = self._vision["temporal_patch_size"]
        self._token_ids = {modality: config[f"{modality}_token_id"] for modality in ("image", "video")}
        markers: dict[Modality, str] = {
            "image": f"{OPENING}<|image_pad|>{CLOSING}",
            "video": f"{OPENING}<|video_pad|>{CLOSING}",
        }
        super().__init__(checkpoint, dtype, limits, markers, [self._image, video], {"": _TOWER_TENSORS})

    def _plan_still(self, size: Size, name: bytes, options: MediaOptions) -> Iterator[Piece]:
        least, most = _range_of(self._image, options.image_areas)
        least, most = self._areas(least, min(most, self._image["max_pixels"]), options)
        picture = self._picture(size, least, most, options)
        yield from (OPENING, self._rows(self._unit(name, picture), picture, "image"), CLOSING)

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        if not isinstance(recipe, Picture) or recipe.resizes != (recipe.size,) or recipe.tile:
            return None
        width, height = recipe.size
        if width % self._cell or height % self._cell or len(recipe.frames) not in (0, self._pair):
            return None
        return width * height // self._cell**2, width * height // self._patch**2

    def _rows(self, unit: Unit, picture: Picture, modality: Modality, time: int = 0) -> Rows:
        grid = Grid(picture.size[0] // self._cell, time)
        return Rows(unit, 0, unit.num_rows, self._token_ids[modality], modality, grid)

    def _areas(self, least: float, most: float, options: MediaOptions) -> tuple[float, float]:
        """The checkpoint's range of areas for one image or frame, narrowed by the request."""
        ceiling = pixel_ceiling(options)
        if ceiling and ceiling < self._cell**2:
            raise MediaError(f"max_pixels must be at least {self._cell**2}, which is one token of this model.")
        most = min(most, ceiling or most)
        if options.min_pixels and options.min_pixels > most:
            raise MediaError(f"min_pixels cannot exceed {int(most)}, the most that this picture may have.")
        return options.min_pixels or min(least, most), most

    def _picture(self, size: Size, least: float, most: float, options: MediaOptions, slack: float = 1) -> Picture:
        """The rounded area counts `slack` times against the range."""
        cell = self._cell
        area = size[0] * size[1]
        if max(size) > _MAX_ASPECT_RATIO * min(size):
            raise MediaError(f"One side is over {_MAX_ASPECT_RATIO} times the other, which this model cannot take.")
        cells = [round(length / cell) for length in size]
        rounded_area = slack * cells[0] * cells[1] * cell**2
        if rounded_area > most:
            cells = [max(1, floor(length / sqrt(area / most) / cell)) for length in size]
        elif rounded_area < least:
            cells = [ceil(length * sqrt(least / area) / cell) for length in size]
        resized = cells[0] * cell, cells[1] * cell
        return Picture(resized, options.alpha, (resized,))

    def _count_frames(self, video: Video, options: MediaOptions) -> int:
        refuse_options(options, "use_audio_in_video")
        wanted = max(len(video.frames) / video.rate * (options.fps or self._video["fps"]), self._video["min_frames"])
        return int(min(wanted, self._max_frames(options, self._video["max_frames"]), len(video.frames)))

    def _sample_pairs(self, video: Video, count: int) -> list[list[int]]:
        """Evenly spaced frames. The last is repeated to fill its pair."""
        indices = np.linspace(0, len(video.frames) - 1, count).round().astype(int)
        return np.pad(indices, (0, -count % self._pair), mode="edge").reshape(-1, self._pair).tolist()


class Qwen25VlProcessor(QwenProcessor):
    """A video is one run of tokens, whose first rotary axis counts time."""

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        video = probe_video(data, self.limits)
        count = self._count_frames(video, options)
        if count > self._pair:
            count -= count % self._pair
        pairs = self._sample_pairs(video, count)
        frame = self._image | self._video
        least, most = _range_of(frame, options.video_areas)
        share = max(frame["min_pixels"], _MAX_VIDEO_TOKENS * self._cell**2 / len(pairs))
        least, most = self._areas(least, min(most, frame["max_pixels"], share), options)
        picture = self._picture(video.size, least, most, options)
        ticks = self._vision["tokens_per_second"] * self._pair * len(video.frames)
        yield OPENING
        for index, unit in enumerate(self._video_units(video, pairs, picture, sources)):
            yield self._rows(unit, picture, "video", time=floor(index * ticks / (count * video.rate)))
        yield CLOSING


class Qwen3VlProcessor(QwenProcessor):
    """Each pair of frames follows its time, as text. The range of areas is for the whole clip."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        super().__init__(checkpoint, dtype, limits)
        self._video = {"min_pixels": 4096, "max_pixels": 25_165_824} | self._video  # fine-tunes often lack the file

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        video = probe_video(data, self.limits)
        count = self._count_frames(video, options)
        pairs = self._sample_pairs(video, count)
        count = max(count, self._pair)
        least, most = _range_of(self._video, options.video_areas)
        largest_frame = max(self._image["max_pixels"], self._video["max_pixels"] / count)  # that the tower expects
        least, most = self._areas(least / count, min(most / count, largest_frame), options)
        enlarged = max(1, self._cell / min(video.size))
        size = int(video.size[0] * enlarged), int(video.size[1] * enlarged)
        picture = self._picture(size, least, most, options, slack=round(count / self._pair) * self._pair / count)
        for pair, unit in zip(pairs, self._video_units(video, pairs, picture, sources), strict=True):
            seconds = (pair[0] / video.rate + pair[-1] / video.rate) / 2
            yield from (f"<{seconds:.1f} seconds>{OPENING}", self._rows(unit, picture, "video"), CLOSING)


def _range_of(settings: Config, asked: Areas | None) -> tuple[float, float]:
    least, most = asked or (None, None)
    return least or settings["min_pixels"], most or settings["max_pixels"]
