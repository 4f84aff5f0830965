"""Sound to mel bands, on the tower's device."""

from typing import Any

import torch
from torch import Tensor


class Mel:
    def __init__(self, device: torch.device, hop: int, window: int, **filters: Any) -> None:
        """`filters` are the arguments of `librosa.filters.mel`."""
        from librosa.filters import mel  # slow to import, and a model without sound never needs it

        self.hop, self.num_points = hop, filters["n_fft"]
        self.filters = torch.from_numpy(mel(**filters)).to(device)
        self.window = torch.hann_window(window, device=device)

    def __call__(self, samples: Tensor, *, power: int, center: bool) -> Tensor:
        """float32 [bands, frames]."""
        spectrum = torch.stft(
            samples, self.num_points, self.hop, len(self.window), self.window, center=center, return_complex=True
        )
        return self.filters @ spectrum.abs() ** power
