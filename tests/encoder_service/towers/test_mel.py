import numpy as np
import pytest
from transformers.audio_utils import mel_filter_bank

from encoder_service.towers.mel import mel_filters


@pytest.mark.parametrize("slaney", [False, True])
@pytest.mark.parametrize(
    ("rate", "points", "bands", "low", "high"),
    [(24000, 960, 128, 0, 12000), (16000, 400, 80, 0, 8000), (44100, 2048, 40, 1200, 15000), (8000, 512, 8, 50, 900)],
)
def test_filters_match_transformers(rate, points, bands, low, high, slaney):
    scale = ("slaney", "slaney") if slaney else (None, "htk")
    expected = mel_filter_bank(points // 2 + 1, bands, low, high, rate, *scale).T
    np.testing.assert_allclose(mel_filters(rate, points, bands, low, high, slaney=slaney), expected, 1e-6, 1e-9)
