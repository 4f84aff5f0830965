"""A video that a client sends as a list of images, packed as one file so that it is planned as any other video."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from protocol.units import MediaError

SIGNATURE = b"\x89frames\n"
DEFAULT_RATE = 2.0


class FrameList(msgspec.Struct, array_like=True):
    images: Annotated[list[memoryview], msgspec.Meta(min_length=1)]
    rate: Annotated[float, msgspec.Meta(gt=0, le=1000)]  # frames a second


def join_frames(images: Sequence[bytes | memoryview], rate: float = DEFAULT_RATE) -> bytes:
    return SIGNATURE + msgspec.msgpack.encode((images, float(rate)))


def split_frames(data: bytes) -> FrameList | None:
    """None for any other file."""
    if not data.startswith(SIGNATURE):
        return None
    try:
        return msgspec.msgpack.decode(memoryview(data)[len(SIGNATURE) :], type=FrameList)
    except msgspec.DecodeError:
        raise MediaError("The list of frames is empty or damaged.") from None
