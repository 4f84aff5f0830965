"""Guards against what Whisper makes up: words for a sound that holds none, and a phrase repeated without end."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MUTED_PEAK = 1e-4  # -80 dB
_SPEECH_BAND = (200, 4000)  # Hz
_STEADY_RATIO = 1.6  # 2 dB. A voice lifts its syllables further than this, even out of noise that is as loud
_LEAST_REPEATS = 3
# The publisher's rule: a window is silent if the model says so at its start, unless it is sure of the text after all.
_NO_SPEECH_PROBABILITY = 0.6
_SURE_LOGPROB = -1.0
_NEAR_CERTAIN = 0.9  # from here on, the text must be surer than the silence is


def is_steady(wave: NDArray[np.float32], rate: int) -> bool:
    """Whether the sound is muted, or a second or more of hiss or hum, whose level never rises as a syllable's does."""
    if np.abs(wave).max(initial=0) <= _MUTED_PEAK:
        return True
    if len(wave) < rate:
        return False
    step = rate // 10
    tenths = wave[: len(wave) // step * step].reshape(-1, step)
    low, high = (hertz // 10 for hertz in _SPEECH_BAND)
    energies = np.square(np.abs(np.fft.rfft(tenths * np.hanning(step))[:, low:high])).sum(axis=1)
    return bool(energies.max() < _STEADY_RATIO * np.median(energies) < _STEADY_RATIO**2 * energies.min())


def is_silent(no_speech: float, mean_logprob: float) -> bool:
    """`no_speech` is the probability that the model gives to silence, and `mean_logprob` that of its text's tokens."""
    if no_speech > _NEAR_CERTAIN:
        return mean_logprob < math.log(no_speech)
    return no_speech > _NO_SPEECH_PROBABILITY and mean_logprob < _SURE_LOGPROB


def find_loop(tokens: Sequence[int]) -> int | None:
    """Where the phrase that fills the end of `tokens` is first said, or None if they do not end in repeats."""
    starts = []
    for period in range(1, len(tokens) // _LEAST_REPEATS + 1):
        start = len(tokens) - period
        while start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
            start -= 1
        if len(tokens) - start >= _LEAST_REPEATS * period:
            starts.append(start)
    return min(starts, default=None)
