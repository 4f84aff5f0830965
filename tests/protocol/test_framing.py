import contextlib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.framing import ProtocolError, pack, unpack
from protocol.messages import Cancel, Encode, Hello, Result
from protocol.units import Unit

PREAMBLE = b"EPD\x00\x03"
UNIT = Unit(b"k" * 32, b"s" * 32, "vision", b"", 4, 16)


def test_the_layout_is_the_documented_one_and_the_payload_is_not_copied():
    payload = bytearray(b"rows")
    frames = pack(Result(7, cached=False), memoryview(payload))
    assert frames[0] == PREAMBLE
    assert msgspec.msgpack.decode(frames[1]) == {"type": "Result", "job": 7, "cached": False}
    message, view = unpack(frames)
    assert message == Result(7, cached=False) and view.obj is payload


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([], "does not speak"),
        ([b"GET /"], "does not speak"),
        ([b"EPD\x00\x09", b"a", b"later", b"layout"], r"versions differ \(9 and 3\)"),
        ([PREAMBLE], "1 frames"),
        ([*pack(Cancel(1)), b"", b""], "4 frames"),
        ([PREAMBLE, bytes(2 << 20)], "bytes"),
        (pack(Cancel(-1)), "malformed"),
        (pack(Hello(b"short")), "malformed"),
        ([PREAMBLE, pack(Encode(0, UNIT, 1, ""))[1].replace(b"num_rows\x04", b"num_rows\xff")], "out of range"),
    ],
)
def test_bad_frames_are_refused_with_the_reason(frames, reason):
    with pytest.raises(ProtocolError, match=reason):
        unpack(frames)


@given(st.integers(0, 170), st.binary(max_size=4))
def test_a_damaged_header_raises_nothing_but_a_protocol_error(position, junk):
    header = pack(Encode(0, UNIT, 1, "request"))[1]
    with contextlib.suppress(ProtocolError):
        assert isinstance(unpack([PREAMBLE, header[:position] + junk + header[position + 1 :]])[0], Encode)
