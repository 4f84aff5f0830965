"""Finds a video's frames by demuxing it, and cuts it into clips. Only the first frame is decoded."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import av
import msgspec
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from processors.media.clip import IMAGES, Clip, Run, Track, check_codec
from processors.media.container import (
    JOINED,
    LONGEST_BROADCAST_GAP,
    Player,
    is_broadcast,
    open_container,
    packet_contents,
    read_packets,
    surely_longer,
)
from processors.media.frames import FrameList, split_frames
from processors.media.image import check_size, probe_image, upright_size
from processors.media.keyframes import is_false_start
from processors.media.recipes import Size
from processors.options import MediaLimits
from protocol.units import MediaError

ROUNDING = 0.001  # seconds: WebM rounds its timestamps to this
MAX_RATE = 240  # frames a second over the longest video allowed: bounds the number of packets
SPARSE_RATE = 10  # the timeline of a video with few, uneven frames is at most this fine
REORDERING = 0.5  # seconds: a keyframe that goes back further begins another file
UNSPECIFIED = 2  # among the colour codes of ITU-T H.273
ORIENTATIONS = {  # the signs in the upper left of a display matrix, to the EXIF orientation
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


@dataclass(frozen=True, slots=True)
class Frame:
    time: int  # in the stream's ticks
    first: int  # decoding it takes packets [first, last]
    last: int


@dataclass(frozen=True)
class Video:
    """A video on an evenly spaced timeline: `frames[i]` is on screen at i / rate seconds."""

    track: Track
    packets: list[tuple[int, memoryview]]
    frames: list[Frame]
    rate: float
    start: float = 0.0  # the first frame's time in the file, in seconds

    @property
    def size(self) -> Size:
        return upright_size(self.track.size, self.track.orientation)

    @property
    def seconds(self) -> float:
        return len(self.frames) / self.rate

    def held_until(self, seconds: float) -> "Video":
        """The video with its last frame left on screen, as a player leaves it while the sound goes on."""
        num_missing = math.ceil(seconds * self.rate) - len(self.frames)
        return replace(self, frames=self.frames + self.frames[-1:] * num_missing)

    def cut(self, groups: Sequence[Sequence[int]]) -> Iterator[tuple[bytes, list[tuple[int, ...]]]]:
        """Clips for groups of ascending frame indices, in order, each with the timestamps of the groups in it.

        Groups that start from the same keyframe share a clip, so the clips' total size is linear in the file's.
        """
        chosen = [[self.frames[index] for index in group] for group in groups]
        for _, neighbours in groupby(chosen, lambda group: group[0].first):
            sharing = list(neighbours)
            clip = self._clip(sorted({frame for group in sharing for frame in group}, key=lambda frame: frame.time))
            yield clip, [tuple(frame.time for frame in group) for group in sharing]

    def _clip(self, frames: list[Frame]) -> bytes:
        runs = []
        for first, neighbours in groupby(frames, lambda frame: frame.first):
            wanted = list(neighbours)
            last = max(frame.last for frame in wanted)
            runs.append(Run(self.packets[first : last + 1], [frame.time for frame in wanted]))
        return msgspec.msgpack.encode(Clip(self.track, runs))


def probe_video(data: bytes, limits: MediaLimits) -> Video:
    if frame_list := split_frames(data):
        return _probe_frames(frame_list, limits)
    with open_container(data, "video", limits.max_image_pixels) as container:
        stream = _main_stream(container, limits)
        if surely_longer(data, stream, limits.max_video_seconds, limits.max_image_pixels):
            _check_length(math.inf, limits)
        tick = float(stream.time_base or 0)
        player = Player(stream.codec_context)
        packets: list[tuple[int, memoryview]] = []
        keyframes: list[int] = []
        shown: dict[int, Frame] = {}
        track = None
        palette = b""
        end = (-math.inf, 0)  # the last frame's timestamp and duration
        for time, packet in _timed_packets(container, stream):
            if packet.is_keyframe and not (keyframes and is_false_start(packet, stream.codec_context)):
                keyframes.append(len(packets))
            if not keyframes:
                continue
            packets.append((time, packet_contents(packet, data)))
            if track is None and packet.has_sidedata("palette"):
                palette = bytes(packet.get_sidedata("palette"))
            if track is None and (decoded := player.decode(packet)):
                track = _describe(stream, decoded[0], palette, limits)
            # In an open group of pictures, a frame shown before its keyframe also needs the group before.
            first = next((key for key in keyframes[:-3:-1] if packets[key][0] <= time), None)
            if first is not None and not packet.is_discard:  # an edit list marks the frames that it hides
                shown[time] = Frame(time, first, len(packets) - 1)
                end = max(end, (time, packet.duration or 0))
                _check_length((time - next(iter(shown))) * tick, limits)
            _check_length(len(packets) / MAX_RATE - 1, limits)
        if track is None and packets and (decoded := player.decode(None)):
            track = _describe(stream, decoded[0], palette, limits)
        if track is None or not shown or not tick:
            raise MediaError("The video has no frames that can be shown.")
        stated_rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]

    frames = [shown[time] for time in sorted(shown)]
    starts = [(frame.time - frames[0].time) * tick for frame in frames]
    duration = starts[-1] + (end[1] * tick or starts[-1] / max(1, len(starts) - 1) or 1 / 30)
    _check_length(duration, limits)
    indices, rate = _even_timeline(starts, duration, stated_rates)
    return Video(track, packets, [frames[index] for index in indices], rate, start=frames[0].time * tick)


def has_sound(data: bytes, limits: MediaLimits) -> bool:
    if split_frames(data):
        return False
    with open_container(data, "video", limits.max_image_pixels) as container:
        return bool(container.streams.audio)


def _probe_frames(frame_list: FrameList, limits: MediaLimits) -> Video:
    images = frame_list.images
    if len(images) > limits.max_video_frames:
        raise MediaError(f"{len(images)} frames are over the limit of {limits.max_video_frames} (--max-video-frames).")
    _check_length(len(images) / frame_list.rate, limits)
    size = probe_image(bytes(images[0]), limits)
    track = Track(
        codec=IMAGES,
        extradata=b"",
        tag="",
        reorder_depth=0,
        coded_size=size,
        size=size,
        orientation=1,
        colorspace=UNSPECIFIED,
        color_range=0,
        primaries=UNSPECIFIED,
        transfer=UNSPECIFIED,
        pixel_format="rgb24",
        bits_per_pixel=24,
    )
    frames = [Frame(time=index, first=index, last=index) for index in range(len(images))]
    return Video(track, list(enumerate(images)), frames, frame_list.rate)


def _timed_packets(container: InputContainer, stream: av.VideoStream) -> Iterator[tuple[int, av.Packet]]:
    """Each with the time at which it shows, in ticks. Where a broadcast changes its clock, the times go on."""
    tick = float(stream.time_base or 0)
    following = 0
    shift = 0
    keyframe_time = None
    for packet in read_packets(container, stream):
        stated = packet.dts if packet.pts is None else packet.pts
        time = following if stated is None else stated + shift
        if packet.is_keyframe and not packet.is_discard:
            goes_back = keyframe_time is not None and time <= keyframe_time
            leaps = keyframe_time is not None and (time - following) * tick > LONGEST_BROADCAST_GAP
            if is_broadcast(stream) and (goes_back or leaps):
                shift += following - time
                time = following
            elif goes_back and (following - time) * tick > REORDERING:  # the second file's codec is unknown
                raise MediaError(JOINED)
            keyframe_time = time
        following = max(following, time + (packet.duration or 1))
        yield time, packet


def _even_timeline(starts: list[float], duration: float, stated_rates: list[float]) -> tuple[Sequence[int], float]:
    """Which frame is on screen at each step, and the steps in a second."""
    for rate in stated_rates:  # the header's rate is exact, where the frames bear it out
        even = np.arange(len(starts)) / rate
        if np.allclose(starts, even, rtol=0, atol=ROUNDING) and abs(duration * rate - len(starts)) < 0.5:
            return range(len(starts)), rate
    # A screen recording has frames only where something changed, and a timeline of as few would step over some.
    finest = min(SPARSE_RATE, 1 / np.diff([*starts, duration]).min())
    count = max(len(starts), round(duration * finest))
    rate = count / duration
    return [bisect_right(starts, index / rate + ROUNDING) - 1 for index in range(count)], rate


def _main_stream(container: InputContainer, limits: MediaLimits) -> av.VideoStream:
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise MediaError("The file has no picture. Send sound as an audio part.")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    check_codec(stream.codec_context.name if stream.codec_context else "")
    decoder = stream.codec_context
    check_size((decoder.width or 1, decoder.height or 1), limits)
    decoder.options = {"max_pixels": str(limits.max_image_pixels)}
    return stream


def _describe(stream: av.VideoStream, frame: av.VideoFrame, palette: bytes, limits: MediaLimits) -> Track:
    orientation = 1
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
        corner = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
        a, b, c, d = (int(sign) for sign in np.sign(corner) * (abs(corner) > abs(corner).max() / 2))
        orientation = ORIENTATIONS.get((a, b, c, d), 1)
    size = (max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height)
    check_size(size, limits)
    decoder = stream.codec_context
    return Track(
        codec=decoder.name,
        extradata=decoder.extradata or b"",
        tag=_tag(decoder),
        reorder_depth=decoder.reorder_depth,
        coded_size=(frame.width, frame.height),
        size=size,
        orientation=orientation,
        colorspace=frame.colorspace,
        color_range=frame.color_range,
        primaries=decoder.color_primaries,
        transfer=decoder.color_trc,
        pixel_format=frame.format.name,
        bits_per_pixel=decoder.bits_per_coded_sample,
        palette=palette,
    )


def _tag(decoder: av.VideoCodecContext) -> str:
    """The four letters by which some decoders tell their variants apart."""
    try:
        return decoder.codec_tag if decoder.codec_tag.isalnum() else ""
    except UnicodeDecodeError:
        return ""


def _check_length(seconds: float, limits: MediaLimits) -> None:
    if seconds > limits.max_video_seconds:
        raise MediaError(f"The video is longer than {limits.max_video_seconds:g} seconds (--max-video-seconds).")
