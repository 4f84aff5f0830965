"""Opens audio and video files, by their bytes and among formats that cannot name other files, and decodes packets."""

import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import av
from av.container import InputContainer
from av.stream import Stream

from processors.media.endings import is_cut_short, is_joined, runs_on
from protocol.units import MediaError

DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ivf,yuv4mpegpipe,ogg,wav,w64,aiff,caf,mp3,aac,flac,amr"
NOT_MEDIA = {
    "video": "The data is not an MP4, MOV, WebM, MKV, AVI or GIF video, or it is cut short.",
    "audio": "The data is not a WAV, MP3, FLAC, Ogg, M4A or WebM recording, or it is cut short.",
}
RAW_VIDEO = "The data is a raw video stream, which holds no timestamps. Put it in an MP4 or MKV container."
JOINED = "The data is several files joined end to end. Send each as a part of its own."
CUT_SHORT = "The file is cut short."
START_CODE = re.compile(rb"\0\0\0?\x01(?!.ftyp|mdat)", re.DOTALL)
LONGEST_BROADCAST_GAP = 10  # seconds: after a longer one, a broadcast stream has changed its clock
PAUSE_BYTES = 8  # a packet this small marks a pause, which some decoders report as an error
FEW_PACKETS = 8
MARKED_WHEN_CUT = ("flv", "ivf", "w64")  # `endings` has the formats where that mark is missing or misleads


@contextmanager
def open_container(data: bytes, kind: str, max_pixels: int) -> Iterator[InputContainer]:
    with _open(data, kind, max_pixels) as container, decoding(kind):
        if is_cut_short(data, container.format.name, container):
            raise MediaError(CUT_SHORT)
        if is_joined(data, container):
            raise MediaError(JOINED)
        if not runs_on(data, container):
            yield container
            return
    with _open(data, kind, max_pixels, ignore_length="1") as container, decoding(kind):
        yield container


@contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Turns the decoder's complaints into a message for the client."""
    try:
        yield
    except MediaError:
        raise
    except (av.FFmpegError, OSError, ValueError, IndexError, OverflowError) as error:
        raise MediaError(f"The {kind} is damaged, cut short, or in a codec that cannot be decoded.") from error


def surely_longer(data: bytes, stream: Stream, seconds: float, max_pixels: int) -> bool:
    """Spares reading a long file to refuse it. A header proves nothing, so its claim is checked at the file's end."""
    stated = (stream.container.duration or 0) / av.time_base  # type: ignore[attr-defined]
    stated = stated or seconds + 60  # a live recording states none, and is looked at just past the limit
    if stated <= seconds or not (tick := stream.time_base):
        return False
    start = stream.start_time or 0
    with _open(data, stream.type, max_pixels) as container, suppress(av.FFmpegError):  # seeking may fail
        stream = container.streams[stream.index]
        container.seek(start + int(stated / tick), stream=stream)
        return any(((packet.pts or start) - start) * tick > seconds for packet in islice(container.demux(stream), 1000))
    return False


def is_broadcast(stream: Stream) -> bool:
    """Such streams are joined end to end, each with a clock of its own."""
    return stream.container.format.name.startswith("mpeg")


def read_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    """Raises at the end if FFmpeg found the file's last packet incomplete, unless it is a live recording."""
    is_judged = container.format.name in MARKED_WHEN_CUT and bool(container.duration)
    is_incomplete = False
    for packet in container.demux() if is_judged else container.demux(stream):
        if not packet.size:
            continue
        is_incomplete = is_judged and packet.is_corrupt
        if not is_judged or packet.stream_index == stream.index:
            yield packet
    if is_incomplete:
        raise MediaError(CUT_SHORT)


def packet_contents(packet: av.Packet, data: bytes) -> memoryview:
    """Where the file holds a packet in one piece, a view of that: most packets of a long video are never needed."""
    position = packet.pos or 0
    for start in range(position, position + 9):
        if data.startswith(packet, start):
            return memoryview(data)[start : start + packet.size]
    return memoryview(bytes(packet))


def make_packet(data: memoryview, time: int) -> av.Packet:
    packet = av.Packet(len(data))  # allocated with the padding that decoders read into
    packet.update(data)  # type: ignore[arg-type]
    packet.pts = time
    return packet


class Player:
    """Decodes as a player does, going on past a bad packet. At the end it refuses if more were lost than read."""

    def __init__(self, decoder: av.AudioCodecContext | av.VideoCodecContext) -> None:
        self._decoder = decoder
        self._num_read = 0
        self._num_lost = 0
        decoder.open(strict=False)

    def decode(self, packet: av.Packet | None) -> list[Any]:
        """The frames that a packet completes. None ends the stream."""
        try:
            frames = self._decoder.decode(packet)
        except av.FFmpegError:
            self._num_lost += packet is not None and packet.size > PAUSE_BYTES
            return []
        self._num_read += 1
        if packet is None and self._num_lost > max(FEW_PACKETS, self._num_read):
            raise MediaError(f"The {self._decoder.type} is damaged: most of a stretch of it cannot be decoded.")
        return frames

    def play(self, packets: Iterable[av.Packet]) -> Iterator[Any]:
        for packet in packets:
            yield from self.decode(packet)
        yield from self.decode(None)


def _open(data: bytes, kind: str, max_pixels: int, **options: str) -> InputContainer:
    # Opening may decode a frame to learn about a stream, so the pixel limit applies here too.
    options |= {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(max_pixels)}
    try:
        return av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        is_raw = kind == "video" and START_CODE.match(data)
        raise MediaError(RAW_VIDEO if is_raw else NOT_MEDIA[kind]) from error
