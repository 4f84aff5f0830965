"""Kimi K2.5: images at their own size up to a budget of patches, and video in chunks of a few frames."""

from collections.abc import Iterator
from math import ceil, sqrt

import numpy as np

from modeling.loading.checkpoint import Checkpoint
from modeling.loading.kimi_dialects import media_settings
from processors.base import Piece, Processor, pixel_ceiling, refuse_options
from processors.layout import Rows
from processors.media.recipes import Picture, Recipe, Size
from processors.media.video import probe_video
from processors.options import MediaLimits, MediaOptions
from protocol.units import Modality, Unit

OPENING = "<|media_begin|>{}<|media_content|>"
CLOSING = "<|media_end|>"


class KimiProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        settings = media_settings(checkpoint)
        self._settings = settings
        markers: dict[Modality, str] = {
            "image": OPENING.format("image") + "<|media_pad|>" + CLOSING,
            "video": checkpoint.config.get("video_placeholder", "<|kimi_k25_video_placeholder|>"),
        }
        tensors = {"": r"(model\.)?(vision_tower|mm_projector)\."}
        super().__init__(checkpoint, dtype, limits, markers, settings, tensors)
        self._patch: int = settings["patch_size"]
        self._cell: int = self._patch * settings["merge_kernel_size"]  # the pixels along one token's side
        self._max_side: int = self._patch * settings["patch_limit_on_one_side"]
        self._image_patches: int = settings["in_patch_limit"]
        self._frame_patches: int = settings.get("in_patch_limit_each_frame") or self._image_patches
        self._chunk: int = settings["temporal_merge_kernel_size"]
        self._fps: float = settings["sample_fps"]
        self._token_id: int = checkpoint.config["media_placeholder_token_id"]

    def _plan_still(self, size: Size, name: bytes, options: MediaOptions) -> Iterator[Piece]:
        refuse_options(options, "min_pixels")
        picture = self._picture(size, self._image_patches, options)
        yield from self._enclose(self._unit(name, picture), "image")

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        refuse_options(options, "min_pixels", "use_audio_in_video")
        video = probe_video(data, self.limits)
        max_frames = self._max_frames(options, self._settings.get("max_num_frames_each_video"))
        indices = sample_frames(len(video.frames), video.rate, options.fps or self._fps, max_frames)
        chunks = [indices[start : start + self._chunk] for start in range(0, len(indices), self._chunk)]
        budget = self._frame_patches
        if total := self._settings.get("in_patch_limit_video"):
            budget = min(budget, max(1, round(total / len(indices))))
        units = self._video_units(video, chunks, self._picture(video.size, budget, options), sources)
        for chunk, unit in zip(chunks, units, strict=True):
            yield timestamp(chunk[0] / video.rate)
            yield from self._enclose(unit, "video")

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        if not isinstance(recipe, Picture) or len(recipe.resizes) != 1 or recipe.tile:
            return None
        width, height = recipe.size
        if recipe.size != self._padded(recipe.resizes[0]) or len(recipe.frames) > self._chunk:
            return None
        num_rows = width * height // self._cell**2
        num_patches = max(1, len(recipe.frames)) * width * height // self._patch**2
        return num_rows, num_patches

    def _enclose(self, unit: Unit, modality: Modality) -> tuple[Piece, ...]:
        rows = Rows(unit, offset=0, count=unit.num_rows, token_id=self._token_id, modality=modality)
        return OPENING.format(modality), rows, CLOSING

    def _picture(self, size: Size, max_patches: int, options: MediaOptions) -> Picture:
        width, height = size
        num_patches = max(1, width // self._patch) * max(1, height // self._patch)
        scale = min(1.0, sqrt(max_patches / num_patches), self._max_side / width, self._max_side / height)
        if ceiling := pixel_ceiling(options):
            scale = min(scale, sqrt(ceiling / (width * height)))
        width, height = (min(self._max_side, max(1, int(length * scale))) for length in size)
        return Picture(self._padded((width, height)), options.alpha, resizes=((width, height),))

    def _padded(self, size: Size) -> Size:
        return ceil(size[0] / self._cell) * self._cell, ceil(size[1] / self._cell) * self._cell


def sample_frames(num_frames: int, rate: float, fps: float, max_frames: int) -> list[int]:
    count = min(max(1, round(num_frames * min(fps, rate) / rate)), max_frames)
    return np.linspace(0, num_frames - 1, count).round().astype(int).tolist()


def timestamp(seconds: float) -> str:
    """Truncated in floating point, as the publisher does: 6.3 is written 06.299."""
    whole = int(seconds)
    return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}.{int(seconds % 1 * 1000):03d}"
