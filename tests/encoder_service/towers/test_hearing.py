import numpy as np
import pytest

from encoder_service.towers.hearing import find_loop, is_silent, is_steady
from processors.media.audio import decode_recording
from processors.options import MediaLimits
from tests.paths import MEDIA

RATE = 16_000


@pytest.mark.parametrize("level", [0.001, 0.2])
def test_hiss_and_hum_are_steady_at_any_level(level):
    hiss = np.random.default_rng(0).normal(0, level, 30 * RATE)
    hum = level * np.sin(2 * np.pi * 300 * np.arange(5 * RATE) / RATE)
    assert is_steady(hiss, RATE) and is_steady(hum, RATE)


@pytest.mark.parametrize("level", [0.003, 1])
def test_a_few_words_in_noise_as_loud_are_not(level):
    speech = level * decode_recording((MEDIA / "speech.wav").read_bytes(), RATE, MediaLimits())
    wave = np.random.default_rng(0).normal(0, speech.std(), 30 * RATE)
    wave[: len(speech)] += speech
    assert not is_steady(wave, RATE) and not is_steady(speech, RATE)


@pytest.mark.parametrize(
    ("text", "start"), [("abcxyxyxy", 3), ("abxyzxyzxyzxy", 2), ("aaa", 0), ("abcxyxy", None), ("xxxxab", None)]
)
def test_a_loop_is_three_repeats_at_the_end(text, start):
    assert find_loop(text) == start


def test_the_surer_the_silence_the_surer_a_text_must_be():
    assert [is_silent(no_speech, -0.8) for no_speech in (0.3, 0.7, 0.95)] == [False, False, True]
    assert [is_silent(no_speech, -1.5) for no_speech in (0.3, 0.7, 0.95)] == [False, True, True]
