"""Sound is planned from its packets, placed by their timestamps, and decoded a stretch at a time."""

import gc
import io
from fractions import Fraction
from functools import cache
from itertools import pairwise

import av
import numpy as np
import psutil
import pytest

from processors.media import audio
from processors.media.container import Player
from processors.media.sound import load_track, probe_recording
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.processors.media.files import load_all, make_processor, make_sound, make_video, plan

LIMITS = MediaLimits()
RATE = 24_000
mimo = cache(lambda: make_processor("mimo"))


def tone(hertz, seconds, rate=48_000):
    return 0.4 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def pitch(wave):
    """Of the strongest tone, or 0 for silence."""
    spectrum = np.abs(np.fft.rfft(wave)) / len(wave)
    return round(spectrum.argmax() * RATE / len(wave), -1) if spectrum.max() > 0.02 else 0


def pitches(data):
    """What an encoder hears in the middle of each second."""
    track = probe_recording(data, RATE, LIMITS)
    spans = [(int((second + 0.3) * RATE), int((second + 0.7) * RATE)) for second in range(round(track.seconds))]
    return [pitch(load_track(track.cut(*span)).read(*span)) for span in spans]


def remux(format, *inputs):
    """Each input is a file, and a function from the time of one of its packets to its new time, or to None."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format) as container:
        sources = [av.open(io.BytesIO(data)) for data, _ in inputs]
        streams = [container.add_stream_from_template(source.streams[0]) for source in sources]
        for source, stream, (_, move) in zip(sources, streams, inputs, strict=True):
            for packet in source.demux():
                if not packet.size or (time := move(packet.pts * packet.time_base)) is None:
                    continue
                shift = int(time / packet.time_base) - packet.pts
                packet.pts += shift
                packet.dts += shift
                packet.stream = stream
                container.mux(packet)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("wav", "pcm_s16le", 44_100),
        ("wav", "adpcm_ima_wav", 22_050),
        ("flac", "flac", 96_000),
        ("mp3", "libmp3lame", 44_100),
        ("mp4", "aac", 44_100),
        ("adts", "aac", 48_000),
        ("matroska", "ac3", 48_000),
        ("ogg", "libopus", 48_000),
        ("webm", "libopus", 48_000),
        ("caf", "alac", 32_000),
    ],
)
def test_stretches_join_to_what_one_pass_decodes(format, codec, rate):
    times = np.arange(5 * rate) / rate
    sweep = 0.4 * np.sin(2 * np.pi * (200 + 150 * times) * times)  # a shift by one sample would show
    data = make_sound(format, codec, [sweep, sweep], "stereo", rate)
    expected = audio.decode_recording(data, RATE, LIMITS)
    track = probe_recording(data, RATE, LIMITS)
    assert abs(track.num_samples - len(expected)) <= 1
    edges = [0, 30_001, 70_000, len(expected)]
    stretches = [load_track(track.cut(*span)).read(*span) for span in pairwise(edges)]
    np.testing.assert_allclose(np.concatenate(stretches), expected, atol=0.01)
    assert len(track.cut(50_000, 51_000)) < 0.5 * len(track.cut(0, track.num_samples))


@pytest.mark.parametrize("family", ["mimo", "kimi"])
def test_planning_decodes_only_the_ends(family, monkeypatch):
    data = make_sound("mp4", "aac", [tone(440, 60, 16_000)], rate=16_000)
    decoded = []
    decode = Player.decode
    monkeypatch.setattr(Player, "decode", lambda player, packet: decoded.append(1) or decode(player, packet))
    processor = make_processor(family)
    assert processor.plan_speech(data) if processor.transcribes else plan(processor, "audio", data).sources
    assert 0 < len(decoded) < 20  # of 938 packets


@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("matroska", "aac"), ("matroska", "flac")])
def test_a_gap_in_the_timestamps_is_a_pause(format, codec):
    whole = make_sound(format, codec, [np.concatenate([tone(hertz, 1) for hertz in (400, 600, 800, 1000, 1200)])])
    assert pitches(remux(format, (whole, lambda time: None if 1 < time < 3 else time))) == [400, 0, 0, 1000, 1200]


@pytest.mark.parametrize(("format", "codec"), [("mp4", "aac"), ("matroska", "ac3"), ("matroska", "flac")])
def test_bad_packets_are_passed_over_unless_most_are_bad(format, codec):
    data = make_sound(format, codec, [np.concatenate([tone(hertz, 1) for hertz in (400, 600, 800)])])
    with av.open(io.BytesIO(data)) as container:
        packets = [(data.index(bytes(packet), packet.pos), packet.size) for packet in container.demux() if packet.size]

    def spoil(chosen):
        spoilt = bytearray(data)
        for start, size in chosen:
            spoilt[start : start + size] = b"\xaa" * size
        return bytes(spoilt)

    assert pitches(spoil([packets[len(packets) // 3]])) == [400, 600, 800]
    with pytest.raises(MediaError, match="damaged"):
        pitches(spoil(packets[2:-2]))


def test_channels_in_opposite_phase_do_not_cancel():
    assert pitches(make_sound("wav", "pcm_s16le", [tone(500, 2), -0.9 * tone(500, 2)], "stereo")) == [500, 500]


def labels_with_sound(data):
    """The second of each pair of frames that a tone follows."""
    layout = plan(mimo(), "video", data, fps=2, max_frames=100)
    heard = set()
    for piece in layout.pieces:
        if isinstance(piece, str):
            label = int(piece[-2:])
        elif getattr(piece, "modality", None) == "audio":
            values = mimo().load(piece.unit, layout.sources[piece.unit.source]).values
            if np.square(values[480 + piece.offset * 3840 :][: piece.count * 3840]).sum() > 200:
                heard.add(label)
    return heard


@pytest.mark.parametrize("format", ["matroska", "mp4", "mpegts"])
@pytest.mark.parametrize(
    ("picture_start", "sound_start", "expected"),
    [(0, 0, 2), (0, 1, 3), (1, 0, 1), (5, 5, 2), (0, 7.5, 9)],
    ids=["together", "sound late", "sound early", "both late", "sound after the last frame"],
)
def test_sound_goes_with_the_frames_of_its_time(format, picture_start, sound_start, expected):
    picture = make_video("mp4", "libx264", {"bf": "0"}, count=50)
    beep = np.concatenate([np.zeros(115_200), tone(880, 0.4), np.zeros(57_600)])  # at 2.4 of 4 seconds
    sound = make_sound("mp4", "aac", [beep])
    start = Fraction(1, 10)  # so that the codec's delay is at no negative time
    data = remux(
        format, (picture, lambda time: time + start + picture_start), (sound, lambda time: time + start + sound_start)
    )
    assert labels_with_sound(data) == {expected}


def test_a_model_that_cannot_hear_a_video_says_so():
    data = remux("mp4", (make_video("mp4", "mpeg4"), abs), (make_sound("mp4", "flac", [tone(440, 1)]), abs))
    assert "sound was not used" in plan(make_processor("kimi"), "video", data).notes[0]
    assert not plan(mimo(), "video", data).notes
    assert not plan(make_processor("kimi"), "video", make_video("mp4", "mpeg4")).notes


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("mp4", "aac")])
def test_joined_files_are_refused_by_name(format, codec):
    data = make_sound(format, codec, [tone(440, 1)])
    with pytest.raises(MediaError, match="several files joined"):
        load_all(mimo(), plan(mimo(), "audio", data + data))


@pytest.mark.parametrize("stated", [0, 4096, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wav_whose_header_was_never_finished_is_heard_whole(stated):
    data = make_sound("wav", "pcm_s16le", [np.concatenate([tone(400, 1), tone(600, 1)])])
    at = data.index(b"data") + 4
    assert pitches(data[:at] + stated.to_bytes(4, "little") + data[at + 4 :]) == [400, 600]


def test_decoding_leaves_no_threads_behind():
    data = make_sound("wav", "pcm_s16le", [tone(440, 2)])
    pitches(data)  # libraries may start pools of their own at first use
    gc.collect()
    gc.disable()
    try:
        num_threads = psutil.Process().num_threads()
        pitches(data)
        assert psutil.Process().num_threads() <= num_threads
    finally:
        gc.enable()
