"""A clip is the source of video units: just the packets that their frames need, and what a decoder must know."""

import threading
from collections import deque
from collections.abc import Callable, Iterator

import av
import msgspec
import numpy as np
from av.codec.hwaccel import HWAccel
from av.packet import PacketSideData, packet_sidedata_type_from_literal
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageOps

from processors.media.colour import is_standard, to_standard
from processors.media.container import Player, decoding, make_packet
from processors.media.image import check_size, decode_image, to_rgb, turn_upright
from processors.media.recipes import Size
from processors.options import Alpha, MediaLimits
from protocol.units import MediaError

CODECS = frozenset(
    {"h264", "hevc", "vp8", "vp9", "av1", "libdav1d", "mpeg4", "mpeg2video", "mpeg1video", "mjpeg", "prores", "gif"}
    | {"h263", "flv", "theora", "wmv1", "wmv2", "wmv3", "vc1", "msmpeg4", "msmpeg4v2", "dnxhd", "ffv1", "png"}
    | {"rawvideo", "v210", "huffyuv", "ffvhuff", "utvideo", "qtrle", "dvvideo"}
)
IMAGES = "images"  # in place of a codec, where each packet is an image file
PASSED_BYTES = 128 << 20  # of frames that a reader holds for units that come out of order
_DECODER_FRAMES = 10  # that an open decoder keeps for reference and reordering, about


class Track(msgspec.Struct, frozen=True, array_like=True):
    codec: str
    extradata: bytes
    tag: str
    reorder_depth: int
    coded_size: Size
    size: Size  # in square pixels, before turning
    orientation: int  # as in EXIF
    colorspace: int  # a container can state these where the packets do not
    color_range: int
    primaries: int
    transfer: int
    pixel_format: str
    bits_per_pixel: int
    palette: bytes = b""  # which AVI and MOV keep outside the packets


class Run(msgspec.Struct, array_like=True):
    """Packets in decoding order from a keyframe on, with their timestamps, and the frames wanted from them."""

    packets: list[tuple[int, memoryview]]
    wanted: list[int]  # ascending


class Clip(msgspec.Struct, array_like=True):
    track: Track
    runs: list[Run]


Accelerator = Callable[[Track, Run], list[av.VideoFrame] | None]  # the wanted frames, or None to leave them to us


class ClipReader:
    """Decodes forwards and keeps its place, so that units that share a clip decode it once between them."""

    def __init__(self, source: bytes, limits: MediaLimits, accelerator: Accelerator | None = None) -> None:
        with decoding("video"):
            self._clip = msgspec.msgpack.decode(source, type=Clip)
        track = self._clip.track
        check_codec(track.codec)
        check_size(track.coded_size, limits)
        check_size(track.size, limits)
        self._limits = limits
        self._accelerator = accelerator
        self._lock = threading.Lock()
        self._frames: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._current: tuple[int, av.VideoFrame] | None = None  # the last that `_frames` gave
        self._passed: dict[int, av.VideoFrame] = {}
        self._last = max((time for run in self._clip.runs for time in run.wanted), default=0)
        self._num_source_bytes = len(source)

    @property
    def num_bytes(self) -> int:
        """What it holds between two reads."""
        held = sum(map(_frame_bytes, self._passed.values()))
        if self._current:
            time, frame = self._current
            held += _frame_bytes(frame) * (1 if time == self._last else _DECODER_FRAMES)
            if self._accelerator and time != self._last:
                held += PASSED_BYTES  # it returns a run's frames all at once
        return self._num_source_bytes + held

    def read(self, times: tuple[int, ...], alpha: Alpha) -> Iterator[Image.Image]:
        return map(Image.fromarray, self.read_arrays(times, alpha))

    def read_arrays(self, times: tuple[int, ...], alpha: Alpha) -> Iterator[np.ndarray]:
        with decoding("video"):
            with self._lock:
                frames = {time: self._take(time) for time in dict.fromkeys(times)}
            reformatter = VideoReformatter()
            for time in times:
                yield self._to_array(frames[time], alpha, reformatter)

    def _take(self, time: int) -> av.VideoFrame:
        if time in self._passed:
            return self._passed.pop(time)
        if self._current and self._current[0] == time:
            return self._current[1]
        current = self._current
        self._current = None  # after an error, the next read starts afresh
        if current is None or time < current[0]:
            self._frames = _decode_clip(self._clip, time, self._limits, self._accelerator)
        for position, frame in self._frames:
            if position == time:
                self._current = (time, frame)
                if time == self._last:
                    self._frames = iter(())  # frees the decoder
                return frame
            self._passed[position] = frame
            if (len(self._passed) - 1) * _frame_bytes(frame) > PASSED_BYTES:
                del self._passed[next(iter(self._passed))]
        raise MediaError("The video lacks a frame that was planned.")

    def _to_array(self, frame: av.VideoFrame, alpha: Alpha, reformatter: VideoReformatter) -> np.ndarray:
        track = self._clip.track
        transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        # A recording can change its size midway, and its shape when the phone is turned: that gets bars.
        shares = (frame.width / track.coded_size[0], frame.height / track.coded_size[1])
        fills = [share / max(shares) if min(shares) < 0.95 * max(shares) else 1 for share in shares]
        size = [max(1, round(length * fill)) for length, fill in zip(track.size, fills, strict=True)]
        pixel_format = "rgba" if transparent else "rgb24"
        rgb = reformatter.reformat(frame, width=size[0], height=size[1], format=pixel_format, threads=1).to_ndarray()
        is_upright = track.orientation == 1 and tuple(size) == track.size
        if is_upright and not transparent and is_standard(track.primaries, track.transfer):
            return rgb  # Pillow would copy it several times, holding the GIL
        image = to_rgb(to_standard(Image.fromarray(rgb), track.primaries, track.transfer), alpha)
        if image.size != track.size:
            image = ImageOps.pad(image, track.size)
        return np.asarray(turn_upright(image, track.orientation))


