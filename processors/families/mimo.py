"""MiMo-V2.5: images and pairs of frames in cells of patches, sound in segments, and video with its sound between."""

from collections.abc import Iterator
from itertools import groupby
from math import ceil, floor, sqrt

import msgspec

from modeling.loading.checkpoint import Checkpoint
from processors.base import Piece, Processor, pixel_ceiling, refuse_options
from processors.layout import Rows
from processors.media.recipes import Picture, Recipe, Size, Sound
from processors.media.sound import SoundTrack, probe_recording, probe_sound
from processors.media.video import Video, probe_video
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError, Modality, Unit

LONGEST_CUT_TAIL = 2.0  # seconds of sound after the last frame that are dropped, as the publisher drops them


class MimoProcessor(Processor):
    def __init__(self, checkpoint: Checkpoint, dtype: str, limits: MediaLimits) -> None:
        config = checkpoint.config
        markers: dict[Modality, str] = {}
        other_files = {}
        tensors = {"": r"(visual|audio_encoder|speech_embeddings)\."}
        settings = config.get("processor_config") or {}
        self._settings = settings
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

    def _plan_still(self, size: Size, name: bytes, options: MediaOptions) -> Iterator[Piece]:
        least = self._settings["image_min_pixels"]
        most = self._settings["image_max_pixels"]
        picture = self._picture(size, least, most, options)
        yield from self._enclose(self._unit(name, picture), "image")

    def _plan_audio(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        segments = self._segments(probe_recording(data, self._rate, self.limits), sources)
        yield from self._sound(segments, 0, sum(unit.num_rows for unit in segments))

    def _plan_video(self, data: bytes, sources: dict[bytes, bytes], options: MediaOptions) -> Iterator[Piece]:
        settings = self._settings
        pair = self._pair
        video, track = self._probe(data, options)
        indices = self._sample_frames(len(video.frames), video.rate, options)
        least = settings["video_min_pixels"]
        share = pair * settings["video_total_max_pixels"] // len(indices)
        most = max(least, min(share, settings["video_max_pixels"]))
        pairs = [indices[start : start + pair] for start in range(0, len(indices), pair)]
        units = self._video_units(video, pairs, self._picture(video.size, least, most, options), sources)
        segments = self._segments(track, sources) if track else []

        times = [index / video.rate for index in indices]
        # When each pair starts, then when the last ends. A lone frame lasts as long as the video.
        edges = [*times[::pair], times[-1] + times[1] - times[0] or video.seconds]
        span = settings.get("video_audio_interleave_length") if segments else None

        yield self._token("video_start")
        for group in _group_pairs(edges[:-1], span):
            start = edges[group[0]]
            end = edges[group[-1] + 1]
            yield f"{int(start) // 60:02d}:{int(start) % 60:02d}"
            for index in group:
                yield from self._enclose(units[index], "video")
            if segments:
                per_second = settings["audio_input_id_per_second"] / settings["audio_group_size"]
                yield from self._sound(segments, int(start * per_second), int(end * per_second))
        yield self._token("video_end")

    def _probe(self, data: bytes, options: MediaOptions) -> tuple[Video, SoundTrack | None]:
        """The picture, and the sound if it is to be heard. Both start with the first frame."""
        if "audio" not in self.markers:
            refuse_options(options, "use_audio_in_video")
        video = probe_video(data, self.limits)
        if "audio" not in self.markers or options.use_audio_in_video is False:
            return video, None
        track = probe_sound(data, self._rate, self.limits, origin=video.start)
        if track and track.seconds - video.seconds >= LONGEST_CUT_TAIL:
            video = video.held_until(track.seconds)
        return video, track

    def _measure(self, recipe: Recipe) -> tuple[int, int] | None:
        if isinstance(recipe, Picture):
            if "image" not in self.markers or len(recipe.frames) not in (0, self._pair):
                return None
            width, height = recipe.size
            if width % self._cell or height % self._cell:
                return None
            return width * height // self._cell**2, width * height // self._patch**2
        if "audio" not in self.markers:
            return None
        hops, rest = divmod(recipe.num_samples - self._window, self._hop)
        if rest or not 0 <= hops < self._segment:
            return None
        return ceil((hops + 1) / self._frames_per_row), ceil((hops + 1) / self._stride)

    def _token(self, name: str) -> int:
        return self._settings[f"{name}_token_id"]

    def _enclose(self, unit: Unit, modality: Modality) -> tuple[Piece, ...]:
        rows = Rows(unit, offset=0, count=unit.num_rows, token_id=self._token(modality), modality=modality)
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
        if count == num_frames and options.do_sample_frames is False:  # none may be dropped: the last fills its pair
            return [*range(count), *[count - 1] * (-count % self._pair)]
        count -= count % self._pair
        return [step * (num_frames - 1) // (count - 1) for step in range(count)]

    def _segments(self, track: SoundTrack, sources: dict[bytes, bytes]) -> list[Unit]:
        margin = self._window // 2
        if track.num_samples <= margin:  # too short to reflect, so silence follows it
            track = msgspec.structs.replace(track, num_samples=margin + 1)
        num_frames = 1 + track.num_samples // self._hop
        units = []
        for first in range(0, num_frames, self._segment):
            count = min(self._segment, num_frames - first)
            recipe = Sound(
                num_samples=(count - 1) * self._hop + self._window,
                start=first * self._hop - margin,
                padded_ending=first > 0 and count < self._segment,
            )
            units.append(self._sound_unit(track, recipe, sources))
        return units

    def _sound(self, segments: list[Unit], start: int, end: int) -> list[Piece]:
        """Rows [start, end) of a clip between their tokens, or nothing where the clip has no such rows."""
        token_id = self._token("audio")
        rows: list[Piece] = []
        num_before = 0  # rows of the earlier segments
        for unit in segments:
            first = max(start - num_before, 0)
            last = min(end - num_before, unit.num_rows)
            if first < last:
                rows.append(Rows(unit, offset=first, count=last - first, token_id=token_id, modality="audio"))
            num_before += unit.num_rows
        if not rows:
            return []
        return [self._token("audio_start"), *rows, self._token("audio_end")]


def _group_pairs(starts: list[float], span: float | None) -> list[list[int]]:
    """The pairs under each label: those in a span of so many seconds, all for a negative span, and else one each."""
    indices = range(len(starts))
    if not span:
        return [[index] for index in indices]
    if span < 0:
        return [list(indices)]
    return [list(group) for _, group in groupby(indices, lambda index: starts[index] // span)]
