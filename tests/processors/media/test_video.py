import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest

from processors.media import clip
from processors.media.clip import ClipReader
from processors.media.video import probe_video
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import DATA
from tests.processors.media.files import decode_plainly, make_video, repeat

LIMITS = MediaLimits()
OPEN_H264 = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
OPEN_HEVC = {"x265-params": "keyint=12:min-keyint=12:bframes=4:b-adapt=0:open-gop=1:log-level=none:pools=none"}
ONE_KEYFRAME = {"x264-params": "keyint=infinite:scenecut=0"}
GRADUAL = {"x264-params": "keyint=8:intra-refresh=1:scenecut=0:bframes=0:ref=1"}
KINDS = {
    "open H.264": ("mp4", "libx264", OPEN_H264),
    "open HEVC": ("mp4", "libx265", OPEN_HEVC),
    "one keyframe": ("mp4", "libx264", ONE_KEYFRAME),
    "gradual refresh": ("mp4", "libx264", GRADUAL, 30, 10, "yuv420p", None, None, (160, 48)),
    "gradual refresh in a stream": ("mpegts", "libx264", GRADUAL, 30, 10, "yuv420p", None, None, (160, 48)),
    "Matroska": ("matroska", "libx264", OPEN_H264),
    "transport stream": ("mpegts", "libx264", OPEN_H264),
    "VP8": ("webm", "libvpx", {"g": "15"}),
    "VP9": ("webm", "libvpx-vp9", {"g": "15", "cpu-used": "8"}),
    "AV1": ("mp4", "libsvtav1", {"g": "16", "preset": "12"}),
    "MPEG-4 in AVI": ("avi", "mpeg4", {"g": "12", "bf": "2"}),
    "MPEG-2": ("mpegts", "mpeg2video", {"g": "12", "bf": "2"}),
    "Motion JPEG": ("avi", "mjpeg", {}, 20, 10, "yuvj420p"),
    "ProRes": ("mov", "prores", {}, 20, 10, "yuv422p10le"),
    "uncompressed AVI": ("avi", "rawvideo", {}, 6, 10, "bgr24"),
    "uncompressed MOV": ("mov", "rawvideo", {}, 6, 10, "uyvy422"),
    "Y4M": ("yuv4mpegpipe", "rawvideo", {}, 6),
    "v210": ("mov", "v210", {}, 6, 10, "yuv422p10le"),
    "HuffYUV": ("avi", "huffyuv", {}, 6, 10, "yuv422p"),
    "QuickTime Animation": ("mov", "qtrle", {}, 20, 10, "rgb24"),
    "a palette in MOV": ("mov", "qtrle", {}, 20, 10, "gray"),
    "odd sides": ("webm", "libvpx", {"g": "4"}, 8, 10, "yuv420p", None, None, (67, 35)),
    "GIF": ("gif", "gif", {}, 20, 10, "rgb8"),
}


def read(video, groups):
    cuts = video.cut(groups)
    return [list(ClipReader(source, LIMITS).read(times, "white")) for source, shared in cuts for times in shared]


@pytest.mark.parametrize("kind", KINDS)
def test_each_frame_alone_equals_a_plain_decode(kind):
    with ThreadPoolExecutor(1) as spare:  # as root, SVT-AV1 leaves its caller's thread at real-time priority
        data = spare.submit(make_video, *KINDS[kind]).result()
    video, expected = probe_video(data, LIMITS), decode_plainly(data)
    assert (len(video.frames), video.rate) == (len(expected), 10)
    for index, (_, pixels) in enumerate(expected):
        np.testing.assert_array_equal(read(video, [[index]])[0][0], pixels)


def test_decoding_never_starts_at_the_empty_frame_that_follows_a_packed_one():
    data = (DATA / "xvid/packed.avi").read_bytes()
    video = probe_video(data, LIMITS)
    expected = [pixels for _, pixels in decode_plainly(data)]
    for index in range(len(expected)):
        frame = read(video, [[index]])[0][0]
        assert any(np.array_equal(frame, pixels) for pixels in expected[max(0, index - 1) : index + 2])


@pytest.mark.parametrize("format", ["mp4", "mpegts"])
def test_an_open_groups_keyframe_is_a_place_to_start(format):
    assert probe_video(make_video(format, "libx264", OPEN_H264), LIMITS).frames[-1].first > 40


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


