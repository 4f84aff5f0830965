from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest

from processors import clip
from processors.clip import ClipReader
from processors.options import MediaLimits
from processors.video import probe_video
from protocol.units import MediaError
from tests.processors.media import decode_plainly, make_video

LIMITS = MediaLimits()
OPEN_H264 = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
OPEN_HEVC = {"x265-params": "keyint=12:min-keyint=12:bframes=4:b-adapt=0:open-gop=1:log-level=none:pools=none"}
ONE_KEYFRAME = {"x264-params": "keyint=infinite:scenecut=0"}
KINDS = {
    "open H.264": ("mp4", "libx264", OPEN_H264),
    "open HEVC": ("mp4", "libx265", OPEN_HEVC),
    "one keyframe": ("mp4", "libx264", ONE_KEYFRAME),
    "Matroska": ("matroska", "libx264", OPEN_H264),
    "transport stream": ("mpegts", "libx264", OPEN_H264),
    "VP8": ("webm", "libvpx", {"g": "15"}),
    "VP9": ("webm", "libvpx-vp9", {"g": "15", "cpu-used": "8"}),
    "AV1": ("mp4", "libsvtav1", {"g": "16", "preset": "12"}),
    "MPEG-4 in AVI": ("avi", "mpeg4", {"g": "12", "bf": "2"}),
    "MPEG-2": ("mpegts", "mpeg2video", {"g": "12", "bf": "2"}),
    "Motion JPEG": ("avi", "mjpeg", {}, 20, 10, "yuvj420p"),
    "ProRes": ("mov", "prores", {}, 20, 10, "yuv422p10le"),
    "GIF": ("gif", "gif", {}, 20, 10, "rgb8"),
}


def read(video, groups):
    cuts = video.cut(groups)
    return [list(ClipReader(source, LIMITS).read(times, "white")) for source, shared in cuts for times in shared]


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_alone_equals_a_plain_decode(kind):
    data = make_video(*KINDS[kind])
    video, expected = probe_video(data, LIMITS), decode_plainly(data)
    assert (len(video.frames), video.rate) == (len(expected), 10)
    for index, (_, pixels) in enumerate(expected):
        np.testing.assert_array_equal(read(video, [[index]])[0][0], pixels)


def test_a_rate_survives_rounded_timestamps():
    video = probe_video(make_video("matroska", "libx264", rate=Fraction(30_000, 1001)), LIMITS)
    assert video.rate == 30_000 / 1001 and len(set(video.frames)) == 60


def test_a_clip_holds_only_the_packets_that_it_needs():
    data = make_video("mp4", "libx264", {"g": "10"}, count=300)
    ((source, _),) = probe_video(data, LIMITS).cut([[5, 295]])
    assert len(source) < len(data) / 10


def test_one_keyframe_is_sent_and_decoded_once(monkeypatch):
    data = make_video(*KINDS["one keyframe"])
    expected = decode_plainly(data)
    groups = [[index, index + 2] for index in range(0, 56, 4)]
    ((source, times),) = probe_video(data, LIMITS).cut(groups)
    runs, decode_run = [], clip._decode_run
    monkeypatch.setattr(clip, "_decode_run", lambda *arguments: runs.append(1) or decode_run(*arguments))
    reader = ClipReader(source, LIMITS)
    with ThreadPoolExecutor(4) as threads:
        images = list(threads.map(lambda group: list(reader.read(group, "white")), times))
    assert len(runs) == 1
    np.testing.assert_array_equal(np.array(images), [[expected[index][1] for index in group] for group in groups])
    np.testing.assert_array_equal(next(reader.read(times[3], "white")), expected[12][1])  # a retry goes back


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_is_applied(turns, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    data = make_video("mp4", "libx264", count=1, prepare=prepare)
    expected = np.rot90(decode_plainly(data)[0][1], turns)
    video = probe_video(data, LIMITS)
    assert video.size == expected.shape[1::-1]
    np.testing.assert_array_equal(read(video, [[0]])[0][0], expected[:, ::-1] if mirrored else expected)


def test_wide_pixels_are_made_square():
    video = probe_video(make_video("mp4", "libx264", {"x264-params": "sar=2/1"}, count=1), LIMITS)
    assert video.size == read(video, [[0]])[0][0].size == (128, 48)


def test_an_upload_cut_off_after_its_index_is_refused():
    data = make_video("mp4", "libx264", {"g": "30"}, muxer={"movflags": "frag_keyframe+empty_moov"})
    with pytest.raises(MediaError, match="cut short"):
        probe_video(data[: len(data) * 2 // 3], LIMITS)


def test_limits_are_named():
    data = make_video("mp4", "libx264")
    with pytest.raises(MediaError, match="--max-video-seconds"):
        probe_video(data, MediaLimits(max_video_seconds=5))
    with pytest.raises(MediaError, match="--max-image-pixels"):
        probe_video(data, MediaLimits(max_image_pixels=1000))


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    (tmp_path / "inner.mp4").write_bytes(make_video("mp4", "libx264"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(MediaError, match="is not an MP4"):
        probe_video(b"ffconcat version 1.0\nfile inner.mp4\n", LIMITS)
