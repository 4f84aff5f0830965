"""A whole file of each format is served, and the same file cut short is refused."""

import io
from functools import cache

import av
import numpy as np
import pytest
from PIL import Image

from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import load_all, make_processor, make_sound, make_video, plan, save

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 96_000))
SOUNDS = {"wav": "pcm_s16le", "aiff": "pcm_s16be", "flac": "flac", "mp3": "libmp3lame", "ogg": "libopus"}
SOUNDS |= {"mp4": "aac", "webm": "libopus", "w64": "pcm_s16le", "rf64": "pcm_s16le"}
VIDEOS = {"mp4": "libx264", "mov": "libx264", "matroska": "libx264", "webm": "libvpx", "avi": "mpeg4", "gif": "gif"}
IMAGES = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]
processor = cache(lambda: make_processor("mimo"))


def record(format, codec):
    if format == "rf64":
        return make_sound("wav", codec, NOISE, muxer={"rf64": "always"})
    return make_sound(format, codec, NOISE)


def serve(kind, data):
    return load_all(processor(), plan(processor(), kind, data))


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        (kind, format)
        for kind, formats in (("image", IMAGES), ("audio", SOUNDS), ("video", VIDEOS))
        for format in formats
    ],
)
def test_a_file_cut_anywhere_is_refused(kind, format):
    if kind == "image":
        data = save(Image.open(MEDIA / "photos/cat.jpg").reduce(3), format)
    elif kind == "audio":
        data = record(format, SOUNDS[format])
    else:
        data = make_video(format, VIDEOS[format], {"g": "10"}, pix_fmt="rgb8" if format == "gif" else "yuv420p")
    assert serve(kind, data)
    for share in (0.01, 0.3, 0.5, 0.7, 0.95):
        with pytest.raises(MediaError, match="cut short"):
            serve(kind, data[: int(len(data) * share)])


@pytest.mark.parametrize(("kind", "format"), [("video", "mp4"), ("audio", "flac")])
def test_a_cut_between_two_packets_is_noticed(kind, format, tmp_path):
    (path := tmp_path / "whole").write_bytes(
        make_sound(format, "flac", NOISE)
        if kind == "audio"
        else make_video(format, "libx264", muxer={"movflags": "frag_keyframe+empty_moov"})
    )
    with av.open(path) as container:
        position = [packet.pos for packet in container.demux()][10]
    with pytest.raises(MediaError, match="cut short"):
        serve(kind, path.read_bytes()[:position])


@pytest.mark.parametrize("format", ["mp4", "mov"])
def test_a_cut_in_an_index_that_follows_the_packets_is_noticed(format):
    data = make_sound(format, "aac", NOISE)
    for end in range(data.index(b"stco"), data.index(b"udta"), 4):
        with pytest.raises(MediaError, match="cut short"):
            serve("audio", data[:end])


def cut_in_a_packet(data):
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux())[30]
    return data[: packet.pos + packet.size]  # the position is that of the packet's header


@pytest.mark.parametrize(("format", "codec"), [("flv", "libx264"), ("ivf", "libvpx")])
def test_a_last_packet_that_ffmpeg_finds_incomplete_is_a_cut(format, codec):
    data = make_video(format, codec, {"g": "10"})
    assert serve("video", data)
    with pytest.raises(MediaError, match="cut short"):
        serve("video", cut_in_a_packet(data))


def test_a_live_flv_is_read_as_far_as_it_goes():
    data = make_video("flv", "libx264", {"g": "10"}, muxer={"flvflags": "no_duration_filesize"})
    assert serve("video", cut_in_a_packet(data))


@pytest.mark.parametrize(
    ("format", "codec"),
    [("rf64", "pcm_s16le"), ("w64", "pcm_s16le"), ("caf", "pcm_s16le"), ("flv", "aac"), ("asf", "aac")],
)
def test_a_second_file_that_would_be_left_out_is_named(format, codec):
    data = record(format, codec)
    assert serve("audio", data)
    with pytest.raises(MediaError, match="several files joined"):
        serve("audio", data + data)


@pytest.mark.parametrize("file", ["clip.mp4", "clip.gif", "speech.wav", "cover_art.mp3", "answer_after_30s.ogg"])
def test_padding_after_the_end_is_harmless(file):
    assert serve("video" if "clip" in file else "audio", (MEDIA / file).read_bytes() + bytes(300))