def check_codec(name: str) -> None:
    if name not in CODECS and name != IMAGES:
        raise MediaError("The video's codec is not supported. H.264, HEVC, VP8, VP9 and AV1 are.")


def _frame_bytes(frame: av.VideoFrame) -> int:
    return sum(plane.buffer_size for plane in frame.planes)


def _decode_clip(
    clip: Clip, start: int, limits: MediaLimits, accelerator: Accelerator | None
) -> Iterator[tuple[int, av.VideoFrame]]:
    """The frame on screen at each wanted time, from the run that holds `start`."""
    pending: deque[int] = deque()
    shown = None
    for run in clip.runs:
        if not run.wanted or run.wanted[-1] < start:
            continue
        pending += run.wanted
        is_first = True  # of its run, whose first wanted time it serves even if it comes late
        for frame in (accelerator and accelerator(clip.track, run)) or _decode_run(clip.track, run, limits):
            frame.colorspace = clip.track.colorspace
            frame.color_range = clip.track.color_range
            # Some packets show nothing new (hidden references, second fields, damage), and leave the last on screen.
            while pending and frame.pts is not None and pending[0] <= frame.pts:
                time = pending.popleft()
                if time == frame.pts or is_first or shown is None:
                    yield time, frame
                else:
                    yield time, shown
            shown = frame
            is_first = False
        while pending and shown is not None:
            yield pending.popleft(), shown
    if pending:
        raise MediaError("The video is damaged where a frame is taken from it.")


def _decode_run(track: Track, run: Run, limits: MediaLimits) -> Iterator[av.VideoFrame]:
    if track.codec != IMAGES:
        decoder = open_decoder(track, limits)
        yield from Player(decoder).play(_feed(decoder, track, run))
        return
    for time, data in run.packets:
        frame = av.VideoFrame.from_ndarray(np.asarray(decode_image(bytes(data), "white", limits)), "rgb24")
        frame.pts = time
        yield frame


def open_decoder(track: Track, limits: MediaLimits, hardware: HWAccel | None = None) -> av.VideoCodecContext:
    decoder = av.VideoCodecContext.create(track.codec, "r", hardware)
    assert isinstance(decoder, av.VideoCodecContext)
    decoder.options = {"max_pixels": str(limits.max_image_pixels)}
    decoder.extradata = track.extradata or None
    decoder.width, decoder.height = track.coded_size
    decoder.reorder_depth = track.reorder_depth
    if hardware is None:
        decoder.pix_fmt = track.pixel_format
        decoder.bits_per_coded_sample = track.bits_per_pixel
    if track.tag:
        decoder.codec_tag = track.tag
    decoder.thread_count = 1  # units are decoded side by side
    return decoder


def decode_packets(decoder: av.VideoCodecContext, track: Track, run: Run) -> Iterator[av.VideoFrame]:
    """Raises at the first bad packet."""
    for packet in _feed(decoder, track, run):
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _feed(decoder: av.VideoCodecContext, track: Track, run: Run) -> Iterator[av.Packet]:
    wanted = set(run.wanted)
    for time, data in run.packets:
        if track.codec == "h264":  # where it is safe to skip the frames that no other refers to
            if time not in wanted and _is_disposable(data, track.extradata):
                continue  # the decoder would skip it too, but each call gives up the GIL and must win it back
            decoder.skip_frame = "DEFAULT" if time in wanted else "NONREF"
        packet = make_packet(data, time)
        if track.palette:
            palette = PacketSideData(packet_sidedata_type_from_literal("palette"), len(track.palette))  # type: ignore[call-arg]
            palette.update(track.palette)
            packet.set_sidedata(palette)
        yield packet


def _is_disposable(packet: memoryview, extradata: bytes) -> bool:
    """Whether an H.264 packet holds only slices that nothing refers to, behind 4-byte lengths as in MP4."""
    if len(extradata) < 5 or extradata[0] != 1 or extradata[4] & 3 != 3:
        return False
    start = 0
    while start + 4 < len(packet) and packet[start + 4] == 1:
        start += 4 + int.from_bytes(packet[start : start + 4])
    return start == len(packet)