def test_joined_streams_follow_one_another_and_a_new_shape_gets_bars():
    parts = [make_video("mpegts", "libx264", count=10, size=size) for size in ((64, 48), (128, 96), (24, 48))]
    video = probe_video(b"".join(parts), LIMITS)
    assert (len(video.frames), video.rate) == (30, 10)
    first, larger, narrow = (np.asarray(frames[0], float) for frames in read(video, [[5], [15], [25]]))
    expected = [decode_plainly(part)[5][1] for part in parts]
    np.testing.assert_array_equal(first, expected[0])
    brightness = [0.299, 0.587, 0.114]  # halving loses colours this fine
    assert np.abs((larger - expected[1].reshape(48, 2, 64, 2, 3).mean((1, 3))) @ brightness).mean() < 16
    np.testing.assert_array_equal(narrow, np.pad(expected[2], ((0, 0), (20, 20), (0, 0))))


def flat_video(frames, codec="libx264", pix_fmt="yuv420p", options=None):
    """Each (start, end, planes) is one frame of even Y, U and V, with times in seconds."""
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream(codec, rate=1, options=options or {"bf": "0"})
        stream.width, stream.height, stream.pix_fmt = 64, 64, pix_fmt
        packets = []
        for start, _, values in frames:
            frame = av.VideoFrame(64, 64, pix_fmt)
            for plane, value in zip(frame.planes, values, strict=True):
                np.frombuffer(plane, np.uint16 if "10" in pix_fmt else np.uint8)[:] = value
            frame.pts = start
            packets += stream.encode(frame)
        for packet, (start, end, _) in zip(packets + stream.encode(None), frames, strict=True):
            packet.duration = end - start
            container.mux(packet)
    return buffer.getvalue()


def test_a_slide_show_is_sampled_by_time():
    video = probe_video(flat_video([(0, 1, (16, 128, 128)), (1, 2, (126, 128, 128)), (2, 20, (235, 128, 128))]), LIMITS)
    groups = [[int(second * video.rate)] for second in (0, 1, 2, 19)]
    assert [frames[0].getpixel((0, 0))[0] for frames in read(video, groups)] == pytest.approx([0, 128, 255, 255], abs=2)


@pytest.mark.parametrize(("transfer", "white", "red"), [("arib-std-b67", 0.75, 0.6), ("smpte2084", 0.58, 0.5)])
def test_hdr_is_shown_as_on_a_standard_screen(transfer, white, red):
    """BT.2408 puts a grey card of 26 nits at 38% in both systems, and paper of 203 nits at 75% or 58%."""
    greys = [(64 + round(876 * level), 512, 512) for level in (0, 0.38, white, 1)]
    pure_red = (64 + round(876 * 0.2627 * red), 512 - round(896 * 0.1396 * red), 512 + round(896 * 0.5 * red))
    tags = f"transfer={transfer}:colorprim=bt2020:colormatrix=bt2020nc:bframes=0:log-level=none:pools=none:lossless=1"
    frames = [(second, second + 1, values) for second, values in enumerate([*greys, pure_red])]
    video = probe_video(flat_video(frames, "libx265", "yuv420p10le", {"x265-params": tags}), LIMITS)
    black, card, paper, sun, red = (frames[0].getpixel((9, 9)) for frames in read(video, [[n] for n in range(5)]))
    assert max(black) <= 2 and card == pytest.approx([100] * 3, abs=4)  # 26/203 in sRGB
    assert 240 <= min(paper) < 252 <= min(sun)
    assert red[0] > 190 and max(red[1:]) < 8


def test_planning_copies_no_packet():
    for format in ("mp4", "matroska", "avi"):
        data = make_video(format, "mpeg4")
        assert all(packet.obj is data for _, packet in probe_video(data, LIMITS).packets)


@pytest.mark.parametrize(("format", "muxer"), [("mp4", None), ("matroska", None), ("matroska", {"live": "1"})])
def test_a_long_video_is_refused_without_being_read(format, muxer, monkeypatch):
    data = repeat(make_video("mp4", "libx264", count=10, rate=1), 800, format, muxer)
    monkeypatch.delattr("processors.media.video.read_packets")
    with pytest.raises(MediaError, match="--max-video-seconds"):
        probe_video(data, LIMITS)


def test_a_header_that_overstates_the_length_is_not_believed():
    data = bytearray(make_video("matroska", "libx264"))
    start = data.index(b"\x44\x89\x88") + 3  # the duration, in milliseconds
    data[start : start + 8] = np.array(1e8, ">f8").tobytes()
    assert len(probe_video(bytes(data), LIMITS).frames) == 60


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
