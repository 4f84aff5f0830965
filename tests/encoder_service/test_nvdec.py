"""Video through the GPU's decoders. Without a GPU a software decoder stands in, which still tests their use."""

from unittest.mock import Mock

import av
import msgspec
import numpy as np
import pytest

from encoder_service.nvdec import GpuVideo
from processors.media import clip
from processors.media.clip import Clip, ClipReader
from processors.media.video import probe_video
from processors.options import MediaLimits
from tests.processors.media.files import decode_plainly, make_video

LIMITS = MediaLimits()
GROUPS = [[0, 5], [11, 13], [14, 23]]


@pytest.fixture
def gpu(device, monkeypatch):
    gpu = GpuVideo(device, LIMITS)
    opener = gpu._open if device.type == "cuda" else lambda track: clip.open_decoder(track, LIMITS)
    monkeypatch.setattr(gpu, "_open", Mock(side_effect=opener))
    return gpu


def video(codec="libx264"):
    return make_video("mp4", codec, {"g": "12"}, 24, 10, "yuv420p", None, None, (648, 360))


def read(data, gpu, orientation=1):
    frames = []
    for source, groups in probe_video(data, LIMITS).cut(GROUPS):
        parts = msgspec.msgpack.decode(source, type=Clip)
        turned = Clip(msgspec.structs.replace(parts.track, orientation=orientation), parts.runs)
        reader = ClipReader(msgspec.msgpack.encode(turned), LIMITS, gpu)
        frames += [frame for times in groups for frame in reader.read_arrays(times, "white")]
    return np.stack(frames)


def plainly(data):
    frames = decode_plainly(data)
    return np.stack([frames[index][1] for group in GROUPS for index in group])


def test_frames_equal_a_plain_decode_and_are_turned_upright(gpu, monkeypatch):
    data = video()
    monkeypatch.setattr(clip, "_decode_run", Mock(side_effect=AssertionError("the CPU was used")))
    np.testing.assert_array_equal(read(data, gpu), plainly(data))
    np.testing.assert_array_equal(read(data, gpu, orientation=6), np.rot90(plainly(data), -1, (1, 2)))
    assert gpu._open.call_count == 2  # one for each track, however many runs


@pytest.mark.parametrize(("codec", "is_tried"), [("libx264", True), ("mpeg4", False)])
def test_the_cpu_takes_what_the_gpu_cannot(gpu, codec, is_tried):
    data, gpu._open.side_effect = video(codec), av.ExternalError(0, "no video engine")
    np.testing.assert_array_equal(read(data, gpu), plainly(data))
    assert gpu._open.called == is_tried
