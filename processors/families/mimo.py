"""MiMo-V2.5: images and pairs of frames in cells of patches, sound in segments, and video with its sound between."""

from collections.abc import Iterator
from itertools import groupby
from math import ceil, floor, sqrt

import numpy as np

from modeling.loading.checkpoint import Checkpoint
from processors.base import Piece, Processor, pixel_ceiling, refuse_options
from processors.layout import Rows
from processors.media.audio import Wave, decode_recording, decode_track
from processors.media.image import probe_image
from processors.media.recipes import Picture, Recipe, Size
from processors.media.video import probe_video
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError, Modality, Unit


class MimoProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        config = checkpoint.config
        markers: dict[Modality, str] = {}
        other_files, tensors = {}, {"": r"(visual|audio_encoder|speech_embeddings)\."}
        self._settings = settings = config.get("processor_config") or {}
        if vision := config.get("vision_config"):
            markers["image"] = "<|vision_start|><|image_pad|><|vision_end|>"
            markers["video"] = "<|vision_start|><|video_pad|><|vision_end|>"
            other_files["vision"] = checkpoint.json("preprocessor_config.json")
            self._patch: int = vision["patch_size"]
            self._cell: int = self._patch * vision["spatial_merge_size"]  # the pixels along one token's side
            self._pair: int = vision["temporal_patch_size"]
        if audio := config.get("audio_config"):
            markers["audio"] = "<|mimo_audio_start|><|audio_pad|><|mimo_audio_end|>"
            other_files["audio"] = checkpoint.json("audio_tokenizer/config.json")
            tensors["audio_tokenizer/"] = r"encoder\."
            self._rate: int = settings["audio_sampling_rate"]
            self._hop: int = settings["audio_hop_length"]
            self._window: int = settings["audio_nfft"]
            self._segment: int = audio["audio_segment_size"]  # in mel frames
            self._stride: int = settings["audio_stride_size"]
            self._frames_per_row: int = self._stride * settings["audio_avg_pooler"] * audio["group_size"]
        super().__init__(checkpoint, dtype, limits, markers, other_files, tensors if markers else None)

    def _plan_image(self, data: bytes, name: bytes, options: MediaOptions) -> Iterator[Piece]:
        least, most = self._settings["image_min_pixels"], self._settings["image_max_pixels"]
        picture = self._picture(probe_image(data, self.limits), least, most, options)
        yield from self._enclose(self._unit(name, picture), "image")

    def _plan_audio(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        segments = self._segments(decode_recording(data, self._rate, self.limits), sources)
        yield from self._sound(segments, 0, sum(unit.num_rows for unit in segments))

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        settings, pair = self._settings, self._pair
        if "audio" not in self.markers:
            refuse_options(options, "use_audio_in_video")
        video = probe_video(data, self.limits)
        indices = self._sample_frames(len(video.frames), video.rate, options)
        least = settings["video_min_pixels"]
        most = max(least, min(pair * settings["video_total_max_pixels"] // len(indices), settings["video_max_pixels"]))
        pairs = [indices[start : start + pair] for start in range(0, len(indices), pair)]
        units = self._video_units(video, pairs, self._picture(video.size, least, most, options), sources)

        times = [index / video.rate for index in indices]
        # When each pair starts, then when the last ends. A lone frame lasts as long as the video.
        edges = [*times[::pair], times[-1] + times[1] - times[0] or len(video.frames) / video.rate]
        segments: list[Unit] = []
        if "audio" in self.markers and options.use_audio_in_video is not False:
            wave = decode_track(data, self._rate, self.limits)
            segments = self._segments(wave, sources) if len(wave) else []
        # Pairs under one label: one each, all (-1), or those in a span of this many seconds.
        span = (settings.get("video_audio_interleave_length") or 0) if segments else 0

        yield self._token("video_start")
        for _, members in groupby(range(len(pairs)), lambda i: i if span == 0 else span > 0 and edges[i] // span):
            group = list(members)
            start, end = edges[group[0]], edges[group[-1] + 1]
            yield f"{int(start) // 60:02d}:{int(start) % 60:02d}"
            for index in group:
                yield from self._enclose(units[index], "video")
            if segments:
                per_second = settings["audio_input_id_per_second"] / settings["audio_group_size"]
                yield from self._sound(segments, int(start * per_second), int(end * per_second))
        yield self._token("video_end")

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        if isinstance(recipe, Picture):
            if "image" not in self.markers or len(recipe.frames) not in (0, self._pair):
                return None
            width, height = recipe.size
            whole = width % self._cell == height % self._cell == 0
            return (width * height // self._cell**2, width * height // self._patch**2) if whole else None
        if "audio" not in self.markers:
            return None
        hops, rest = divmod(recipe.num_samples - self._window, self._hop)
        if rest or not 0 <= hops < self._segment:
            return None
        return ceil((hops + 1) / self._frames_per_row), ceil((hops + 1) / self._stride)

    def _token(self, name: str) -> int:
        return self._settings[f"{name}_token_id"]

    def _enclose(self, unit: Unit, modality: Modality) -> tuple[Piece, ...]:
        rows = Rows(unit, 0, unit.num_rows, self._token(modality), modality)
        return self._token("vision_start"), rows, self._token("vision_end")

    def _picture(self, size: Size, least: int, most: int, options: MediaOptions) -> Picture:
        cell = self._cell
        most = min(most, pixel_ceiling(options) or most)
        if most < cell**2:
            raise MediaError(f"max_pixels must be at least {cell**2}, which is one token of this model.")
        if options.min_pixels and options.min_pixels > most:
            raise MediaError(f"min_pixels cannot exceed {most}, the most that this picture may have.")
        least = options.min_pixels or min(least, most)
        if min(size) < cell:
            scale = cell / min(size)
            size = (round(size[0] * scale), round(size[1] * scale))
        area = size[0] * size[1]
        cells = [round(length / cell) for length in size]
        if cells[0] * cells[1] * cell**2 > most:
            # A thin strip keeps one cell across, and gives up length for it.
            cells = [min(max(1, floor(length / sqrt(area / most) / cell)), most // cell**2) for length in size]
        elif cells[0] * cells[1] * cell**2 < least:
            cells = [ceil(length * sqrt(least / area) / cell) for length in size]
        return Picture((cells[0] * cell, cells[1] * cell), options.alpha)

    def _sample_frames(self, num_frames: int, rate: float, options: MediaOptions) -> list[int]:
        wanted = max(num_frames / rate * (options.fps or self._settings["fps"]), self._settings.get("min_frames") or 8)
        count = int(min(wanted, self._max_frames(options, self._settings.get("max_frames")), num_frames))
        if count < self._pair:
            return [0] * self._pair
        count -= count % self._pair
        return [step * (num_frames - 1) // (count - 1) for step in range(count)]

    def _segments(self, wave: Wave, sources: dict[bytes, bytes]) -> list[Unit]:
        margin = self._window // 2
        if len(wave) <= margin:  # too short to reflect
            wave = np.pad(wave, (0, margin + 1 - len(wave)))
        num_frames = 1 + len(wave) // self._hop
        wave = np.pad(wave, margin, mode="reflect")
        units = []
        for start in range(0, num_frames, self._segment):
            count = min(self._segment, num_frames - start)
            stretch = wave[start * self._hop : (start + count - 1) * self._hop + self._window]
            units.append(self._sound_unit(stretch, sources, padded_ending=start > 0 and count < self._segment))
        return units

    def _sound(self, segments: list[Unit], start: int, end: int) -> list[Piece]:
        """Rows [start, end) of a clip between their tokens, or nothing where the clip has no such rows."""
        rows: list[Piece] = []
        for unit in segments:
            first, last = max(start, 0), min(end, unit.num_rows)
            if first < last:
                rows.append(Rows(unit, first, last - first, self._token("audio"), "audio"))
            start, end = start - unit.num_rows, end - unit.num_rows
        return [self._token("audio_start"), *rows, self._token("audio_end")] if rows else []
