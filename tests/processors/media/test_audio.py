import numpy as np
import pytest

from processors.media.audio import decode_recording
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import make_sound, repeat

LIMITS = MediaLimits()


def tone(hertz, rate=48_000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(rate) / rate)


def level(wave, hertz):
    """The amplitude of a tone, from half a second of 16 kHz sound."""
    return np.abs(np.fft.rfft(wave[4000:12_000]))[hertz // 2] / 4000


@pytest.mark.parametrize(
    ("format", "codec", "layout", "count"),
    [
        ("wav", "pcm_s24le", "5.1", 6),
        ("mp4", "aac", "5.1", 6),
        ("matroska", "ac3", "5.1", 6),
        ("flac", "flac", "7.1", 8),
    ],
)
def test_every_surround_channel_is_heard_and_the_centre_stays_loud(format, codec, layout, count):
    pitches = [400, 600, 800, 60, 1000, 1200, 1400, 1600][:count]  # the third is the centre, the fourth the subwoofer
    wave = decode_recording(make_sound(format, codec, [tone(hertz) for hertz in pitches], layout), 16_000, LIMITS)
    levels = [level(wave, hertz) / 0.5 for hertz in pitches]
    assert min(levels) > 0.05 and levels[2] > 0.25 and sum(levels) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("format", "codec", "layout", "count"),
    [
        *(("wav", codec, "mono", 1) for codec in ("pcm_u8", "pcm_s32le", "pcm_f64le", "pcm_alaw", "adpcm_ima_wav")),
        ("wav", "pcm_s16le", "hexadecagonal", 16),
        ("aiff", "pcm_s16be", "stereo", 2),
        ("caf", "alac", "stereo", 2),
        ("adts", "aac", "stereo", 2),
        ("ogg", "libopus", "stereo", 2),
    ],
)
def test_sample_formats_keep_their_pitch_and_level(format, codec, layout, count):
    wave = decode_recording(make_sound(format, codec, [tone(440)] * count, layout), 16_000, LIMITS)
    assert level(wave, 440) == pytest.approx(0.5, abs=0.03) and len(wave) == pytest.approx(16_000, abs=1000)


def test_joined_files_may_change_their_rate():
    parts = [make_sound("adts", "aac", [tone(440, rate)], rate=rate) for rate in (48_000, 22_050)]
    wave = decode_recording(b"".join(parts), 16_000, LIMITS)
    assert [level(part, 440) for part in (wave, wave[-16_000:])] == pytest.approx([0.5, 0.5], abs=0.03)


@pytest.mark.parametrize("format", ["flac", "mp4", "matroska"])
def test_a_long_recording_is_refused_without_being_read(format, monkeypatch):
    data = (MEDIA / "silence_4h.flac").read_bytes()
    if format != "flac":
        data = repeat(make_sound("mp4", "aac", [tone(440, 8000)], rate=8000), 100, format)
    monkeypatch.delattr("processors.media.audio.read_packets")
    with pytest.raises(MediaError, match="--max-audio-seconds"):
        decode_recording(data, 16_000, MediaLimits(max_audio_seconds=60))


def test_very_dense_sound_has_a_shorter_limit():
    data = make_sound("flac", "flac", np.zeros((8, 192_000)), "7.1", 192_000)
    with pytest.raises(MediaError, match=r"longer than 0\.5 seconds"):
        decode_recording(data, 16_000, MediaLimits(max_audio_seconds=2))
