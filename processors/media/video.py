"""Finds a video's frames by demuxing it, and cuts it into clips. Only the first frame is decoded."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import av
import msgspec
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from processors.media.clip import Clip, Run, Track, check_codec
from processors.media.container import open_container, read_packets, surely_longer
from processors.media.image import check_size, upright_size
from processors.media.recipes import Size
from processors.options import MediaLimits
from protocol.units import MediaError

ROUNDING = 0.001  # seconds: WebM rounds its timestamps to this
MAX_RATE = 240  # frames a second over the longest video allowed: bounds the number of packets
SPARSE_RATE = 10  # the timeline of a video with few, uneven frames is at most this fine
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

    @property
    def size(self) -> Size:
        return upright_size(self.track.size, self.track.orientation)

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
    with open_container(data, "video", limits.max_image_pixels) as container:
        stream = _main_stream(container, limits)
        if surely_longer(data, stream, limits.max_video_seconds, limits.max_image_pixels):
            _check_length(math.inf, limits)
        tick, is_gif = float(stream.time_base or 0), stream.codec_context.name == "gif"
        packets: list[tuple[int, memoryview]] = []
        keyframes: list[int] = []
        shown: dict[int, Frame] = {}
        track, end = None, (-math.inf, 0)  # the last frame's timestamp and duration
        following = shift = 0
        for packet in read_packets(container, stream):
            stated = packet.dts if packet.pts is None else packet.pts
            time = following if stated is None else stated + shift
            if packet.is_keyframe and not (keyframes and is_gif):  # a GIF's frames are drawn over one another
                if keyframes and time <= packets[keyframes[-1]][0] and container.format.name.startswith("mpeg"):
                    # Broadcast streams are joined end to end, each with a clock of its own.
                    shift, time = shift + following - time, following
                if not (keyframes and _is_predicted(packet, stream.codec_context)):
                    keyframes.append(len(packets))
            following = max(following, time + (packet.duration or 1))
            if not keyframes:
                continue
            packets.append((time, _contents(packet, data)))
            if track is None and (decoded := stream.decode(packet)):
                track = _describe(stream, decoded[0], limits)
            # In an open group of pictures, a frame shown before its keyframe also needs the group before.
            first = next((key for key in keyframes[:-3:-1] if packets[key][0] <= time), None)
            if first is not None and not packet.is_discard:  # an edit list marks the frames that it hides
                shown[time] = Frame(time, first, len(packets) - 1)
                end = max(end, (time, packet.duration or 0))
                _check_length((time - next(iter(shown))) * tick, limits)
            _check_length(len(packets) / MAX_RATE - 1, limits)
        if track is None and packets and (decoded := stream.decode(None)):
            track = _describe(stream, decoded[0], limits)
        if track is None or not shown or not tick:
            raise MediaError("The video has no frames that can be shown.")
        stated_rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]

    frames = [shown[time] for time in sorted(shown)]
    starts = [(frame.time - frames[0].time) * tick for frame in frames]
    duration = starts[-1] + (end[1] * tick or starts[-1] / max(1, len(starts) - 1) or 1 / 30)
    _check_length(duration, limits)
    for rate in stated_rates:  # the header's rate is exact, where the frames bear it out
        even = np.arange(len(frames)) / rate
        if np.allclose(starts, even, rtol=0, atol=ROUNDING) and abs(duration * rate - len(frames)) < 0.5:
            return Video(track, packets, frames, rate)
    # A screen recording has frames only where something changed, and a timeline of as few would step over some.
    finest = min(SPARSE_RATE, 1 / np.diff([*starts, duration]).min())
    count = max(len(frames), round(duration * finest))
    rate = count / duration
    timeline = [frames[bisect_right(starts, index / rate + ROUNDING) - 1] for index in range(count)]
    return Video(track, packets, timeline, rate)


def _contents(packet: av.Packet, data: bytes) -> memoryview:
    """Where the file holds a packet in one piece, a view of that: most packets of a long video are never needed."""
    position = packet.pos or 0
    start = next((at for at in range(position, position + 9) if data.startswith(packet, at)), None)
    return memoryview(bytes(packet)) if start is None else memoryview(data)[start : start + packet.size]


def _is_predicted(keyframe: av.Packet, decoder: av.VideoCodecContext) -> bool:
    """Low-latency H.264 marks where a gradual refresh begins as a keyframe, but decoding from there gives garbage."""
    if decoder.name != "h264":
        return False
    data, header, at = memoryview(keyframe), decoder.extradata or b"", 0
    if header[:1] == b"\x01" and len(header) > 4:  # each unit follows its length
        starts, width = list[int](), (header[4] & 3) + 1
        while at + width < len(data) and len(starts) < 64:
            starts.append(at + width)
            at += width + int.from_bytes(data[at : at + width], "big")
    else:
        starts = [found.end() for found in re.finditer(b"\0\0\x01", data[:4096])]
    for at in starts:
        if at + 1 < len(data) and data[at] & 31 in (1, 5):  # the first slice; a 5 is always an intra picture
            return data[at] & 31 == 1 and data[at + 1] >> 4 != 0b1011 and data[at + 1] != 0b1000_1000  # types 2 and 7
    return False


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


def _describe(stream: av.VideoStream, frame: av.VideoFrame, limits: MediaLimits) -> Track:
    orientation = 1
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is not None:
        corner = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].astype(float)
        a, b, c, d = (int(sign) for sign in np.sign(corner) * (abs(corner) > abs(corner).max() / 2))
        orientation = ORIENTATIONS.get((a, b, c, d), 1)
    size = (max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height)
    check_size(size, limits)
    decoder = stream.codec_context
    return Track(
        decoder.name,
        decoder.extradata or b"",
        _tag(decoder),
        decoder.reorder_depth,
        (frame.width, frame.height),
        size,
        orientation,
        frame.colorspace,
        frame.color_range,
        decoder.color_primaries,
        decoder.color_trc,
        frame.format.name,
        decoder.bits_per_coded_sample,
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
