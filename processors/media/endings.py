"""Tells whether a file ends where it says it does. Demuxers play whatever is there, so half an upload would pass.

Live recordings and streams state no length, and end wherever they end.
"""

import re

PLACEHOLDER = 0x7F00_0000  # a program that writes to a pipe states a length above this
SLACK = 64  # bytes: some programs count their own header into the length


def is_cut_short(data: bytes, demuxer: str) -> bool:
    match demuxer.partition(",")[0]:
        case "wav" | "avi" | "aiff":
            length = int.from_bytes(data[4:8], "little" if data.startswith(b"RIFF") else "big")
            return len(data) + SLACK < length < PLACEHOLDER
        case "mov":
            return _has_short_box(data)
        case "matroska":
            return _has_short_segment(data)
        case "ogg":
            table = data.rfind(b"OggS\0") + 27  # of the last page's segments
            return table > len(data) or table + data[table - 1] + sum(data[table : table + data[table - 1]]) > len(data)
        case "mp3":
            return _has_short_frames(data)
        case "gif":  # the trailer is often left out, or followed by padding
            return not data.endswith(b"\0") and b"\0;" not in data[-SLACK:]
    return False


def _has_short_box(data: bytes) -> bool:
    start = 0
    while (kind := data[start + 4 : start + 8]).isalnum():
        length = int.from_bytes(data[start : start + 4], "big")
        if length == 1:
            length = int.from_bytes(data[start + 8 : start + 16], "big")
        if length < 8:  # it runs to the end of the file
            break
        if (start := start + length) > len(data):
            return kind in (b"mdat", b"moov", b"moof")
    return False


def _has_short_segment(data: bytes) -> bool:
    start = data.find(b"\x18\x53\x80\x67", 0, 256) + 4
    if not 4 <= start < len(data):
        return False
    width = 9 - data[start].bit_length()  # a length's leading zeros count its further bytes
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(data[start : start + width], "big") & unknown
    return length != unknown and start + width + length > len(data)


def _has_short_frames(data: bytes) -> bool:
    """Most encoders put the counts of frames and of bytes into the first frame, which follows any ID3 tag."""
    start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10])) if data.startswith(b"ID3") else 0
    counts = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", data[start : start + 64], re.DOTALL)
    return counts is not None and int.from_bytes(counts[1], "big") > 1.02 * len(data) + SLACK
