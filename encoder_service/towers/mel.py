"""Sound to mel bands, on the tower's device."""

import numpy as np
import torch
from torch import Tensor


def mel_filters(rate: int, num_points: int, num_bands: int, low: float, high: float, *, slaney: bool) -> np.ndarray:
    """[bands, bins]: triangles from `low` to `high` Hz. On Slaney's scale they have one area, on HTK's one height."""
    from librosa import filters, mel_frequencies  # slow to import, and a model without sound never needs it

    bands = filters.mel(sr=rate, n_fft=num_points, n_mels=num_bands, fmin=low, fmax=high, htk=not slaney)
    if slaney:
        return bands
    # The area's norm is undone here, because any other makes librosa compile unrelated code for half a minute.
    corners = mel_frequencies(num_bands + 2, fmin=low, fmax=high, htk=True)
    return (bands * (corners[2:] - corners[:-2])[:, None] / 2).astype(np.float32)


class Mel:
    def __init__(self, device: torch.device, num_points: int, hop: int, window: int, filters: np.ndarray) -> None:
        self.hop = hop
        self.num_points = num_points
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
