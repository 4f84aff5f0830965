"""Sound to mel bands, on the tower's device."""

import math

import numpy as np
import torch
from torch import Tensor

_SLANEY_STEP = math.log(6.4) / 27  # above 1 kHz, which is mel 15; below it, the scale is linear


def mel_filters(rate: int, num_points: int, num_bands: int, low: float, high: float, *, slaney: bool) -> np.ndarray:
    """[bands, bins]: triangles from `low` to `high` Hz. On Slaney's scale they have one area, on HTK's one height."""
    ends = np.array([low, high], np.float64)
    if slaney:
        ends = np.where(ends < 1000, ends * 0.015, 15 + np.log(ends.clip(1000) / 1000) / _SLANEY_STEP)
        mels = np.linspace(ends[0], ends[1], num_bands + 2)
        corners = np.where(mels < 15, mels / 0.015, 1000 * np.exp((mels - 15) * _SLANEY_STEP))
    else:
        corners = np.geomspace(700 + low, 700 + high, num_bands + 2) - 700
    bins = np.fft.rfftfreq(num_points, 1 / rate)
    filters = np.stack([np.interp(bins, corners[band : band + 3], (0, 1, 0)) for band in range(num_bands)])
    return (filters * 2 / (corners[2:] - corners[:-2])[:, None] if slaney else filters).astype(np.float32)


class Mel:
    def __init__(self, device: torch.device, num_points: int, hop: int, window: int, filters: np.ndarray) -> None:
        self.hop, self.num_points = hop, num_points
        self.filters = torch.from_numpy(filters).to(device)
        self.window = torch.hann_window(window, device=device)

    def num_samples(self, num_frames: int) -> int:
        """Without centring."""
        return (num_frames - 1) * self.hop + self.num_points

    def __call__(self, samples: Tensor, *, power: int, center: bool) -> Tensor:
        """float32 [bands, frames]."""
        spectrum = torch.stft(
            samples, self.num_points, self.hop, len(self.window), self.window, center=center, return_complex=True
        )
        return self.filters @ spectrum.abs() ** power
