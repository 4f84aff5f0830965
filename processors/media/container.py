"""Opens audio and video files, by their bytes and among formats that cannot name other files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import av
from av.container import InputContainer
from av.stream import Stream

from processors.media.endings import is_cut_short
from protocol.units import MediaError

DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,yuv4mpegpipe,ogg,wav,w64,aiff,caf,mp3,aac,flac,amr"
NOT_MEDIA = {
    "video": "The data is not an MP4, MOV, WebM, MKV, AVI or GIF video, or it is cut short.",
    "audio": "The data is not a WAV, MP3, FLAC, Ogg, M4A or WebM recording, or it is cut short.",
}


@contextmanager
def open_container(data: bytes, kind: str, max_pixels: int) -> Iterator[InputContainer]:
    # Opening may decode a frame to learn about a stream, so the pixel limit applies here too.
    options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "none", "max_pixels": str(max_pixels)}
    try:
        container = av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError) as error:
        raise MediaError(NOT_MEDIA[kind]) from error
    with container, decoding(kind):
        if is_cut_short(data, container.format.name):
            raise MediaError("The file is cut short.")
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
    stated, start = (stream.container.duration or 0) / av.time_base, stream.start_time or 0  # type: ignore[attr-defined]
    stated = stated or seconds + 60  # a live recording states none, and is looked at just past the limit
    if stated <= seconds or not (tick := stream.time_base):
        return False
    with open_container(data, stream.type, max_pixels) as container, suppress(av.FFmpegError):  # seeking may fail
        stream = container.streams[stream.index]
        container.seek(start + int(stated / tick), stream=stream)
        return any(((packet.pts or start) - start) * tick > seconds for packet in islice(container.demux(stream), 1000))
    return False


def read_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    # An MP4 lists its packets in advance, so a short one, in any stream, means that the rest is missing.
    indexed = container.format.name.startswith("mov")
    for packet in container.demux() if indexed else container.demux(stream):
        if indexed and packet.is_corrupt:
            raise MediaError("The file is cut short.")
        if packet.size and packet.stream.index == stream.index:
            yield packet
