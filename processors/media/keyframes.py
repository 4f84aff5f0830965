"""Tells the keyframes at which decoding cannot start, though the container says that it can."""

import re

import av

MOST_UNITS = 64  # that are looked at in a packet
EMPTY_FRAME_BYTES = 19  # at most, in MPEG-4


def is_false_start(keyframe: av.Packet, decoder: av.VideoCodecContext) -> bool:
    if decoder.name == "gif":  # its frames are drawn over one another
        return True
    if decoder.name == "mpeg4":  # Xvid and DivX pack two frames in one packet, and follow it with an empty frame
        return keyframe.size <= EMPTY_FRAME_BYTES
    if decoder.name not in ("h264", "hevc"):
        return False
    data = memoryview(keyframe)
    starts = _unit_starts(data, decoder)
    return not starts or (decoder.name == "h264" and _is_predicted(data, starts))


def _unit_starts(data: memoryview, decoder: av.VideoCodecContext) -> list[int]:
    """Where each NAL unit begins. None does in a packet whose lengths do not add up, which a decoder drops."""
    header = decoder.extradata or b""
    width_at = 4 if decoder.name == "h264" else 21
    if header[:1] != b"\x01" or len(header) <= width_at:  # a start code comes before each unit, and not a length
        return [found.end() for found in re.finditer(b"\0\0\x01", data[:4096])]
    width = (header[width_at] & 3) + 1
    starts: list[int] = []
    at = 0
    while at + width < len(data) and len(starts) < MOST_UNITS:
        if not (length := int.from_bytes(data[at : at + width], "big")):
            break
        starts.append(at + width)
        at += width + length
    return starts if at <= len(data) else []


def _is_predicted(data: memoryview, starts: list[int]) -> bool:
    """Low-latency H.264 marks where a gradual refresh begins as a keyframe, but decoding from there gives garbage."""
    for at in starts:
        if at + 1 < len(data) and data[at] & 31 in (1, 5):  # the first slice; a 5 is always an intra picture
            return data[at] & 31 == 1 and data[at + 1] >> 4 != 0b1011 and data[at + 1] != 0b1000_1000  # types 2 and 7
    return False
