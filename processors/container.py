"""Opens audio and video files, by their bytes and among formats that cannot name other files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import av
from av.container import InputContainer
from av.stream import Stream

from protocol.units import MediaError

DEMUXERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,gif,ogg,wav,w64,aiff,caf,mp3,aac,flac,amr"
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


def read_packets(container: InputContainer, stream: Stream) -> Iterator[av.Packet]:
    # An MP4 lists its packets in advance, so a short one, in any stream, means that the rest is missing.
    indexed = container.format.name.startswith("mov")
    for packet in container.demux() if indexed else container.demux(stream):
        if indexed and packet.is_corrupt:
            raise MediaError("The file is cut short.")
        if packet.size and packet.stream.index == stream.index:
            yield packet
