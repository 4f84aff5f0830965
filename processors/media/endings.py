"""Where a file says that it ends. FFmpeg plays whatever is there, so half an upload, or half of two files, would pass.

The lengths come from FFmpeg's index where it has one, and from the header elsewhere. Live recordings state none.
Each format here is one for which FFmpeg's own signs fail:

- It marks no packet of a cut Ogg, MP3, GIF, Matroska or AIFF, nor of an MP4 or AVI that is cut between two packets.
- It marks the last packet of a whole WAV that was written to a pipe, as it does that of a cut one.
- Its duration may be a guess from an MP3's first frame, or a Matroska header's wrong claim.
"""

import io
import re
from collections import deque

import av
from av.container import InputContainer
from PIL import Image

SLACK = 64  # bytes: some programs count their own header into the length
PLACEHOLDER = 10**9  # a program that streams a file cannot know its length, and states at least this
# Apart, and each starting with fixed bytes, they are searched for several times faster than as one pattern.
OPENINGS = (rb"ftyp(?<=\0\0\0.ftyp)", rb"RIFF....(WAVE|AVI )", rb"FORM....AIF", rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86")
SIGNED = (b"RF64", b"riff", b"caff", b"FLV", b"\x30\x26\xb2\x75")  # RF64, Wave64, CAF, FLV and ASF begin so
SIGNATURE_BYTES = 12  # which are alike in all files that one program writes in such a format
TAGS = (b"ID3", b"TAG", b"APETAGEX")


def is_cut_short(data: bytes, demuxer: str, container: InputContainer | None = None) -> bool:
    """`container` is the file, if it is open already."""
    if container is None:
        with av.open(io.BytesIO(data), "r", demuxer.partition(",")[0]) as opened:
            return is_cut_short(data, demuxer, opened)
    if demuxer == "ogg":
        return _has_short_page(data)
    if demuxer == "mp3":
        return _has_short_frames(data)
    if demuxer == "gif":
        return not data.endswith(b"\0;") and _has_short_last_frame(data)
    if demuxer.startswith("mov") and _has_short_index(data):
        return True
    return _stated_end(data, container) > len(data)


def is_joined(data: bytes, container: InputContainer) -> bool:
    """Whether another file follows, which FFmpeg would leave out."""
    if container.format.name == "gif":
        return b"\0;GIF89a" in data
    if data.startswith(SIGNED):
        return data.find(data[:SIGNATURE_BYTES], 1) > 0
    end = _stated_end(data, container)
    return any(re.compile(opening, re.DOTALL).search(data, end) for opening in OPENINGS)


def runs_on(data: bytes, container: InputContainer) -> bool:
    """Whether a WAV's samples go on past their stated end, as when a recorder never came back to its header."""
    if container.format.name != "wav":
        return False
    end = _stated_end(data, container)
    if len(data) - end <= 2 * SLACK or data.count(0, end) == len(data) - end:
        return False
    following = data[end : end + 16].removeprefix(b"\0")
    is_chunk = following[:4].strip().isalnum() and int.from_bytes(following[4:8], "little") <= len(data) - end
    return not is_chunk and not following.startswith(TAGS)


def _stated_end(data: bytes, container: InputContainer) -> int:
    """The file's own length, if it states none."""
    demuxer = container.format.name.partition(",")[0]
    indexes = [stream.index_entries for stream in container.streams if len(stream.index_entries)]
    if demuxer == "mov" and indexes:
        return max(index[-1].pos + index[-1].size for index in indexes)
    if demuxer == "matroska":
        return _segment_end(data)
    if demuxer not in ("wav", "avi", "aiff"):
        return len(data)
    start = 8
    if demuxer == "wav" and indexes and data.startswith(b"data", indexes[0][0].pos - 8):
        start = indexes[0][0].pos  # the samples' own length counts, whatever the outer one says
    length = int.from_bytes(data[start - 4 : start], "little" if data.startswith(b"RIFF") else "big")
    if data.startswith(b"RF64"):
        length = int.from_bytes(data[28:36], "little")
    if length == 0 or length >= max(PLACEHOLDER, 2 * len(data)) or len(data) < start + length <= len(data) + SLACK:
        return len(data)
    return start + length


def _segment_end(data: bytes) -> int:
    start = data.find(b"\x18\x53\x80\x67", 0, 256) + 4
    if not 4 <= start < len(data):
        return len(data)
    width = 9 - data[start].bit_length()  # a length's leading zeros count its further bytes
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[start : start + width], "big") & unknown
    return len(data) if length == unknown else start + width + length


def _has_short_index(data: bytes) -> bool:
    """FFmpeg takes the tracks that half an MP4's index still lists."""
    start = 0
    while (kind := data[start + 4 : start + 8]).isalnum():
        length = int.from_bytes(data[start : start + 4], "big")
        if length == 1:
            length = int.from_bytes(data[start + 8 : start + 16], "big")
        if length < 8:  # it runs to the end of the file
            break
        start += length
        if start > len(data):
            return kind in (b"moov", b"moof")
    return False


def _has_short_page(data: bytes) -> bool:
    table = data.rfind(b"OggS\0") + 27  # of the last page's segments
    if table > len(data):
        return True
    body = table + data[table - 1]
    return body + sum(data[table:body]) > len(data)


def _has_short_frames(data: bytes) -> bool:
    """Most encoders put the counts of frames and of bytes into the first frame, which follows any ID3 tag."""
    start = 0
    if data.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10]))
    counts = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", data[start : start + 64], re.DOTALL)
    return counts is not None and int.from_bytes(counts[1], "big") > 1.02 * len(data) + SLACK


def _has_short_last_frame(data: bytes) -> bool:
    """Pillow's verdict on a GIF's last frame. It is given only that and the first, which holds the header."""
    with av.open(io.BytesIO(data), "r", "gif") as container:
        packets = (bytes(packet) for packet in container.demux() if packet.size)
        frames = [next(packets, b""), *deque(packets, maxlen=1)]
    try:
        with Image.open(io.BytesIO(b"".join(frames)), formats=["GIF"]) as image:
            image.seek(len(frames) - 1)
            image.load()
    except Exception:  # Pillow's readers raise many kinds of error on damaged files
        return True
    return False
